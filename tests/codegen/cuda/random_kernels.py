"""Random GPU schedules, and the check that each is refused or gives the program's result."""

import random

import ml_dtypes
import numpy as np

import tcsched as tc
from tcsched.expr.stmt import BLOCK_AXES, THREAD_AXES
from tcsched.expr.tree import leaves, loops
from tcsched.loopnest.nest import state_of
from tests.loopnest import random_steps as steps
from tests.loopnest.random_programs import draw_case

CHOICES = [name for name in steps.CPU_CHOICES if name != "parallel"]
CHOICES += ["bind", "bind", "split", "split", "cache_read", "cache_write", "double_buffer"]


def attempt(nest, tally, name, *args, **options):
    """Takes a step, and says whether it was accepted."""
    tally.tried[name] += 1
    try:
        getattr(nest, name)(*args, **options)
    except tc.ScheduleError:
        return False
    tally.accepted[name] += 1
    return True


def random_steps(rng, nest, tally, count, choices):
    for _ in range(count):
        if 0 < len(leaves(state_of(nest).tree.body)) <= steps.MAX_LEAVES // 2:
            step = steps.draw_step(rng, state_of(nest).tree, choices)
            attempt(nest, tally, step.name, *step.args, **dict(step.options))


def _bind_freely(rng, nest, tally):
    """Offers most loops to an axis, and outer ones to blocks."""
    for path, _ in leaves(state_of(nest).tree.body):
        blocks = rng.choice([0, 1, 1, 1, 2])
        for depth, loop in enumerate(path):
            if loop.kind == "serial" and rng.random() < (0.25 if loop.storages and depth else 0.8):
                axes = BLOCK_AXES if depth < blocks else (THREAD_AXES[0], *THREAD_AXES)
                attempt(nest, tally, "bind", loop.name, rng.choice(axes))


def double_freely(nest, tally):
    for name in sorted(
        {w.buffer.name for _, x in loops(state_of(nest).tree.body) for w in x.storages}
    ):
        attempt(nest, tally, "double_buffer", name)


def gpu_steps(rng, nest, tally):
    random_steps(rng, nest, tally, rng.choice([3, 6, 10]), CHOICES)
    _bind_freely(rng, nest, tally)
    double_freely(nest, tally)
    random_steps(rng, nest, tally, rng.choice([0, 2]), CHOICES)


def _spoiled(rng, array):
    """Subscripts of which one is far out of range."""
    array = array.copy()
    limits = np.iinfo(array.dtype)
    if array.size:
        array.flat[rng.randrange(array.size)] = rng.choice([limits.max, limits.min or 255])
    return array


def check_nest(rng, nest, calls, expected, subscripts, tally, target):
    """Runs the calls on views, and again with a bad element in the inputs named in `subscripts`.

    A target that only compiles, such as "cuda:sm_90", only compiles.
    """
    tally.tried["kernels"] += 1
    try:
        kernel = tc.build(nest, target, tc.Schedule())
    except tc.ScheduleError as error:
        tally.late.append(str(error))
        return
    tally.accepted["kernels"] += 1
    if target.startswith("cuda:"):
        assert kernel.ptx
        return
    for (sizes, inputs, start), wanted in zip(calls, expected, strict=True):
        oddness, layouts = rng.choice([0, 0, 0.15, 0.5]), rng.getrandbits(32)
        named = zip(state_of(nest).program.inputs, inputs, strict=True)
        bad = [_spoiled(rng, x) if buffer.name in subscripts else x for buffer, x in named]
        for given in [inputs, bad][: 1 + bool(subscripts)]:
            try:
                found = steps.compiled(kernel, (sizes, given, start), oddness, target, layouts)
            except IndexError:
                if given is inputs:
                    raise
                found = None
            except tc.ScheduleError as error:  # a proof that waited for the sizes
                tally.late.append(str(error))
                break
            tally.tried["bad subscripts"] += given is bad
            tally.accepted["bad subscripts"] += found is None
            # A bad subscript may go unnoticed only if the result does not need it.
            if found is not None:
                steps.assert_same(found, wanted, target)


def check_program(seed, tally, target):
    """A random program under random steps."""
    rng = random.Random(seed)
    case = draw_case(rng)
    nest, program = case.nest.copy(), state_of(case.nest).program
    expected = [steps.evaluated(program, steps.definition(program), call) for call in case.calls]
    try:
        gpu_steps(rng, nest, tally)
        check_nest(rng, nest, case.calls, expected, case.subscripts, tally, target)
    except Exception as error:
        sizes = [{var.name: value for var, value in call[0].items()} for call in case.calls]
        error.add_note(f"seed {seed}, sizes {sizes}\n{case.text}\n{nest.schedule}")
        raise


TYPES = {
    "half": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "int8": np.int8,
    "uint8": np.uint8,
    "float": np.float32,
}


def _stage(rng, nest, tally, tensor, threads):
    """Copies an operand's tile to shared memory with all the threads of a block."""
    nest.cache_read(tensor, "C.k_outer", layout=rng.choice([None, None, (1, 0)]))
    name = f"{tensor}_cache"
    own = [loop for loop in nest.loops if loop.startswith(f"{name}.")]
    if len(own) < 2:
        return
    nest.reorder(*rng.sample(own, 2))
    nest.fuse(*[loop for loop in nest.loops if loop in own])
    loop = next(loop for loop in nest.loops if loop.startswith(f"{name}."))
    if width := rng.choice([0, 2, 4, 8, 16]):
        nest.split(loop, width).vectorize(f"{loop}_inner")
        loop += "_outer"
    nest.split(loop, threads).bind(f"{loop}_inner", "threadIdx.x").unroll(f"{loop}_outer")
    if rng.random() < 0.6:
        attempt(nest, tally, "double_buffer", name)


def check_product(seed, tally, target):
    """A matrix product of small integers in tiles, on plain, dot or matrix instructions."""
    rng, data = random.Random(seed), np.random.default_rng(seed)
    kind = rng.choice(sorted(TYPES))
    m, n, k = (rng.choice([1, 2, 5, 13, 16, 29, 32, 33, 48, 61, 64, 72, 96]) for _ in range(3))
    left, right = rng.choice(["m,k", "k,m"]), rng.choice(["k,n", "n,k"])
    op = tc.define(
        f"def f({kind}({left.upper()}) A, {kind}({right.upper()}) B) -> (C) "
        f"{{ C(m,n) +=! A({left}) * B({right}) }}",
        dynamic=rng.choice([(), (), (), ("M",), ("N", "K")]),
    )
    a, b = (data.integers(-4 * (kind != "uint8"), 5, shape) for shape in ((m, k), (k, n)))
    views = (a if left == "m,k" else a.T, b if right == "k,n" else b.T)
    inputs = [np.ascontiguousarray(view).astype(TYPES[kind]) for view in views]
    is_bytes = kind.endswith("int8")
    way = rng.choice(["matrix", "matrix", "dot" if is_bytes else "plain"])
    terms = 4 if way != "matrix" else 32 // np.dtype(TYPES[kind]).itemsize
    rows, columns = (16, 8) if way == "matrix" else (rng.choice([2, 4]), rng.choice([1, 2, 4]))
    down, across, warps, depth = (rng.choice([1, 2]) for _ in range(4))
    nest = op.loop_nest(*inputs)
    try:
        nest.tile("C.m", "C.n", rows * down * warps, columns * across * 2)
        nest.split("C.k", terms * depth).split("C.k_inner", terms)
        nest.split("C.m_inner", rows * down).split("C.m_inner_inner", rows)
        nest.split("C.n_inner", columns * across).split("C.n_inner_inner", columns)
        tiles = ["C.k_inner_outer", "C.m_inner_inner_outer", "C.n_inner_inner_outer"]
        tile = ["C.m_inner_inner_inner", "C.n_inner_inner_inner", "C.k_inner_inner"]
        nest.reorder("C.k_outer", "C.m_inner_outer", "C.n_inner_outer", *tiles, *tile)
        nest.bind("C.m_outer", "blockIdx.y").bind("C.n_outer", "blockIdx.x")
        nest.bind("C.m_inner_outer", "threadIdx.z").bind("C.n_inner_outer", "threadIdx.y")
        for loop in tiles + (tile[:2] if way != "matrix" else []):
            nest.unroll(loop)
        if way == "matrix":
            nest.tensorize(*tile, precision="tf32" if kind == "float" else None)
        elif way == "dot":
            nest.tensorize(tile[2])
        for counts in tally.tried, tally.accepted:
            counts["tensorize"] += way != "plain"
        if rng.random() < 0.15:
            nest.bind("C.k_outer", "blockIdx.z")
        elif rng.random() < 0.8:
            nest.cache_write("C", "C.n_outer")
        for tensor in "AB":
            if rng.random() < 0.8:
                _stage(rng, nest, tally, tensor, 32)
        random_steps(rng, nest, tally, rng.choice([0, 0, 3]), CHOICES)
        wanted = (a @ b).astype(state_of(nest).program.outputs[0].dtype.numpy)
        check_nest(rng, nest, [({}, inputs, [wanted + 1])], [[wanted]], (), tally, target)
    except Exception as error:
        error.add_note(f"seed {seed}, {kind} {left} {right} {m}x{n}x{k}\n{nest.schedule}")
        raise
