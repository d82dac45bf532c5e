"""`infer_bounds` and `flatten_indexes` for users, who hold handles and not IR."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tcsched.bounds import infer
from tcsched.errors import ArgumentError
from tcsched.expr.stmt import Function
from tcsched.frontend.builder.buffers import BufferHandle
from tcsched.frontend.builder.expressions import ExprHandle, Handle
from tcsched.frontend.builder.statements import StmtHandle, handle_of
from tcsched.lower import flatten


@dataclass(frozen=True, slots=True)
class AccessBounds:
    """All "load"s or all "store"s of a buffer lie from `start` to `stop`, both included."""

    buffer: BufferHandle
    kind: str
    start: tuple[ExprHandle, ...]
    stop: tuple[ExprHandle, ...]

    def __repr__(self) -> str:
        spans = ", ".join(f"{a}..{b}" for a, b in zip(self.start, self.stop, strict=True))
        return f"<{self.kind} {self.buffer.name}[{spans}]>"


def infer_bounds(stmt: StmtHandle) -> list[AccessBounds]:
    """The bounds of the loads and of the stores of each buffer, in the order of the text.

    They are expressions of the sizes and of the loops around `stmt`, and are exact for all values
    of those for which it touches the buffer at all. A fold is both a load and a store, and an
    access that can never run is left out.

    A subscript that reads a tensor, or that is not affine in the loops of `stmt`, spans its
    dimension, and a condition of that kind may go either way. A bound that is too hard to find
    spans its dimension too.
    """
    if not isinstance(stmt, StmtHandle):
        hint = "; pass its root_stmt" if hasattr(stmt, "root_stmt") else ""
        raise ArgumentError(f"infer_bounds takes a statement, not {type(stmt).__name__}{hint}")
    return [AccessBounds(*map(handle_of, bounds)) for bounds in infer.infer_bounds(stmt.node)]


def flatten_indexes(stmt: StmtHandle | Function) -> Any:
    """`stmt` with every buffer one-dimensional and every access at its row-major offset.

    A buffer with strides gets the offset that they give.
    """
    if not isinstance(stmt, Handle | Function):
        found = type(stmt).__name__
        raise ArgumentError(
            f"flatten_indexes takes a statement, such as nest.root_stmt, not {found}"
        )
    return handle_of(flatten.flatten_indexes(stmt.node if isinstance(stmt, Handle) else stmt))
