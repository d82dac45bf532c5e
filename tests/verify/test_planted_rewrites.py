"""Faults planted in the real primitives. The verifier must refuse each, and name its cause."""

import re
from dataclasses import replace
from functools import wraps

import numpy as np
import pytest

import tcsched as tc
from tcsched.autoschedule.builder import Decisions, ScheduleBuilder
from tcsched.expr import arith, traverse
from tcsched.expr.derivation import CopyOf, Derivation, InlinedFrom, LocalOf, PartsOf, Rewrite
from tcsched.expr.lookup import clones_of, stages_of
from tcsched.expr.nodes import Binary, Buffer, Const, Load, Select, Var
from tcsched.expr.stage import Axis, Program, Stage
from tcsched.expr.traverse import replace_buffers, rewrite
from tcsched.expr.types import FLOAT16, FLOAT32
from tcsched.loopnest import edit, padding, steps
from tcsched.loopnest.construct import loop_nests, unscheduled
from tcsched.loopnest.nest import state_of
from tcsched.loopnest.primitives import caching, inline, partials, separation
from tcsched.loopnest.schedule import Step
from tcsched.verify import rewrites
from tcsched.verify.verifier import verify
from tests.autoschedule.machines import MACHINES
from tests.devices import gpu_for
from tests.helpers import nest_for
from tests.loopnest.random_steps import definition, evaluated

PRODUCT = "(float(8,8) A, float(8,8) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }"
UPDATED = """(float(8) X, float(8) W) -> (Y) {
    T(i) = X(i) * 2  T(i) = T(i) + 1  Y(i) = T(i) * W(7 - i) }"""
SHARED = UPDATED.replace("(Y)", "(T, Y)")
OVERWRITTEN = """(float(8) X) -> (Y) {
    S(i) = X(i)  T(i) = S(i) * 2  S(i) = S(i) + 1  Y(i) = T(i) + S(i) }"""
SMALL_SUM = "(float(8,3) X) -> (Y) { T(i) +=! X(i,k)  Y(i) = T(i) * 2 }"
FILTER = """(float(8) X, float(3) W) -> (Y) {
    Y(i) +=! i + r >= 1 && i + r <= 8 ? X(i + r - 1) * W(r) : 0 where i in 0:8 }"""
SUM = "(float(10) X) -> (S) { S() +=! X(i) * 3 }"
SCATTER = "(float(8) X, int(8) G) -> (float(4) H) { H(G(i)) +=! X(i) * 3 }"


def step(name, *args, **options):
    return Step(name, args, tuple(options.items()))


def patched(owner, name, make):
    """Replaces one of a primitive's own functions with `make(the real one)`."""
    return lambda patch: patch.setattr(owner, name, make(getattr(owner, name)))


def result(change=lambda tree: tree, witness=lambda old: old):
    """Changes the tree or the witness that a rewriting primitive is about to record."""

    def make(real):
        return lambda before, after, old: real(before, change(after), witness(old))

    return patched(edit, "witnessed", make)


def in_stage(name, change):
    def changed(stage):
        return change(stage) if stage.name == name else stage

    return lambda tree: replace(tree, body=edit.map_stages(tree.body, changed))


def in_nodes(name, kind, change):
    return in_stage(name, lambda x: rewrite(x, lambda y: change(y) if type(y) is kind else y))


def with_stages(change):
    """Changes the list of stages, and gives them plain loops that fit."""

    def changed(tree):
        stages = change({stage.name: stage for stage in stages_of(tree)})
        order = tuple(stage.name for stage in stages)
        return replace(tree, order=order, body=loop_nests(stages), storages=())

    return changed


def only(*names):
    return with_stages(lambda stages: [stages[name] for name in names])


def summed(name):
    return in_nodes(name, Binary, lambda x: replace(x, op="+") if x.op == "*" else x)


def mirrored(name):
    return in_nodes(name, Load, lambda x: Load(x.buffer, (arith.sub(7, x.indices[0]),)))


def ones(name):
    return in_nodes(name, Const, lambda x: arith.const(1, x.dtype) if x.dtype.is_float else x)


def folding(name, reducer):
    return in_stage(name, lambda stage: replace(stage, reducer=reducer))


def shortened(name):
    def change(stages):
        *others, last = stages[name].axes
        axes = (*others, replace(last, stop=arith.sub(last.stop, 1)))
        return [*(stages | {name: replace(stages[name], axes=axes)}).values()]

    return with_stages(change)


def masked(name):
    def change(stages):
        condition = (arith.less(0, stages[name].axes[0].var),)
        return [*(stages | {name: replace(stages[name], condition=condition)}).values()]

    return with_stages(change)


def retyped(buffer, dtype):
    return Buffer(buffer.name, dtype, buffer.shape)


def narrow_accumulator(real):
    def record(before, after, witness):
        if type(witness) is not LocalOf:  # the refusal tries other steps for its advice
            return real(before, after, witness)
        narrow = retyped(witness.local, FLOAT16)
        body = tuple(replace_buffers(item, {witness.local: narrow}) for item in after.body)
        return real(before, replace(after, body=body), witness._replace(local=narrow))

    return record


def one_term_to_a_part(real):
    """The stage and the witness agree on a wrong point."""
    return lambda path, leaf: replace(terms := real(path, leaf), point=(terms.loops[0][0],))


def at_zero(witness):
    return witness._replace(points=tuple((x, (arith.ZERO,)) for x, _ in witness.points))


def tightened(select):
    return replace(select, condition=arith.operands("&&", select.condition)[0])


COPY = [step("cache_read", "T", consumer="Y")]
PADDED = [step("cache_read", "X", padded=True)]
WRITE = [step("cache_write", "C", "C.m")]
FACTOR = [step("split", "S.i", 5), step("rfactor", "S.i_outer")]
COPIES = [step("split", "H.i", 4), step("rfactor", "H.i_outer", separate=True)]
INLINE = [step("compute_inline", "T")]
PLACE = [step("compute_at", "T", "Y.i")]
HOLDS = "_cache does not hold what it replaces"

FAULTS = {
    "cache_read: another element": (UPDATED, COPY, result(mirrored("T_cache")), HOLDS),
    "cache_read: a reader's operator": (UPDATED, COPY, result(summed("Y")), HOLDS),
    "cache_read: too early": (
        *(UPDATED, COPY, result(only("T", "T_cache", "T#2", "Y"))),
        "T_cache is made from T, which T#2 overwrites before Y has finished",
    ),
    "cache_read: too narrow": (
        *(UPDATED, COPY, patched(caching, "wider", lambda _: lambda *_: FLOAT16)),
        "T_cache is half, which loses bits of float",
    ),
    "cache_read: a wrong witness": (
        *(UPDATED, COPY, result(witness=lambda x: CopyOf(retyped(x.copy, FLOAT16)))),
        "T_cache is not assigned whole by one new stage",
    ),
    "cache_read: no witness": (
        *(UPDATED, COPY, patched(edit, "witnessed", lambda _: lambda _, after, __: after)),
        "the order of the stages has T_cache for Y",
    ),
    "cache_read: another fill": (FILTER, PADDED, result(ones("X_cache")), HOLDS),
    "cache_read: half a guard": (
        *(FILTER, PADDED, result(in_nodes("X_cache", Select, tightened))),
        r"X_cache may read X\[.*\] outside X",
    ),
    "cache_read: zero times infinity": (
        *(FILTER, PADDED, patched(padding, "unless_nan", lambda _: lambda term, _: term)),
        HOLDS,
    ),
    "cache_write: an operator": (
        *(PRODUCT, WRITE, result(summed("C"))),
        "C would compute something else: it may only use C_acc for C",
    ),
    "cache_write: adds to the result": (
        *(PRODUCT, WRITE, result(folding("C#2", "+"))),
        "C#2 does not copy C_acc to C",
    ),
    "cache_write: leaves out a column": (
        *(PRODUCT, WRITE, result(shortened("C#2"))),
        "C#2 does not copy C_acc to C",
    ),
    "cache_write: a masked copy": (
        *(PRODUCT, WRITE, result(masked("C#2"))),
        "C#2 leaves out elements that C#init writes",
    ),
    "cache_write: too narrow": (
        *(PRODUCT, WRITE, patched(edit, "witnessed", narrow_accumulator)),
        "C_acc does not have the type and shape of C",
    ),
    "cache_write: too late": (
        SHARED,
        [step("cache_write", "T", "T.i")],
        result(only("T", "T#2", "T#3", "Y")),
        "T#2 uses T while T_acc holds it",
    ),
    "cache_write: a wrong witness": (
        *(PRODUCT, WRITE, result(witness=lambda x: LocalOf(*x[::-1]) if type(x) is LocalOf else x)),
        "C is not a new tensor",
    ),
    "rfactor: another start": (
        *(SUM, FACTOR, result(ones("S_partial#init"))),
        "S_partial does not start from the neutral element, 0",
    ),
    "rfactor: another reducer": (
        *(SUM, FACTOR, result(folding("S#2", "max"))),
        "S#2 would compute something else: it is to combine S_partial",
    ),
    "rfactor: other terms": (SUM, FACTOR, result(summed("S")), "those are not the terms of S"),
    "rfactor: a part is left out": (
        *(SUM, FACTOR, result(shortened("S#2"))),
        "S_partial#init, S and S#2 cover different elements",
    ),
    "rfactor: a term is left out": (
        *(SUM, FACTOR, result(shortened("S"))),
        "would not take each of its terms exactly once.\n  example: S never runs at i=4",
    ),
    "rfactor: a wrong witness": (SUM, FACTOR, result(witness=at_zero), "not the terms of S"),
    "rfactor: both wrong alike": (
        *(SUM, FACTOR, patched(partials.TermLoops, "of", one_term_to_a_part)),
        "the parts of S would not take each of its terms exactly once",
    ),
    "rfactor: too narrow": (
        *(SCATTER, COPIES, patched(separation, "wider", lambda _: lambda *_: FLOAT16)),
        "H_partial is half, and H is float",
    ),
    "rfactor: a scatter's terms": (
        *(SCATTER, COPIES, result(summed("H_partial"))),
        "those are not the terms of H",
    ),
    "rfactor: a scatter's copies": (
        *(SCATTER, COPIES, result(shortened("H"))),
        "cover different elements",
    ),
    "compute_inline: another element": (
        *(UPDATED, INLINE, result(mirrored("Y"))),
        "Y would compute something else: that is not the formula of T",
    ),
    "compute_inline: no update": (
        *(UPDATED, INLINE, patched(inline, "formula_of", lambda real: lambda x: real(x[:1]))),
        "that is not the formula of T",
    ),
    "compute_inline: a term is left out": (
        *(SMALL_SUM, INLINE, patched(inline, "_length", lambda real: lambda x: real(x) - 1)),
        "that is not the formula of T",
    ),
    "compute_inline: a wrong witness": (
        *(UPDATED, INLINE, result(witness=lambda x: InlinedFrom(x.tensor, x.stages[:1]))),
        "the stages that were inlined are not those of T",
    ),
    "compute_at: an operator": (
        *(SHARED, PLACE, result(summed("T_local"))),
        "T_local would compute something else: it is to repeat T",
    ),
    "compute_at: no update": (
        *(SHARED, PLACE, result(only("T", "T_local", "T#2", "Y"))),
        "T_local does not follow each write of T",
    ),
    "compute_at: a reader's operator": (
        *(SHARED, PLACE, result(summed("Y"))),
        "Y would compute something else: it may only use T_local for T",
    ),
    "compute_at: a wrong witness": (
        *(SHARED, PLACE, result(witness=lambda x: CopyOf(x.local))),
        "T_local is not assigned whole by one new stage",
    ),
}


def nest_of_text(text):
    sizes = re.findall(r"\(([\d,]+)\)", text.partition("->")[0])
    return tc.define(f"def f{text}").loop_nest(*[tuple(map(int, x.split(","))) for x in sizes])


def by_a_user(nest, taken, _):
    nest.apply(tc.Schedule(taken))


def by_a_scheduler(nest, taken, mend):
    """Only the last tree is proved, and by then a later step has changed the stages again."""
    builder = ScheduleBuilder(state_of(nest).tree, MACHINES["avx2"], Decisions())
    for each in taken:
        builder.do(each.name, *each.args, **dict(each.options))
    mend()
    builder.do("cache_read", builder.tree.inputs[0].name)
    state_of(nest).adopt(builder.history)


@pytest.mark.parametrize("take", [by_a_user, by_a_scheduler])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_refused(fault, take, monkeypatch):
    text, taken, plant, message = FAULTS[fault]
    take(nest_of_text(text), taken, monkeypatch.undo)
    plant(monkeypatch)
    with pytest.raises(tc.ScheduleError, match=message):
        take(nest_of_text(text), taken, monkeypatch.undo)


@pytest.mark.parametrize("take", [by_a_user, by_a_scheduler])
def test_an_inlined_formula_needs_its_inputs_unchanged(take, monkeypatch):
    monkeypatch.setattr(inline, "loads", lambda _: [])  # the primitive then sees no inputs
    message = "T is made from S, which S#2 overwrites before Y has finished"
    with pytest.raises(tc.ScheduleError, match=message):
        take(nest_of_text(OVERWRITTEN), INLINE, monkeypatch.undo)


CONVOLUTION = """(float(16,64) X, float(32,16,3) W) -> (Y) {
    Y(f,i) +=! i + r >= 1 && i + r <= 64 ? X(c,i + r - 1) * W(f,c,r) : 0 where i in 0:64 }"""
LARGE = PRODUCT.replace("8", "256")
LONG = SUM.replace("10", "100000")
POINTWISE = "(float(64) X) -> (Y) { T(i) = X(i) * 2  Y(i) = T(i) + 1 }"
STENCIL = """(float(2000,2000) X) -> (Y) {
    T(i,j) = exp(X(i,j)) * X(i,j)  Y(i,j) = T(i,j) + T(i + 1,j) + T(i,j + 1) + T(i + 1,j + 1) }"""


def after_primitive(name, change):
    """Changes what a primitive returns, which no witness then accounts for."""
    real = steps.PRIMITIVES[name].rewrite

    @wraps(real)
    def planted(*args, **options):
        return change(real(*args, **options))

    return lambda patch: patch.setitem(steps.PRIMITIVES, name, steps.Primitive(planted))


def transposed(name):
    return in_nodes(name, Load, lambda x: Load(x.buffer, x.indices[::-1]))


@pytest.mark.parametrize(
    ("text", "hardware", "plant", "message"),
    [
        (LARGE, "avx2", result(transposed("A_cache")), HOLDS),
        (LARGE, "cuda:sm_80", result(transposed("B_cache")), HOLDS),
        (CONVOLUTION, "avx2", result(ones("X_cache")), HOLDS),
        (LARGE, "avx2", result(folding("C#2", "+")), "C#2 does not copy C_acc to C"),
        (LONG, "avx2", result(ones("S_partial#init")), "does not start from the neutral"),
        (LONG, "cuda:sm_80", result(summed("S_partial")), "those are not the terms of S"),
        (POINTWISE, "avx2", result(summed("Y")), "that is not the formula of T"),
        (STENCIL, "avx2", after_primitive("compute_at", summed("T")), "no step accounts for it"),
    ],
)
def test_a_default_schedule_with_a_fault_is_refused(text, hardware, plant, message, monkeypatch):
    hardware = MACHINES.get(hardware) or gpu_for(hardware)
    plant(monkeypatch)
    with pytest.raises(tc.ScheduleError, match=message):
        nest_for(nest_of_text(text), hardware, Decisions())


def test_a_call_is_right_though_its_default_schedule_was_not(monkeypatch):
    result(summed("Y"))(monkeypatch)
    x = np.arange(61, dtype=np.float32)
    op = tc.define(f"def planted{POINTWISE.replace('64', '61')}")
    with pytest.warns(RuntimeWarning, match="(?s)schedule was refused.*not the formula of T"):
        np.testing.assert_array_equal(op(x), x * 2 + 1)


def test_a_stored_schedule_is_proved_when_it_is_replayed(monkeypatch):
    stored = tc.Schedule(FACTOR).to_json()
    result(ones("S_partial#init"))(monkeypatch)
    with pytest.raises(tc.ScheduleError, match="neutral element"):
        nest_of_text(SUM).apply(tc.Schedule.from_json(stored))


def other_program(tree):
    tree = summed("Y")(tree)
    program = replace(tree.derivation.program, stages=tuple(stages_of(tree)))
    return replace(tree, derivation=Derivation(program))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (summed("Y"), r"Y would compute something else: no step accounts for it.\n.*T\[i\] \+ W"),
        (shortened("Y"), "Y would compute something else"),
        (only("T", "Y", "T#2"), "the order of the stages has Y for T#2"),
        (only("T", "Y"), "T#2 is gone, but its result is needed"),
        (only("T", "T#2"), "Y is gone, but its result is needed"),
        (lambda tree: replace(tree, outputs=()), "outputs, sizes or assumptions are not the"),
        (other_program, "it would replace the program"),
    ],
)
def test_no_other_primitive_may_change_the_stages(change, message, monkeypatch):
    after_primitive("unroll", change)(monkeypatch)
    with pytest.raises(tc.ScheduleError, match=message):
        nest_of_text(UPDATED).unroll("Y.i")


def test_a_product_that_became_a_sum_is_refused():
    tree = state_of(nest_of_text(PRODUCT).split("C.k", 4).cache_read("A", "C.m")).tree
    assert verify(tree) is None
    assert verify(summed("C")(tree)).kind == "rewrite"


def test_each_leaf_of_a_stage_is_checked():
    """The main loop reads the copy and the tail does not, so the stage has two clones."""
    nest = nest_of_text(UPDATED).split_with_tail("Y.i", 3).cache_read("T", "Y.i_outer")
    tree = state_of(nest).tree
    for clone in (clones := clones_of(tree)["Y"]):
        wrong = replace(clone, value=Binary("+", *clone.value.children()))
        changed = {other: wrong if other is clone else other for other in clones}
        found = verify(in_stage("Y", changed.get)(tree))
        assert "Y would compute something else" in found.reason
    assert len(clones) == 2


def test_parts_of_fused_symbolic_loops_are_proved_at_the_real_sizes(monkeypatch):
    """The step leaves out the columns past 40, which no sample size has."""
    rows, columns = tc.Var("M"), tc.Var("N")
    x = tc.Buffer("X", "float32", (rows, columns))
    nest = tc.LoopNest(tc.Reduce("S", (), tc.Sum, lambda i, j: x[i, j], over=(rows, columns)))
    fused = nest.fuse(*nest.loops).loops[0]

    def capped(stages):
        test = arith.less(arith.mod(stages["S"].axes[0].var, columns.node), 40)
        return [*(stages | {"S": replace(stages["S"], condition=(test,))}).values()]

    result(with_stages(capped))(monkeypatch)
    state = state_of(nest.rfactor(fused))
    state.check_sizes({rows.node: 3, columns.node: 40})
    with pytest.raises(tc.ScheduleError, match="each of its terms exactly once"):
        state.check_sizes({rows.node: 3, columns.node: 41})


def test_inlining_gives_no_value_to_an_element_that_had_none():
    """Otherwise it could hide an earlier step's fault from the proof of the last tree."""
    program = state_of(nest_of_text(POINTWISE)).program
    first, reader = program.stages
    short = replace(first, axes=(replace(first.axes[0], stop=Const(63)),))
    tree = inline.compute_inline(unscheduled(replace(program, stages=(short, reader))), "T")
    assert verify(tree).reason == "Y reads T[i], which may have no formula."


def test_a_padded_tensor_may_also_be_a_subscript():
    source = """def f(int(8) X, int(9) W) -> (Y) {
        Y(i) = (i >= 1 ? X(i - 1) : 0) + X(i) + W(X(i)) where i in 0:8 }"""
    x, w = np.arange(8, dtype=np.int32)[::-1].copy(), np.arange(9, dtype=np.int32) ** 2
    nest = tc.define(source).loop_nest(x, w).cache_read("X", padded=True, dtype="int64")
    np.testing.assert_array_equal(tc.build(nest)(x, w), np.r_[0, x[:-1]] + x + w[x])


@pytest.mark.parametrize("subscript", [lambda i, n: (i + 1) % n, lambda i, n: (i + 2) * 3 % n])
def test_a_padded_copy_may_guard_a_read_that_no_solver_can_bound(subscript):
    n, values = tc.Var("N"), np.arange(7, dtype=np.float32)
    x = tc.Buffer("X", "float32", (n,))
    nest = tc.LoopNest(tc.Compute("Y", (n,), lambda i: x[subscript(i, n)] * 2))
    found = tc.build(nest.cache_read("X", padded=True))(values)
    np.testing.assert_array_equal(found, values[subscript(np.arange(7), 7)] * 2)


def test_a_padded_copy_may_supply_a_subscript_of_a_symbolic_dimension():
    source = """def f(float(M) X, int(N) G) -> (Y) {
        Y(i) = X(G(i)) + G(i) + (i >= 1 ? G(i - 1) : 0) where i in 0:N }"""
    x, g = np.arange(5, dtype=np.float32) ** 2, np.array([4, 0, 2], np.int32)
    nest = tc.define(source, dynamic=["M", "N"]).loop_nest(x, g).cache_read("G", padded=True)
    np.testing.assert_array_equal(tc.build(nest)(x, g), x[g] + g + np.r_[0, g[:-1]])


def test_an_unused_reduction_may_lack_terms():
    """B joins the loops of A, which run over only three of its four terms."""
    source = """def f(float(4) X) -> (A) {
        A(i) += X(i) where i in 1:4  B() +=! A(k) where k in 0:4 }"""
    x, a = np.arange(4, dtype=np.float32), np.ones(4, np.float32)
    nest = tc.define(source).loop_nest(x, outputs=[a]).split("A.i", 3)
    tc.build(nest.fuse_consumer("B", "A.i_outer").rfactor("B.i_inner"))(x, outputs=[a])
    np.testing.assert_array_equal(a, [1, 2, 3, 4])


def test_a_copy_of_a_state_is_stale_once_its_reader_writes_the_state(monkeypatch):
    """No front end makes a recurrence, so the rule of form that refuses one is lifted here."""
    monkeypatch.setattr(rewrites, "malformed_stage", lambda *_: iter(()))
    state, copy = (Buffer(name, FLOAT32, (8,)) for name in ("S", "S_cache"))
    t, i = Var("S.t"), Var("S_cache.i")
    time = (Axis(t, arith.ONE, Const(8)),)
    scan = Stage("S", state, time, (t,), Load(state, (arith.sub(t, 1),)))
    fill = Stage("S_cache", copy, (Axis(i, arith.ZERO, Const(8)),), (i,), Load(state, (i,)))
    cached = replace(scan, value=replace_buffers(scan.value, {state: copy}))
    record = Rewrite(CopyOf(copy), {"S": (scan,)}, {"S_cache": (fill,), "S": (cached,)})
    found = next(rewrites.RewriteProof(Program((), (state,), (scan,)), record).violations())
    assert found.reason == "S_cache is made from S, which S overwrites before S has finished."


def forged(tree, witness, change):
    return edit.witnessed(tree, with_stages(change)(tree), witness)


def assert_wrong_and_refused(tree, message):
    """The stages really give another result, on the evaluator."""
    program = tree.derivation.program
    shapes = ([[*map(int, x.shape)] for x in some] for some in (program.inputs, program.outputs))
    values = np.random.default_rng(0)
    call = {}, *([values.random(x, np.float32) for x in some] for some in shapes)
    wrong = replace(program, stages=tuple(stages_of(tree)))
    found, expected = (evaluated(x, definition(x), call)[0] for x in (wrong, program))
    assert not np.allclose(found, expected)
    assert message in verify(tree).reason


def test_a_reduction_cannot_be_cut_into_no_parts():
    tree = state_of(nest_of_text(SUM)).tree
    wrong = forged(tree, PartsOf("S", ()), lambda stages: [stages["S#init"]])
    assert_wrong_and_refused(wrong, "the parts of S do not fit")


def test_a_part_must_fold_into_the_element_of_its_term():
    """`C(n, n)` in place of `C(m, n)` has one axis for two subscripts."""
    tree = state_of(nest_of_text(PRODUCT)).tree
    start, fold = stages_of(tree)
    witness = PartsOf("C", (("C", tuple(axis.var for axis in fold.axes)),))
    assert verify(forged(tree, witness, lambda _: [start, fold])) is None
    wrong = forged(tree, witness, lambda _: [start, replace(fold, indices=fold.indices[1:] * 2)])
    assert_wrong_and_refused(wrong, "those are not the terms of C")


def test_a_later_step_cannot_give_a_value_to_a_read_that_lost_its_own():
    """T is dropped though Y reads it. Then a local copy of S takes its name."""
    text = "(float(8) X) -> (Y) { T(i) = X(i) * 2  S(i) = X(i) * 3  Y(i) = T(i) + S(i) }"
    tree = state_of(nest_of_text(text)).tree
    t, s, y = stages_of(tree)
    local = replace(s, name="L", target=t.target)
    wrong = forged(only("S", "Y")(tree), LocalOf(t.target, s.target), lambda _: [s, local, y])
    assert_wrong_and_refused(wrong, "Y reads T, which nothing writes")


def test_a_copy_cannot_be_narrower_than_its_formula():
    tree = state_of(nest_of_text(POINTWISE)).tree
    t, y = stages_of(tree)
    copy = replace(t, name="H", target=Buffer("H", FLOAT16, t.target.shape))
    reader = replace(t, value=Load(copy.target, t.indices))
    wrong = forged(tree, CopyOf(copy.target), lambda _: [copy, reader, y])
    assert verify(wrong).reason == "H is half, and its formula is not."


def test_the_proof_of_inlining_does_not_build_the_formulas_again(monkeypatch):
    """They grow along a chain, so that would take time that is quadratic in its length."""
    body = " ".join(f"T{n + 1}(i) = T{n}(i) * 3 + {n}" for n in range(30))
    tree = state_of(nest_of_text(f"(float(7) T0) -> (T30) {{ {body} }}")).tree
    for n in range(29, 0, -1):
        tree = inline.compute_inline(tree, f"T{n}")
    rebuilt, real = [], traverse.map_children
    monkeypatch.setattr(traverse, "map_children", lambda *x: rebuilt.append(x) or real(*x))
    assert verify(tree) is None
    assert len(rebuilt) < 10 * 30
