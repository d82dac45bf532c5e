"""Checks derived programs against finite differences of the forward program."""

import numpy as np

import tcsched as tc
from tcsched.autodiff import differentiate
from tcsched.loopnest.nest import state_of

STEP = 1e-6


def program_of(source, *inputs):
    return state_of(tc.define(source).loop_nest(*inputs)).program


def runner(program, target="reference", **sizes):
    kernel = tc.build(tc.LoopNest(program), target)
    known = {var.name: sizes[var.name] for var in program.sizes if var.name in sizes}

    def run(arrays):
        results = kernel(*arrays, **known)
        return list(results) if isinstance(results, tuple) else [results]

    return run


def floats(buffers):
    return [position for position, buffer in enumerate(buffers) if buffer.dtype.is_float]


def gradients(source, *inputs, seeds=None, target="reference"):
    """Of every float input. The results' gradients are ones unless they are given."""
    program = program_of(source, *inputs)
    outputs = runner(program, target)(inputs)
    known = [*inputs, *outputs, *(seeds or map(np.ones_like, outputs))]
    backward = differentiate(program, floats(program.inputs))
    return runner(backward.program, target)([known[source] for source in backward.sources])


def check(program, inputs, order=1, target="reference", **sizes):
    """Compares a random directional derivative along each input, `order` times over."""
    rng, forward = np.random.default_rng(order), runner(program, target, **sizes)
    wanted, outputs = floats(program.inputs), forward(inputs)
    seeds = [rng.standard_normal(output.shape).astype(output.dtype) for output in outputs]
    backward = differentiate(program, wanted)
    arguments = [[*inputs, *outputs, *seeds][source] for source in backward.sources]
    found = runner(backward.program, target, **sizes)(arguments)

    def loss(position, change):
        moved = forward([x + change if n == position else x for n, x in enumerate(inputs)])
        pairs = [(moved[n], outputs[n], seeds[n]) for n in floats(program.outputs)]
        return sum((np.where(np.isfinite(old), new, 0) * seed).sum() for new, old, seed in pairs)

    for position, gradient in zip(wanted, found, strict=True):
        assert gradient.shape == inputs[position].shape
        direction = rng.standard_normal(gradient.shape)
        slope = (loss(position, STEP * direction) - loss(position, -STEP * direction)) / (2 * STEP)
        np.testing.assert_allclose((gradient * direction).sum(), slope, rtol=1e-5, atol=1e-6)
    # A saved maximum cannot move apart from its terms. The tests of autograd cover that case.
    extremes = {stage.target.name for stage in program.stages if stage.reducer in ("min", "max")}
    if order > 1 and extremes.isdisjoint(buffer.name for buffer in backward.program.inputs):
        check(backward.program, arguments, order - 1, target, **sizes)


def draw(*shapes):
    """Doubles for each shape. Anything else is an input already."""
    rng = np.random.default_rng(0)
    return [rng.standard_normal(x) if isinstance(x, tuple) else x for x in shapes]


def check_text(source, *shapes, order=2, target="reference"):
    inputs = draw(*shapes)
    check(program_of(source, *inputs), inputs, order, target)
