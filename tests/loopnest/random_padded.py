"""Random reductions over guarded reads, in every way of writing them, under random schedules."""

import random

import numpy as np

import tcsched as tc
from tcsched.expr.tree import leaves
from tcsched.loopnest.nest import state_of
from tests.autoschedule.machines import MACHINES, RandomDecisions
from tests.helpers import nest_for
from tests.loopnest.random_steps import MAX_LEAVES, compiled, definition, draw_step, evaluated


def _subscript(rng, output, tap, extent):
    """A subscript into `extent`, and the conditions under which it is in bounds."""
    stride, dilation, pad = rng.choice([1, 1, 1, 2, 3]), rng.choice([1, 1, 2]), rng.randint(0, 3)
    place = f"{stride} * {output} + {dilation} * {tap} - {pad}"
    kind = rng.choice(["plain"] * 6 + ["gradient"] * 2 + ["reversed", "clamp", "mirror"])
    if kind == "gradient":
        place = f"({output} + {pad} - {dilation} * {tap})"
        tests = [(place, ">=", 0), (f"{place} % {stride}", "==", 0)]
        return f"{place} / {stride}", [*tests, (f"{place} / {stride}", "<", extent)]
    if kind == "clamp":
        return f"min(max({place}, 0), {extent - 1})", []
    if kind == "mirror":
        return f"min(abs({place}), {extent - 1})", []
    low = rng.choice([0, 0, 0, 1])
    tests = [(place, ">=", low), (place, "<", extent)]
    return f"{extent - 1} - ({place})" if kind == "reversed" else place, tests


def _guarded(rng, tests, value, fill):
    tests = rng.sample(tests, len(tests))
    if not tests:
        return value
    form = rng.choice(["and", "and", "and", "or", "nested"])
    if form == "or":
        opposite = {">=": "<", "<": ">=", "==": "!="}
        return (
            f"({' || '.join(f'{a} {opposite[op]} {b}' for a, op, b in tests)} ? {fill} : {value})"
        )
    if form == "nested":
        return (
            f"({' '.join(map(str, tests[0]))} ? {_guarded(rng, tests[1:], value, fill)} : {fill})"
        )
    return f"({' && '.join(f'{a} {op} {b}' for a, op, b in tests)} ? {value} : {fill})"


def draw(rng, longest):
    """TC text and its inputs, which are whole numbers, and perhaps an infinite weight."""
    rank = rng.choice([1, 1, 2])
    extents = [rng.randint(1, 4) for _ in range(rank - 1)] + [rng.randint(1, longest)]
    outputs, taps = "yx"[-rank:], "rs"[-rank:]
    dtype = rng.choice(["float"] * 4 + ["double", "half", "bfloat16", "int8", "int32"])
    is_float = not dtype.startswith("int")
    reducer = rng.choice(["+", "+", "+", "max"])
    neutral = "0" if reducer == "+" else "-1.0 / 0.0" if is_float else "-100"
    fill, op = rng.choice([neutral] * 4 + ["2", "K(0, 0)"]), "*" if reducer == "+" else "+"

    def term(tensor):
        places = [_subscript(rng, *axis) for axis in zip(outputs, taps, extents, strict=True)]
        read = f"{tensor}(c, {', '.join(place for place, _ in places)})"
        tests = [test for _, own in places for test in own]
        tests += rng.choice([[]] * 6 + [[("f", ">=", 1)], [("K(f, 0)", ">=", 0)]])
        weight = f"K(f, {' + '.join(taps)})"
        inside = [f"{read} {op} {weight}", f"{weight} {op} {read}", f"abs({read} - {weight})"]
        inside += [f"{read} {op} {weight} {op} Z{read[1:]}"]
        if rng.random() < 0.4:
            return _guarded(rng, tests, rng.choice(inside), fill)
        return (
            f"{_guarded(rng, tests, rng.choice([read] * 3 + [f'{read} + 1']), fill)} {op} {weight}"
        )

    value = " + ".join(
        term(rng.choice("XXZ")) if n else term("X") for n in range(rng.choice([1, 1, 1, 2]))
    )
    ranges = [
        f"{i} in 0:{rng.randint(max(n // 2, 1), n + 2)}"
        for i, n in zip(outputs, extents, strict=True)
    ]
    ranges += [f"{tap} in 0:{rng.choice([1, 2, 3, 3, 3])}" for tap in taps]
    shape = (rng.randint(1, 2), *extents)
    ranges += [f"c in 0:{shape[0]}", "f in 0:2"]
    dims = ", ".join(map(str, shape))
    source = f"""def f({dtype}({dims}) X, {dtype}({dims}) Z, {dtype}(2, 6) K) -> (Y) {{
        Y(f, {", ".join(outputs)}) {reducer}=! {value} where {", ".join(ranges)} }}"""
    nest = tc.define(source).loop_nest(shape, shape, (2, 6))
    numbers = np.random.default_rng(rng.getrandbits(32))
    inputs = [
        numbers.integers(-3, 4, [int(n) for n in x.shape]).astype(x.dtype.numpy)
        for x in state_of(nest).program.inputs
    ]
    if is_float and rng.random() < 0.4:
        inputs[2][rng.randrange(2), rng.randrange(3)] = rng.choice([np.inf, -np.inf])
    (result,) = state_of(nest).program.outputs
    return (
        source,
        nest,
        ({}, inputs, [np.zeros([int(n) for n in result.shape], result.dtype.numpy)]),
    )


def _by_hand(rng, nest):
    for _ in range(8):
        path, _ = rng.choice(leaves(state_of(nest).tree.body))
        try:
            if rng.random() < 0.4:
                loop = rng.choice([None, *(loop.name for loop in path)])
                nest.cache_read(
                    rng.choice("XXZ"), loop, layout=rng.choice([None, "packed"]), padded=True
                )
            elif len(leaves(state_of(nest).tree.body)) < MAX_LEAVES // 2:
                step = draw_step(rng, state_of(nest).tree)
                getattr(nest, step.name)(*step.args, **dict(step.options))
        except tc.ScheduleError:
            pass
    return nest


def check_seed(seed):
    """Gives the schedule, which is random steps or a random point of the CPU's space."""
    rng = random.Random(seed)
    source, nest, call = draw(rng, 9 if seed % 2 else 150)
    program = state_of(nest).program
    expected = evaluated(program, definition(program), call)
    try:
        if seed % 2:
            nest = _by_hand(rng, nest)
            np.testing.assert_array_equal(
                evaluated(program, nest.prepare_for_codegen().body, call), expected
            )
        else:
            nest = nest_for(nest, rng.choice(list(MACHINES.values())), RandomDecisions(seed))
        kernel = tc.build(nest, schedule=tc.Schedule())
        np.testing.assert_array_equal(compiled(kernel, call), expected)
    except Exception as error:
        error.add_note(f"seed {seed}\n{source}\n{nest.schedule}")
        raise
    return nest.schedule
