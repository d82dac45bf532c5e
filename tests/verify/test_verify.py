"""Each rule of the verifier, on trees built by hand."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from tcsched import Buffer, Var
from tcsched.bounds import solver
from tcsched.bounds.effort import TooHard
from tcsched.expr.stage import initializer
from tcsched.verify import verifier
from tests.ir import arith, lifted
from tests.verify.trees import (
    buffer,
    edit,
    fuse,
    leaf,
    loop,
    mark,
    nest,
    split,
    stage,
    storage,
    swap,
    tree,
)

replace, verify = lifted(dataclasses.replace), lifted(verifier.verify)
nonlinear_sizes = lifted(verifier.nonlinear_sizes)

K, M, N = Var("K"), Var("M"), Var("N")
i, j = Var("Y.i"), Var("T.j")


def matmul(m=M, n=N, k=K):
    a, b, c = buffer("A", m, k), buffer("B", k, n), buffer("C", m, n)
    fold = stage("C", c, {"m": m, "n": n, "k": k}, lambda m, n, k: a[m, k] * b[k, n], "+")
    return tree([initializer(fold), fold], inputs=[a, b])


X, T, Y = buffer("X", N + 1), buffer("T", N + 1), buffer("Y", N)
PRODUCER = stage("T", T, {"i": N + 1}, lambda i: X[i])
CONSUMER = stage("Y", Y, {"i": N}, lambda i: T[i] + T[i + 1])


def blur(*body, stages=(PRODUCER, CONSUMER), **options):
    return tree(stages, *body, inputs=[X], **options)


def local(count=2, origin=i, extent=2, kind="serial"):
    rows = loop(j, count, leaf(PRODUCER, i + j))
    storages = [storage(T, [origin], [extent])]
    return loop(i, N, rows, leaf(CONSUMER, i), kind=kind, storages=storages)


def sliding(extent=2, direction=1, kind="serial"):
    fresh = loop(j, 2, leaf(PRODUCER, i + j, guard=[(i < 1) | (j > 0)]))
    ring = storage(T, [0], [extent], (0, direction))
    return blur(loop(i, N, fresh, leaf(CONSUMER, i), kind=kind), storages=[ring])


def refusal(root, sizes=None):
    found = verify(root, sizes)
    return found.kind, found.loop, found.example


def test_a_tiled_matmul_is_right_for_all_sizes():
    root = split(split(split(matmul(), "C.m", 6, tail=True), "C.n", 16), "C.k", 256)
    root = swap(swap(swap(root, "C.n_inner"), "C.n_inner"), "C.m_inner")
    assert verify(mark(mark(root, "C.m_outer", "parallel"), "C.n_inner", "vector")) is None


def test_a_leaf_stays_in_its_domain():
    root = blur(nest(PRODUCER), loop(i, arith.ceil_div(N, 4) * 4, leaf(CONSUMER, i)))
    assert refusal(root) == ("domain", None, "with N=1, Y runs the point (i=1) at i=1.")


def test_a_condition_is_part_of_the_domain():
    late = replace(CONSUMER, condition=(i >= 2,))
    assert refusal(blur(stages=(PRODUCER, late)))[0] == "domain"
    guarded = loop(i, N, leaf(late, i, guard=[i > 1]))
    assert verify(blur(nest(PRODUCER), guarded, stages=(PRODUCER, late))) is None


def test_assumptions_are_used():
    root = blur(nest(PRODUCER), loop(i, N // 4 * 4, leaf(CONSUMER, i)))
    assert refusal(root) == ("coverage", None, "with N=1, Y[0] is never written.")
    inputs = [X, buffer("Z", arith.sub(0, arith.mod(N, 4)))]  # no extent is negative
    assert verify(tree((PRODUCER, CONSUMER), *root.body, inputs=inputs)) is None
    made_up = replace(root, assumptions=(arith.compare("==", arith.mod(N, 4), arith.ZERO),))
    assert "assumptions are not the program's" in verify(made_up).reason
    assert verify(root, {N: 8}) is None


def test_no_point_runs_twice_in_one_storage():
    example = "with N=2, T computes T[1] at i=0, j=1 and again at i=1, j=0."
    assert refusal(blur(replace(local(), storages=()))) == ("once", "Y.i", example)
    assert refusal(blur(nest(PRODUCER), nest(PRODUCER), nest(CONSUMER)))[0] == "once"
    assert verify(blur(nest(PRODUCER), local(kind="parallel"))) is None


def test_all_that_is_read_is_computed_in_the_same_storage():
    example = "with N=1, Y reads T[1] at i=0, but T does not write it in that iteration of Y.i."
    assert refusal(blur(local(count=1))) == ("coverage", "Y.i", example)
    assert refusal(blur(nest(PRODUCER), local(count=1)))[0] == "coverage"
    assert refusal(blur(nest(CONSUMER)))[0] == "coverage"


def test_a_reduction_needs_all_its_points_and_its_start():
    short = edit(matmul(), "C.k", lambda old: [replace(old, extent=K - 1)])
    assert refusal(short)[2] == "with K=1, M=1, N=1, C never runs at m=0, n=0, k=0."
    root = matmul()
    assert refusal(replace(root, body=root.body[::-1]))[2] == (
        "with K=1, M=1, N=1, C updates C[0, 0] at m=0, n=0, k=0, "
        "before the initialization of C writes it at m=0, n=0."
    )


def test_a_branch_that_is_not_taken_needs_nothing():
    either = stage("Y", Y, {"i": N}, lambda i: arith.select(i < 3, T[i], X[i]))
    first = loop(j, arith.minimum(N, 3), leaf(PRODUCER, j))
    assert verify(blur(first, nest(either), stages=(PRODUCER, either))) is None
    masked = stage("Y", Y, {"i": N}, lambda i: arith.select(X[i] < 3, T[i], X[i]))
    assert refusal(blur(first, nest(masked), stages=(PRODUCER, masked)))[0] == "coverage"


@pytest.mark.parametrize("index", [lambda i: i * i, lambda i: arith.cast(i.dtype, X[i])])
def test_an_unknown_subscript_needs_its_whole_dimension(index):
    gather = stage("Y", Y, {"i": N}, lambda i: T[arith.checked(index(i), N + 1, "T")])
    assert verify(blur(stages=(PRODUCER, gather))) is None
    most = loop(j, N, leaf(PRODUCER, j))
    assert refusal(blur(most, nest(gather), stages=(PRODUCER, gather)))[0] == "coverage"


def test_a_read_follows_its_write():
    fused = loop(i, N + 1, leaf(PRODUCER, i), leaf(CONSUMER, i, guard=[i < N]))
    example = "with N=1, Y reads T[1] at i=0, before T writes it at i=1."
    assert refusal(blur(fused)) == ("order", "Y.i", example)
    shifted = loop(i, N + 1, leaf(PRODUCER, i), leaf(CONSUMER, i - 1, guard=[i >= 1]))
    assert verify(blur(shifted)) is None
    assert refusal(mark(blur(shifted), "Y.i", "vector"))[:2] == ("vector", "Y.i")


def test_a_later_write_follows_reads_and_writes():
    again = stage("T#2", T, {"i": N + 1}, lambda i: 0.0)
    stages, nests = (PRODUCER, CONSUMER, again), [nest(PRODUCER), nest(CONSUMER)]
    assert verify(blur(stages=stages, outputs=[Y])) is None
    for place, earlier in enumerate(["T writes", "Y reads"]):
        body = [*nests[:place], nest(again), *nests[place:]]
        found = verify(blur(*body, stages=stages, outputs=[Y]))
        assert found.reason == f"T#2 would overwrite elements of T before {earlier} them."


def test_threads_may_not_fold_into_one_element_but_lanes_may():
    found = verify(mark(matmul(), "C.k", "parallel"))
    assert (found.kind, found.loop, found.stage, found.tensor) == ("race", "C.k", "C", "C")
    assert found.example == "with K=2, M=1, N=1, iterations k=0 and k=1 both update C[0, 0]."
    assert verify(mark(matmul(), "C.k", "vector")) is None


def test_a_scatter_may_collide_anywhere():
    ids, counts = Buffer("I", "int32", (N,)), buffer("H", 8)
    fold = stage("H", counts, {"n": N}, lambda n: 1.0, "+", lambda n: [ids[n]])
    root = tree([initializer(fold), fold], inputs=[ids])
    assert verify(mark(root, "H.n", "vector")) is None
    assert refusal(mark(root, "H.n", "parallel"))[:2] == ("race", "H.n")


def test_accesses_stay_in_their_storage():
    example = "with N=1, T writes T[1] at i=0, j=1, but only T[0:1] is stored."
    assert refusal(blur(local(extent=1))) == ("storage", "Y.i", example)
    assert refusal(blur(local(origin=i + 1)))[0] == "storage"
    assert verify(blur(local(origin=i - 1, extent=3))) is None


def test_each_copy_of_a_loop_has_its_own_storage():
    root = split(blur(local()), "Y.i", 4, tail=True)
    assert verify(root) is None
    short = edit(root.body[1], "T.j", lambda old: [replace(old, extent=arith.ONE)])
    assert refusal(replace(root, body=(root.body[0], short)))[:2] == ("coverage", "Y.i_tail")


def test_a_ring_keeps_what_is_still_in_use():
    assert verify(sliding()) is None
    assert refusal(sliding(extent=1))[0] == "ring"
    assert refusal(sliding(direction=-1))[:2] == ("ring", "Y.i")
    assert refusal(sliding(kind="parallel"))[0] == "race"


def test_fused_symbolic_loops_are_proved_at_the_real_sizes():
    root = fuse(matmul(), "C.m")
    assert nonlinear_sizes(matmul()) == ()
    assert nonlinear_sizes(root) == (N,)
    assert verify(root) is None
    assert [verify(root, {N: size}) for size in (0, 1, 1000)] == [None] * 3
    assert refusal(root, {M: 3})[0] == "unsupported"
    assert refusal(mark(root, "C.k", "parallel"))[2].startswith("with K=2, M=1, N=2,")
    capped = edit(root, "C.m_fused", lambda old: [replace(old, extent=M * arith.minimum(N, 99))])
    assert verify(capped) is None
    assert refusal(capped, {N: 100})[0] == "coverage"


def test_a_long_chain_of_fusions_and_splits_is_proved():
    root = swap(split(split(matmul(1000, 999, 77), "C.m", 6), "C.n", 16), "C.m_inner")
    root = split(fuse(root, "C.m_outer"), "C.m_outer_fused", 7)
    root = split(fuse(root, "C.m_outer_fused_inner"), "C.m_outer_fused_inner_fused", 5)
    root = split(fuse(root, "C.n_inner"), "C.n_inner_fused", 9, tail=True)
    root = split(fuse(root, "C.m_outer_fused_outer"), "C.m_outer_fused_outer_fused", 11, tail=True)
    assert verify(mark(root, "C.m_outer_fused_outer_fused_outer", "parallel")) is None
    assert refusal(replace(root, body=root.body[:-1]))[0] == "coverage"


@pytest.mark.parametrize("guard", [i * i >= 0, X[i] > 0])
def test_a_guard_that_is_not_affine_is_refused(guard):
    root = blur(nest(PRODUCER), loop(i, N, leaf(CONSUMER, i, guard=[guard])))
    assert refusal(root)[0] == "unsupported"


SHIFTING = stage("Y", Y, {"i": N}, lambda i: Y[0])
FOLDING = replace(CONSUMER, reducer="+")


@pytest.mark.parametrize(
    ("root", "reason"),
    [
        (blur(nest(PRODUCER), loop(i, N, nest(CONSUMER))), "Y.i is already in use"),
        (blur(nest(PRODUCER), leaf(CONSUMER, i)), "depends on Y.i, which is not around it"),
        (blur(nest(PRODUCER), loop(i, j, leaf(CONSUMER, i))), "extent of Y.i depends on T.j"),
        (blur(local(extent=i + 2)), "storage of T cannot depend on Y.i"),
        (blur(storages=[storage(T, [0, 0], [1, 1])]), "does not fit its dimensions"),
        (blur(storages=[replace(storage(T, [0], [N + 1]), layout=((0, 2),))]), "does not fit"),
        (blur(storages=[storage(X, [0], [N + 1])]), "X starts from the caller's values"),
        (blur(stages=(PRODUCER, FOLDING), storages=[storage(Y, [0], [N])]), "Y starts from"),
        (blur(nest(PRODUCER), nest(CONSUMER), nest(FOLDING)), "two different statements"),
        (replace(blur(), order=("Y",)), "T is missing from the order"),
        (blur(stages=(SHIFTING,)), "that it writes at other points"),
        (blur(local(kind="simd")), "not a kind of loop"),
    ],
)
def test_a_malformed_tree_is_refused(root, reason):
    found = verify(root)
    assert found.kind == "structure"
    assert reason in found.reason


def test_a_temporary_may_not_be_read_unless_something_writes_it():
    found = verify(blur(stages=(CONSUMER,)))
    assert found.kind == "coverage"
    assert "elements of T that nothing writes" in found.reason


def test_names_mean_nothing_to_isl():
    odd = Var("exists [a] -> { floor")
    assert verify(split(matmul(odd, Var("min"), Var("0")), "C.m", 4, tail=True)) is None


def test_running_out_of_operations_is_a_quiet_refusal(monkeypatch, capfd):
    root = split(split(matmul(M, 1013, 1019), "C.m", 1021), "C.m_inner", 31)
    root = mark(root, "C.m_inner_outer", "parallel")
    with monkeypatch.context() as patch:
        for name, value in {"MAX_WORK": 1, "_EASY": 8}.items():
            patch.setattr(solver, name, value)
        with pytest.raises(TooHard):
            verify(root)
    assert capfd.readouterr() == ("", "")
    assert verify(root) is None


def racing_example(factor):
    return verify(mark(split(matmul(), "C.k", factor), "C.k_outer", "parallel")).example


def test_threads_may_prove_at_once():
    factors = range(50, 66)
    with ThreadPoolExecutor(4) as threads:
        examples = list(threads.map(racing_example, factors))
    assert [text.split(",")[0] for text in examples] == [f"with K={f + 1}" for f in factors]
