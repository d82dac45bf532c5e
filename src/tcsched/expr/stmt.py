"""Plain statements: what a nest lowers to, and what the evaluator and the emitters take."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from tcsched.errors import SourceError
from tcsched.expr.nodes import Buffer, Expr, Node, Var, as_index, assign, node
from tcsched.expr.sugar import stored
from tcsched.frontend.builder.compute import Tensor

BLOCK_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
GPU_AXES = BLOCK_AXES + THREAD_AXES
TENSOR_KINDS = ("dot", "matrix")  # the sum that one GPU instruction takes
LOOP_KINDS = ("serial", "unrolled", "vector", "parallel", *GPU_AXES, *TENSOR_KINDS)
REDUCERS = ("+", "*", "min", "max")


class Stmt(Node):
    __slots__ = ()

    def _repr_html_(self) -> str:
        from tcsched.expr.printer import highlighted

        return highlighted(str(self))


@node
class Block(Stmt):
    """Statements in order. Blocks inside it are spliced in."""

    stmts: tuple[Stmt, ...]

    def __init__(self, stmts: Iterable[Stmt] = ()) -> None:
        if not isinstance(stmts, Iterable):
            raise SourceError(f"expected a list of statements, not {type(stmts).__name__}")
        flat: list[Stmt] = []
        for stmt in stmts:
            if not isinstance(stmt, Stmt):
                raise SourceError(f"a block holds statements, not {type(stmt).__name__}")
            flat += stmt.stmts if isinstance(stmt, Block) else [stmt]
        assign(self, stmts=tuple(flat))


EMPTY = Block()


def sequence(stmts: Stmt | Iterable[Stmt]) -> Stmt:
    """The statements as one: a block, unless there is exactly one."""
    block = Block([stmts] if isinstance(stmts, Stmt) else stmts)
    return block.stmts[0] if len(block.stmts) == 1 else block


@node
class Store(Stmt):
    """`buffer[indices] = value`, or with a reducer ("+", "*", "min", "max") a fold into it.

    A `streamed` store may bypass the caches.
    """

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    reducer: str | None
    streamed: bool

    def __init__(
        self,
        buffer: Buffer | Tensor,
        indices: Any,
        value: Any,
        reducer: str | None = None,
        streamed: bool = False,
    ) -> None:
        if isinstance(buffer, Tensor):
            buffer = buffer.buffer
        elif not isinstance(buffer, Buffer):
            raise SourceError(f"a store needs a Buffer or a tensor, not {type(buffer).__name__}")
        if reducer is not None and reducer not in REDUCERS:
            raise SourceError(f"{reducer!r} is not a reducer; they are {', '.join(REDUCERS)}")
        indices, value = buffer.subscripts(indices), stored(value, buffer)
        assign(
            self, buffer=buffer, indices=indices, value=value, reducer=reducer, streamed=streamed
        )


@node
class For(Stmt):
    """Runs `body` for start <= var < stop. The kind never changes the result."""

    var: Var
    start: Expr
    stop: Expr
    body: Stmt
    kind: str

    def __init__(
        self,
        var: Var,
        start: Expr | int,
        stop: Expr | int,
        body: Stmt | Sequence[Stmt],
        kind: str = "serial",
    ) -> None:
        if not isinstance(var, Var):
            raise SourceError(f"a loop's variable must be a Var, not {type(var).__name__}")
        if kind not in LOOP_KINDS:
            raise SourceError(f"{kind!r} is not a kind of loop; they are {', '.join(LOOP_KINDS)}")
        start, stop = as_index(start, "a loop's start"), as_index(stop, "a loop's stop")
        assign(self, var=var, start=start, stop=stop, body=sequence(body), kind=kind)

    @property
    def name(self) -> str:
        return self.var.name


@node
class If(Stmt):
    """Runs one of two statements."""  # without this, dataclass prints EMPTY to make a docstring

    condition: Expr
    then: Stmt
    otherwise: Stmt = EMPTY


@node
class Allocate(Stmt):
    """Fresh, unwritten storage for `buffer` while `body` runs. Its shape holds only sizes."""

    buffer: Buffer
    body: Stmt

    # A program's temporaries form one long chain, so nothing here recurses along it.
    is_link: ClassVar[bool] = True
    __hash__ = Stmt.__hash__

    def __post_init__(self) -> None:
        if isinstance(self.body, Allocate):
            _ = hash(self.body), self.body.variables  # both are cached

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Allocate)
            and hash(self) == hash(other)
            and allocations(self) == allocations(other)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return allocated, allocations(self)


def allocations(stmt: Stmt) -> tuple[list[Buffer], Stmt]:
    """The buffers of a chain of `Allocate`s, outermost first, and the statement inside it."""
    buffers = []
    while isinstance(stmt, Allocate):
        buffers.append(stmt.buffer)
        stmt = stmt.body
    return buffers, stmt


def allocated(buffers: Iterable[Buffer], body: Stmt) -> Stmt:
    """The inverse of `allocations`."""
    for buffer in reversed([*buffers]):
        body = Allocate(buffer, body)
    return body


@node
class Prefetch(Stmt):
    """A hint that an element is needed soon. It may lie outside the buffer."""

    buffer: Buffer
    indices: tuple[Expr, ...]


@node
class Function(Node):
    """A lowered program. Every variable that no loop binds is a size or a stride."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: Stmt
