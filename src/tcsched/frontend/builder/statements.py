"""The statements that users build by hand, or get from a nest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tcsched.errors import SourceError
from tcsched.expr.nodes import Buffer, Expr
from tcsched.expr.printer import highlighted
from tcsched.expr.reducers import REDUCERS
from tcsched.expr.stmt import LOOP_KINDS, Block, For, Stmt, Store
from tcsched.frontend import casts
from tcsched.frontend.builder.buffers import ArrayHandle, BufferHandle
from tcsched.frontend.builder.expressions import (
    ExprHandle,
    Handle,
    VarHandle,
    expression,
    stored,
    subscript,
)


class StmtHandle(Handle):
    """A statement. The fields of its node are its attributes, as handles."""

    node: Stmt

    def __getattr__(self, name: str) -> Any:
        if name == "node" or name not in self.node.__match_args__:  # pickle asks before it is set
            raise AttributeError(f"this statement has no attribute {name!r}")
        return handle_of(getattr(self.node, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "node":
            raise AttributeError(f"a statement's {name!r} cannot change; build a new statement")
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.node.__match_args__]

    def _repr_html_(self) -> str:
        return highlighted(str(self))


class BlockHandle(StmtHandle):
    """Statements in order. Blocks inside it are spliced in."""

    __match_args__ = ("stmts",)

    def __init__(self, stmts: Iterable[StmtHandle] = ()) -> None:
        self.node = Block(_nodes_of(stmts))


class StoreHandle(StmtHandle):
    """`buffer[indices] = value`, or with a reducer ("+", "*", "min", "max") a fold into it.

    A `streamed` store may bypass the caches.
    """

    __match_args__ = ("buffer", "indices", "value", "reducer", "streamed")

    def __init__(
        self,
        buffer: ArrayHandle,
        indices: Any,
        value: Any,
        reducer: str | None = None,
        streamed: bool = False,
    ) -> None:
        if not isinstance(buffer, ArrayHandle):
            raise SourceError(f"a store needs a Buffer or a tensor, not {type(buffer).__name__}")
        if reducer is not None and reducer not in REDUCERS:
            raise SourceError(f"{reducer!r} is not a reducer; they are {', '.join(REDUCERS)}")
        indices, value = buffer.subscripts(indices), stored(value, buffer.name, buffer.dtype)
        self.node = casts.resolved(Store(buffer.node, indices, value, reducer, streamed))


class ForHandle(StmtHandle):
    """Runs `body` for start <= var < stop. The kind never changes the result."""

    __match_args__ = ("var", "start", "stop", "body", "kind")
    node: For

    def __init__(
        self,
        var: VarHandle,
        start: ExprHandle | int,
        stop: ExprHandle | int,
        body: StmtHandle | Iterable[StmtHandle],
        kind: str = "serial",
    ) -> None:
        if not isinstance(var, VarHandle):
            raise SourceError(f"a loop's variable must be a Var, not {type(var).__name__}")
        if kind not in LOOP_KINDS:
            raise SourceError(f"{kind!r} is not a kind of loop; they are {', '.join(LOOP_KINDS)}")
        first = casts.resolved(subscript(start, "a loop's start"))
        end = casts.resolved(subscript(stop, "a loop's stop"))
        stmts = _nodes_of([body] if isinstance(body, StmtHandle) else body)
        self.node = For(var.node, first, end, stmts, kind)

    @property
    def name(self) -> str:
        return self.node.name


def _nodes_of(stmts: Any) -> list[Stmt]:
    if not isinstance(stmts, Iterable):
        raise SourceError(f"expected a list of statements, not {type(stmts).__name__}")
    nodes = []
    for stmt in stmts:
        if not isinstance(stmt, StmtHandle):
            raise SourceError(f"a block holds statements, not {type(stmt).__name__}")
        nodes.append(stmt.node)
    return nodes


_HANDLES: dict[type, type[Handle]] = {
    Block: BlockHandle,
    Buffer: BufferHandle,
    For: ForHandle,
    Store: StoreHandle,
}


def handle_of(value: object) -> Any:
    """IR as users see it. A tuple goes item by item, and plain data stays as it is."""
    if isinstance(value, Expr):
        return expression(value)
    if isinstance(value, Stmt | Buffer):
        handle = object.__new__(_HANDLES.get(type(value), StmtHandle))
        handle.node = value
        return handle
    return tuple(map(handle_of, value)) if type(value) is tuple else value
