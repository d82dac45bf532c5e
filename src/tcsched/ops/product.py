"""The matrix product."""

from __future__ import annotations

from typing import Any

from tcsched.errors import ArgumentError
from tcsched.op import Op
from tcsched.ops.arguments import Described, choice, number, require_type, shown, types_of
from tcsched.ops.generated import checked_once, operator
from tcsched.ops.ready import ready

LAYOUTS = ("NN", "NT", "TN", "TT")


@ready("a", "b", "c")
def gemm(
    a: Any, b: Any, c: Any = None, *, layout: str = "NN", alpha: Any = 1, beta: Any = None
) -> tuple[Op, tuple[Any, ...]]:
    """`alpha * op(a) @ op(b) + beta * c`, where a `T` in `layout` transposes its operand.

    `beta` is 1 if `c` is given. If it is 0, `c` is not read. Products of int8 are summed in int32.
    The keywords `outputs`, `schedule`, `target`, `options` and `cache` are those of an `Op`.
    """
    if beta is None:
        beta = 0 if c is None else 1
    is_scaled = number("alpha", alpha, integer=False) != 1
    is_added = number("beta", beta, integer=False) != 0
    added = None if c is None else (c.shape, c.dtype)
    op = _op((a.shape, a.dtype), (b.shape, b.dtype), added, layout, is_scaled, is_added)
    inputs: tuple[Any, ...] = (a, b)
    integer = a.dtype.itemsize == 1
    if is_scaled:
        inputs += (number("alpha", alpha, integer=integer),)
    if is_added:
        inputs += (number("beta", beta, integer=integer), c)
    return op, inputs


@checked_once
def _op(
    a: Described, b: Described, c: Described | None, layout: str, is_scaled: bool, is_added: bool
) -> Op:
    choice("layout", layout, LAYOUTS)
    types = types_of("a", a[1])
    require_type("b", b[1], types.operand, "a", types)
    for name, (shape, _) in ("a", a), ("b", b):
        if len(shape) != 2:
            raise ArgumentError(f"{name!r} must be a matrix, but its shape is {tuple(shape)}")
    step_a, step_b = (1 if letter == "N" else -1 for letter in layout)
    (rows, depth), (other, columns) = a[0][::step_a], b[0][::step_b]
    if depth != other:
        raise ArgumentError(
            f"'a' is {shown(a[0])} and 'b' is {shown(b[0])}, so with layout {layout} "
            f"the sum is over {depth} elements of one and {other} of the other"
        )
    if c is not None:
        require_type("c", c[1], types.result, "a", types)
        if tuple(c[0]) != (rows, columns):
            raise ArgumentError(f"'c' needs the shape {(rows, columns)}, not {tuple(c[0])}")
    elif is_added:
        raise ArgumentError("beta= multiplies c, which is not given")

    at_a, at_b = ",".join("mk"[::step_a]), ",".join("kn"[::step_b])
    inputs = [f"{types.operand}({at_a.upper()}) A", f"{types.operand}({at_b.upper()}) B"]
    total = "Sum" if types.is_rounded and (is_scaled or is_added) else "Y"
    statements = [f"{total}(m,n) +=! A({at_a}) * B({at_b})"]
    value = f"{total}(m,n)"
    if is_scaled:
        inputs.append(f"{types.scalar} alpha")
        value = f"alpha * {value}"
    if is_added:
        inputs += [f"{types.scalar} beta", f"{types.result}(M,N) C"]
        value += " + beta * C(m,n)"
    if is_scaled or is_added:
        statements.append(f"Y(m,n) = {value}")
    result = f"{types.result}(M,N) Y"
    return operator("gemm", inputs, result, statements)
