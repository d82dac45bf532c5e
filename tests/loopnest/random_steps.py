"""Random steps on a nest, and the check that each is refused or keeps the program's meaning."""

import random
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

import tcsched as tc
from tcsched.codegen.reference.evaluator import evaluate
from tcsched.expr import arith
from tcsched.expr.nodes import Var
from tcsched.expr.stmt import GPU_AXES, Allocate, Block, For, Function, If, Store
from tcsched.expr.tree import leaves
from tcsched.loopnest.nest import state_of
from tcsched.loopnest.schedule import Step
from tcsched.loopnest.steps import PRIMITIVES
from tests.fuzz.views import Placed
from tests.loopnest.random_programs import draw_case

NONSENSE = [0, -2, 2**40, "", "nothing", "A.nothing", None, (), (0, 0), ((0, 0),), 1.5, True]
FAVOURED = ["compute_at", "compute_at", "fuse_consumer", "store_at", "rfactor", "reorder"]
GPU_PRIMITIVES = {"bind", "double_buffer", "tensorize"}
CPU_CHOICES = sorted(PRIMITIVES.keys() - GPU_PRIMITIVES) + FAVOURED
MAX_LEAVES = 24  # past this a sequence ends, since tails double the nest


def _arguments(rng, tree, name):
    """Likely values for each parameter name that a primitive may have, around one statement."""
    every = leaves(tree.body)
    path, leaf = rng.choice(every + [pair for pair in every if not pair[1].stage.is_init])
    loops = [loop.name for loop in path]
    target, read = leaf.stage.target, [load.buffer for load in leaf.reads]
    stored = [(depth, w.buffer) for depth, loop in enumerate(path) for w in loop.storages]
    local = [buffer for _, buffer in stored]
    tensors = {"cache_write": [target], "stream": [target], "prefetch": [*read, *read, target]}
    tensors = (tensors | {"store_at": local, "double_buffer": local}).get(name, read)
    tensor = rng.choice(tensors) if tensors else None
    places = loops + [None] * (name == "cache_read")
    if name == "store_at" and tensor is not None:
        places = [None, *loops[: next(depth for depth, buffer in stored if buffer == tensor)]]
    if name == "rfactor":
        places = [loop.name for loop in path if loop.var not in leaf.write.variables]
    if name == "fuse_consumer":
        places = [loop.name for loop in path if loop.var in leaf.write.variables]
    groups = [loops[n : n + size] for size in (2, 2, 3) for n in range(len(loops) - size + 1)]
    if name == "rfactor":
        groups = [[place] for place in places] * 3 + [places[:2]] * (len(places) > 1)
    if name == "reorder":
        groups = [rng.sample(loops, len(group)) for group in groups]
    pair = rng.choice([group[:2] for group in groups] or [[]])
    dims = list(range(0 if tensor is None else len(tensor.shape)))
    blocks = [(dim, rng.choice([2, 3, 4])) for dim in dims[-1:]]
    inside = {x.stage.name for other, x in every if other[:1] == path[:1]}
    readers = [
        x.stage
        for _, x in every
        if x.stage.name not in inside
        and any(y.buffer == target and all(type(i) is Var for i in y.indices) for y in x.reads)
    ]
    consumers = [rng.choice([stage.target.name] * 3 + [stage.name]) for stage in readers]
    factors = [1, 2, 2, 2, 3, 3, 4, 4, 5, 8, 16]
    return {
        "loop": places,
        "loops": groups,
        "first": pair[:1],
        "second": pair[1:],
        "factor": factors,
        "first_factor": factors,
        "second_factor": factors,
        "distance": factors,
        "within": loops[-2:],
        "tensor": [] if tensor is None else [tensor.name],
        "producer": [buffer.name for buffer in read if buffer not in (*tree.inputs, target)],
        "consumer": [target.name] if name == "cache_read" else consumers,
        "layout": ["packed", "packed", tuple(dims[::-1]), (*blocks, *dims)],
        "dtype": ["int32", "int64", "double"],
        "padded": [True],
        "read": [0, 0, 1],
        "separate": [True],
        "statement": [leaf.stage.name] * leaf.stage.is_float32_sum,
        "exact": [True],
        "keep": [True],
        "axis": GPU_AXES,
        "precision": ["tf32"],
    }


def draw_step(rng, tree, choices=CPU_CHOICES):
    """A call of a registered primitive: mostly a likely one, and at times nonsense."""
    for _ in range(20):
        name = rng.choice(choices)
        parameters = PRIMITIVES[name].signature.parameters.values()
        wanted = [p for p in parameters if p.kind is not p.KEYWORD_ONLY or rng.random() < 0.3]
        for _ in range(4):
            likely = _arguments(rng, tree, name)
            if all(likely[parameter.name] for parameter in wanted):
                break
        else:
            continue
        args, options = [], []
        for parameter in wanted:
            value = rng.choice(likely[parameter.name])
            values = value if parameter.kind is parameter.VAR_POSITIONAL else [value]
            if rng.random() < 0.04:
                names = [x.name for path, _ in leaves(tree.body) for x in path] + [*tree.order]
                values[-1] = rng.choice(rng.choice([NONSENSE, names]))
            if parameter.kind is parameter.KEYWORD_ONLY:
                options.append((parameter.name, values[0]))
            else:
                args += values
        return Step(name, tuple(args), tuple(options))
    return Step("unroll", ("nothing",))


def definition(program):
    """The stages run one by one, with no help from the code under test."""
    stmts = []
    for stage in program.stages:
        stmt = Store(stage.target, stage.indices, stage.value, stage.reducer)
        stmt = If(arith.all_of(stage.condition), stmt)
        for axis in reversed(stage.axes):
            stmt = For(axis.var, axis.start, axis.stop, stmt)
        stmts.append(stmt)
    body = Block(stmts)
    for buffer in {stage.target for stage in program.stages} - set(program.outputs):
        body = Allocate((buffer,), body)
    return body


def evaluated(program, body, call):
    sizes, inputs, start = call
    outputs = [array.copy() for array in start]
    function = Function(program.inputs, program.outputs, body)
    evaluate(function, inputs, outputs, sizes, accumulated=program.accumulated)
    return outputs


def compiled(kernel, call, oddness=0, device=None, seed=0):
    """The kernel's results, from views that lie against protected pages, or on `device`."""
    sizes, inputs, start = call
    place = partial(Placed, random.Random(seed), oddness=oddness, device=device)
    given, outputs = [place(x) for x in inputs], [place(x, is_output=True) for x in start]
    named = {var.name: value for var, value in sizes.items()}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* has no value before its first")
            kernel(*[x.argument for x in given], outputs=[x.argument for x in outputs], **named)
    finally:
        found = [view.fetch(is_written=view in outputs) for view in given + outputs]
    return found[len(given) :]


def assert_same(found, expected, what):
    for a, b in zip(found, expected, strict=True):
        assert np.array_equal(a, b), f"{what}: {a.tolist()} is not {b.tolist()}"


@dataclass
class Tally:
    """Steps by primitive. `late` has the messages of refusals that came only with a call."""

    tried: Counter = field(default_factory=Counter)
    accepted: Counter = field(default_factory=Counter)
    late: list = field(default_factory=list)


def check_seed(seed, tally):
    """Takes random steps on a random program, and checks the nest after each of them."""
    rng = random.Random(seed)
    case = draw_case(rng)
    nest, program = case.nest.copy(), state_of(case.nest).program
    expected = [evaluated(program, definition(program), call) for call in case.calls]
    step = None
    try:
        for _ in range(rng.choice([4, 8, 12])):
            if not 0 < len(leaves(state_of(nest).tree.body)) <= MAX_LEAVES:
                break
            step, before = draw_step(rng, state_of(nest).tree), (state_of(nest).tree, nest.schedule)
            tally.tried[step.name] += 1
            try:
                getattr(nest, step.name)(*step.args, **dict(step.options))
            except tc.ScheduleError:
                assert (state_of(nest).tree, nest.schedule) == before, (
                    "a refused step changed the nest"
                )
                continue
            _check_statements(nest, case.calls, expected, tally)
            _check_machine_code(nest, case.calls, expected, tally)
            tally.accepted[step.name] += 1
        _check_bad_subscripts(nest, case, expected, tally)
        restored = tc.Schedule.from_json(nest.schedule.to_json())
        assert restored == nest.schedule
        assert state_of(case.nest.copy().apply(restored)).tree == state_of(nest).tree, (
            "the replay differs"
        )
    except Exception as error:
        sizes = [{var.name: value for var, value in call[0].items()} for call in case.calls]
        error.add_note(f"seed {seed}, sizes {sizes}\n{case.text}\n{nest.schedule}\nlast: {step}")
        raise


def allowed(nest, calls, expected, tally):
    """The calls and their results, less those that a proof which waited for the sizes refuses."""
    for call, wanted in zip(calls, expected, strict=True):
        try:
            state_of(nest).check_sizes(call[0])
        except tc.ScheduleError as error:
            tally.late.append(str(error))
            continue
        yield call, wanted


def _check_statements(nest, calls, expected, tally):
    program, printed, lowered = (
        state_of(nest).program,
        nest.root_stmt.node,
        nest.prepare_for_codegen().body,
    )
    assert str(printed) or not leaves(state_of(nest).tree.body)
    for call, wanted in allowed(nest, calls, expected, tally):
        assert_same(evaluated(program, printed, call), wanted, "root_stmt")
        assert_same(evaluated(program, lowered, call), wanted, "lower()")


def _check_machine_code(nest, calls, expected, tally):
    try:
        kernel = tc.build(nest)
    except tc.ScheduleError as error:
        assert "the CPU's limit" in str(error)
        tally.late.append(str(error))
        return
    for call, wanted in allowed(nest, calls, expected, tally):
        assert_same(compiled(kernel, call), wanted, "machine code")


def _check_bad_subscripts(nest, case, expected, tally):
    """A subscript that is out of range raises IndexError, unless the result does not need it."""
    program = state_of(nest).program
    for (sizes, inputs, start), wanted in allowed(nest, case.calls, expected, tally):
        bad = [
            np.full_like(array, 255) if buffer.name in case.subscripts else array
            for buffer, array in zip(program.inputs, inputs, strict=True)
        ]
        if case.subscripts:
            with suppress(IndexError):
                found = evaluated(program, nest.prepare_for_codegen().body, (sizes, bad, start))
                assert_same(found, wanted, "with bad subscripts")
