"""`Compute` and `Reduce`: stages written as Python functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tcsched.errors import SourceError
from tcsched.expr import arith
from tcsched.expr.limits import MAX_AXES
from tcsched.expr.nodes import Buffer, Expr, Load, node
from tcsched.expr.reducers import ARITHMETIC, Reducer
from tcsched.expr.stage import Axis, Stage, conversion, loop_var
from tcsched.expr.traverse import loads
from tcsched.expr.types import BOOL, FLOAT32, arithmetic_type, as_dtype
from tcsched.frontend import typecheck
from tcsched.frontend.builder.buffers import ArrayHandle, extents_of, is_integer_parameter
from tcsched.frontend.builder.expressions import IN_BODY, ExprHandle, expression, stored
from tcsched.frontend.typecheck import Quotient


class TensorHandle(ArrayHandle):
    """The result of `Compute` or `Reduce`. If it holds no data, it may hold a `quotient`."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, stage: Stage, quotient: Quotient | None = None) -> None:
        self.node, self.stage, self.quotient = stage.target, stage, quotient

    def __getitem__(self, subscripts: Any) -> ExprHandle:
        read = TensorRead(self.node, self.subscripts(subscripts), self)
        known = typecheck.element(self.dtype)._replace(quotient=self.quotient)
        return expression(arith.widen(read), known)

    def __repr__(self) -> str:
        return f"<Tensor {self.node}>"

    __str__ = __repr__


@node
class TensorRead(Load):
    """A read that remembers the tensor, so that a program can be gathered from its outputs."""

    source: TensorHandle


def Compute(
    name: str, shape: Sequence[ExprHandle | int], body: Callable[..., Any], *, dtype: Any = None
) -> TensorHandle:
    """The tensor whose element at (i, j, ...) is `body(i, j, ...)`.

    Its loops take the names of the function's parameters. Its type is that of the body, unless
    `dtype` names a wider one, or "half" or "bfloat16", to which a float is rounded.
    """
    return _define(name, shape, (), body, None, dtype)


def Reduce(
    name: str,
    shape: Sequence[ExprHandle | int],
    reducer: Reducer,
    body: Callable[..., Any],
    over: Sequence[ExprHandle | int],
    *,
    dtype: Any = None,
) -> TensorHandle:
    """Like `Compute`, but `body` takes one more index for each extent in `over`, and is reduced
    over those. A 16-bit result is reduced in the float tensor `<name>_float`, then rounded."""
    if not isinstance(reducer, Reducer):
        raise SourceError(f"the reducer of {name!r} must be tc.Sum, tc.Product, tc.Max or tc.Min")
    if dtype is None or not as_dtype(dtype).is_short_float:
        return _define(name, shape, over, body, reducer.op, dtype)
    check_name(name)
    wide = _define(f"{name}_float", shape, over, body, reducer.op, FLOAT32)
    stage = conversion(name, Buffer(name, dtype, wide.node.shape), wide.node, wide.stage)
    total = TensorRead(wide.node, stage.indices, wide)
    return TensorHandle(replace(stage, value=arith.cast(stage.target.dtype, total)))


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise SourceError(f"{name!r} cannot be a name: use letters, digits and underscores")


def _axis_names(name: str, body: Callable[..., Any], count: int) -> list[str]:
    if not callable(body):
        raise SourceError(f"the body of {name!r} must be a function of its indices")
    try:
        signature = inspect.signature(body)
    except ValueError:
        raise SourceError(f"the body of {name!r} has no signature; wrap it in a lambda") from None
    try:
        bound = signature.bind(*range(count))
    except TypeError:
        raise SourceError(f"{name!r} has {count} axes but its function takes {signature}") from None
    names = []
    for parameter, value in bound.arguments.items():
        names += [f"{parameter}{n}" for n in value] if isinstance(value, tuple) else [parameter]
    if len(set(names)) < len(names):
        raise SourceError(f"two axes of {name!r} would have one name: {', '.join(names)}")
    return names


def _define(
    name: str,
    shape: Sequence[ExprHandle | int],
    over: Sequence[ExprHandle | int],
    body: Callable[..., Any],
    reducer: str | None,
    declared: Any,
) -> TensorHandle:
    check_name(name)
    kept = extents_of(name, shape)
    extents = kept + extents_of(name, over)
    if len(extents) > MAX_AXES:
        raise SourceError(f"{name!r} has {len(extents)} axes; the limit is {MAX_AXES}")
    labels = _axis_names(name, body, len(extents))
    axes = tuple(
        Axis(loop_var(name, label), arith.ZERO, extent)
        for label, extent in zip(labels, extents, strict=True)
    )
    result = _run(name, body, [axis.var for axis in axes])
    value = stored(result, name, None if declared is None else as_dtype(declared))
    dtype = value.dtype
    if reducer in ARITHMETIC and (declared is None or dtype is BOOL):
        dtype = arithmetic_type(dtype)
    indices = tuple(axis.var for axis in axes[: len(kept)])
    stage = Stage(name, Buffer(name, dtype, kept), axes, indices, arith.cast(dtype, value), reducer)
    is_quotient = isinstance(result, ExprHandle) and not any(map(_is_data, loads(value)))
    return TensorHandle(stage, result.type.quotient if is_quotient else None)


def _run(name: str, body: Callable[..., Any], indices: Sequence[Expr]) -> Any:
    outside = IN_BODY.set(True)
    try:
        return body(*map(expression, indices))
    except TypeError as error:
        if "does not support ufuncs" not in str(error):
            raise
        raise SourceError(f"the body of {name!r} calls a NumPy function; use tc.math") from error
    finally:
        IN_BODY.reset(outside)


def _is_data(read: Load) -> bool:
    if isinstance(read, TensorRead):
        return read.source.quotient is None
    return not is_integer_parameter(read.buffer)
