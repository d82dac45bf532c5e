"""Plain statements: what a nest lowers to, and what the evaluator and the emitters take."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Expr, Node, Var, as_index, assign, node
from tcsched.expr.printer import SUM, Printer, shortened
from tcsched.expr.reducers import IDEMPOTENT
from tcsched.expr.traverse import walk

BLOCK_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
GPU_AXES = BLOCK_AXES + THREAD_AXES
TENSOR_KINDS = ("dot", "matrix")  # the sum that one GPU instruction takes
LOOP_KINDS = ("serial", "unrolled", "vector", "parallel", *GPU_AXES, *TENSOR_KINDS)


class Stmt(Node):
    __slots__ = ()

    def lines(self, out: Printer, indent: str) -> Iterator[str]:
        """A target's own statement is its class and its fields, around the statements inside."""
        bodies = [child for child in self.children() if isinstance(child, Stmt)]
        yield indent + _spelled(self, out) + (" {" if bodies else ";")
        for body in bodies:
            yield from body.lines(out, indent + "  ")
            yield indent + "}"

    def __repr__(self) -> str:
        nodes = list(walk(self))
        bound = {item.var for item in nodes if isinstance(item, For)}
        free = [item.name for item in nodes if isinstance(item, Var) and item not in bound]
        return "\n".join(self.lines(Printer({name: shortened(name) for name in free}), ""))


def _spelled(value: object, out: Printer) -> str:
    if isinstance(value, Expr):
        return out.text(value)
    if isinstance(value, tuple):
        return f"[{', '.join(_spelled(item, out) for item in value)}]"
    if not isinstance(value, Node):
        return repr(value)
    fields = zip(value.__match_args__, value.fields(), strict=True)
    shown = [(k, x) for k, x in fields if x not in ((), False) and not isinstance(x, Stmt)]
    return f"{type(value).__name__}({', '.join(f'{k}={_spelled(x, out)}' for k, x in shown)})"


@node
class Block(Stmt):
    """Statements in order. Blocks inside it are spliced in."""

    stmts: tuple[Stmt, ...]

    def __init__(self, stmts: Iterable[Stmt] = ()) -> None:
        flat: list[Stmt] = []
        for stmt in stmts:
            flat += stmt.stmts if isinstance(stmt, Block) else [stmt]
        assign(self, stmts=tuple(flat))

    def lines(self, out: Printer, indent: str) -> Iterator[str]:
        for stmt in self.stmts:
            yield from stmt.lines(out, indent)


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
        buffer: Buffer,
        indices: Iterable[Expr | int],
        value: Expr | float,
        reducer: str | None = None,
        streamed: bool = False,
    ) -> None:
        indices, dtype = tuple(map(as_index, indices)), buffer.dtype
        assert len(indices) == len(buffer.shape), f"{len(indices)} subscripts for {buffer}"
        value = arith.cast(dtype, value) if isinstance(value, Expr) else arith.const(value, dtype)
        assign(
            self, buffer=buffer, indices=indices, value=value, reducer=reducer, streamed=streamed
        )

    def lines(self, out: Printer, indent: str) -> Iterator[str]:
        target, value = out.element(self.buffer.name, self.indices), out.text(self.value)
        indent += "stream " * self.streamed
        if self.reducer in IDEMPOTENT:
            yield f"{indent}{target} = {self.reducer}({target}, {value});"
        else:
            yield f"{indent}{target} {self.reducer or ''}= {value};"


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
        start, stop = as_index(start), as_index(stop)
        assign(self, var=var, start=start, stop=stop, body=sequence(body), kind=kind)

    @property
    def name(self) -> str:
        return self.var.name

    def lines(self, out: Printer, indent: str) -> Iterator[str]:
        inside = out.declaring(self.name)
        name, start, stop = inside.text(self.var), out.text(self.start), out.text(self.stop, SUM)
        kind = "" if self.kind == "serial" else f"{self.kind} "
        note = f"  // {self.name}" if "#" in self.name or name != shortened(self.name) else ""
        yield f"{indent}{kind}for (int {name} = {start}; {name} < {stop}; {name}++) {{{note}"
        yield from self.body.lines(inside, indent + "  ")
        yield indent + "}"


@node
class If(Stmt):
    condition: Expr
    then: Stmt
    otherwise: Stmt = EMPTY

    def lines(self, out: Printer, indent: str) -> Iterator[str]:
        yield f"{indent}if ({out.text(self.condition)}) {{"
        yield from self.then.lines(out, indent + "  ")
        if self.otherwise != EMPTY:
            yield indent + "} else {"
            yield from self.otherwise.lines(out, indent + "  ")
        yield indent + "}"


@node
class Allocate(Stmt):
    """Fresh, unwritten storage for `buffers` while `body` runs. Their shapes hold only sizes.

    One directly inside another is merged into it, so many temporaries make no deep recursion.
    """

    buffers: tuple[Buffer, ...]
    body: Stmt

    def __post_init__(self) -> None:
        if isinstance(inner := self.body, Allocate):
            assign(self, buffers=self.buffers + inner.buffers, body=inner.body)

    def lines(self, out: Printer, indent: str) -> Iterator[str]:
        yield from (f"{indent}{buffer.declaration(out)};" for buffer in self.buffers)
        yield from self.body.lines(out, indent)


def allocated(buffers: Iterable[Buffer], body: Stmt) -> Stmt:
    return Allocate(own, body) if (own := tuple(buffers)) else body


@node
class Prefetch(Stmt):
    """A hint that an element is needed soon. It may lie outside the buffer."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    def lines(self, out: Printer, indent: str) -> Iterator[str]:
        yield f"{indent}prefetch({out.element(self.buffer.name, self.indices)});"


@node
class Function(Node):
    """A lowered program. Every variable that no loop binds is a size or a stride."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: Stmt

    def __repr__(self) -> str:
        return repr(self.body)
