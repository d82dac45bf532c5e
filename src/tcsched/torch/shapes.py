"""The shapes of results, for inputs whose extents may be PyTorch's symbolic integers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tcsched.driver.operator import Operator
from tcsched.expr.nodes import Affine, Binary, Const, Expr, Var
from tcsched.expr.types import DType
from tcsched.runtime.arrays.signature import Signature

_UNKNOWN_EXTENT = 1024  # stands in for one that depends on data, of which PyTorch has no example
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def general_signature(op: Operator, described: Sequence[Any]) -> tuple[Signature, bool]:
    """`Operator.general_signature`, at examples of the extents.

    `described` has each input's shape, or a size's value.
    """
    pairs = list(zip(op.definition.parameters, described, strict=True))
    values = {parameter.name: value for parameter, value in pairs if parameter.is_size}
    examples = [() if p.is_size else tuple(map(_example, shape)) for p, shape in pairs]
    return op.general_signature(examples, values)


def result_layouts(op: Operator, described: Sequence[Any]) -> list[tuple[list[Any], DType]]:
    """The shape and type of each result."""
    general, _ = general_signature(op, described)
    pairs = zip(op.definition.parameters, described, strict=True)
    shapes = [() if parameter.is_size else shape for parameter, shape in pairs]
    extents: dict[Expr, list[Any]] = {}
    for buffer, shape in zip(general.inputs, shapes, strict=True):
        for size, extent in zip(buffer.shape, shape, strict=True):
            extents.setdefault(size, [int(size)] if isinstance(size, Const) else []).append(extent)
    # An extent that the program has as a constant becomes a guard of the graph.
    for first, *others in extents.values():
        for other in others:
            torch._check(first == other)  # type: ignore[no-untyped-call]
    sizes = {size: found[0] for size, found in extents.items()}
    return [([_value(x, sizes) for x in b.shape], b.dtype) for b in general.outputs]


def _example(extent: Any) -> int:
    """A value of the extent. Unlike `int`, this does not tie the graph to it."""
    hint = extent.node.hint if isinstance(extent, torch.SymInt) else extent
    return _UNKNOWN_EXTENT if hint is None else int(hint)


def _value(index: Expr, sizes: Mapping[Expr, Any]) -> Any:
    match index:
        case Var():
            return sizes[index]
        case Affine(atoms, coefs, offset):
            return sum((c * _value(x, sizes) for x, c in zip(atoms, coefs, strict=True)), offset)
        case Binary(op, left, right):
            return _OPERATORS[op](_value(left, sizes), _value(right, sizes))
    return int(index)
