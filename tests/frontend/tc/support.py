"""Short ways from a source to its program, its results or its error."""

import numpy as np
import pytest

from tcsched.driver.evaluator import SimpleIREvaluator
from tcsched.errors import ArgumentError, SourceError
from tcsched.frontend.tc import choose, parse
from tcsched.loopnest.nest import LoopNest


def definition(source, constants=None):
    return choose(parse(source, constants), None)


def program(source, *shapes, **options):
    return definition(source).template.instantiate(shapes, **options)


def shape_of(buffer):
    return tuple(int(extent) for extent in buffer.shape)


def ranges_of(stage):
    return {a.var.name.partition(".")[2]: (int(a.start), int(a.stop)) for a in stage.axes}


def run(source, *inputs):
    """The results of the reference evaluator."""
    parsed = definition(source)
    arrays = {
        parameter.name: np.asarray(given, parameter.dtype.numpy)
        for parameter, given in zip(parsed.parameters, inputs, strict=True)
    }
    values = {p.name: int(arrays[p.name]) for p in parsed.parameters if p.is_size}
    made = parsed.template.instantiate([array.shape for array in arrays.values()], values=values)
    return SimpleIREvaluator(LoopNest(made))(**arrays)


def assert_same(found, expected, dtype):
    np.testing.assert_array_equal(found, np.asarray(expected, dtype), strict=True)


def source_error(source, constants=None):
    with pytest.raises(SourceError) as caught:
        parse(source, constants)
    return str(caught.value)


def argument_error(source, *shapes, **options):
    parsed = definition(source)
    with pytest.raises(ArgumentError) as caught:
        parsed.template.instantiate(shapes, **options)
    return str(caught.value)
