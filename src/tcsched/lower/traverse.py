"""Ways to build, search and rewrite statements, which the passes of all targets share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from tcsched.expr import arith
from tcsched.expr.nodes import Binary, Buffer, Checked, Expr, Load, Node, Select, memo
from tcsched.expr.stmt import EMPTY, Allocate, Block, For, If, Stmt, Store, sequence
from tcsched.expr.traverse import N, map_children, rewrite, walk


def when(conditions: Iterable[Expr], stmt: Stmt) -> Stmt:
    condition = arith.all_of(dict.fromkeys(conditions))
    if condition == arith.FALSE or stmt == EMPTY:
        return EMPTY
    return stmt if condition == arith.TRUE else If(condition, stmt)


def nested(loops: Sequence[For], body: Stmt) -> Stmt:
    """`body` in these loops, outermost first, in place of their own bodies."""
    for loop in reversed(loops):
        body = replace(loop, body=body)
    return body


def items_of(stmt: Stmt) -> tuple[Stmt, ...]:
    """The statements of a block, or any other statement by itself."""
    return stmt.stmts if isinstance(stmt, Block) else (stmt,)


def inner_statements(stmt: Stmt) -> list[Stmt]:
    """The statements directly inside `stmt`."""
    return [child for child in stmt.children() if isinstance(child, Stmt)]


def map_statements(stmt: Stmt, function: Callable[[Stmt], Stmt]) -> Stmt:
    """`stmt` with `function` applied to its `inner_statements`."""
    if isinstance(stmt, Block):
        return sequence(list(map(function, stmt.stmts)))
    return map_children(stmt, lambda child: function(child) if isinstance(child, Stmt) else child)


def stores_in(stmt: Stmt, loops: tuple[For, ...] = ()) -> Iterator[tuple[tuple[For, ...], Store]]:
    """Each store, with the loops around it."""
    if isinstance(stmt, Store):
        yield loops, stmt
    for inner in inner_statements(stmt):
        yield from stores_in(inner, (*loops, stmt) if isinstance(stmt, For) else loops)


def statements_in(stmt: Stmt, enters: Callable[[Stmt], bool] = lambda _: True) -> Iterator[Stmt]:
    """`stmt` and, in the order of the text, the statements inside those that it `enters`."""
    pending: list[Node] = [stmt]
    while pending:
        if isinstance(item := pending.pop(), Stmt):
            yield item
            if not isinstance(item, Store) and enters(item):
                pending += reversed(item.children())


def buffers_allocated(stmt: Stmt, enters: Callable[[Stmt], bool] = lambda _: True) -> list[Buffer]:
    found = (item for item in statements_in(stmt, enters) if isinstance(item, Allocate))
    return list({buffer: None for item in found for buffer in item.buffers})


def accesses(root: Node) -> Iterator[Load | Store]:
    return (item for item in walk(root) if isinstance(item, Load | Store))


def map_accesses(root: N, function: Callable[[Load], Load | None]) -> N:
    """Redirects each read or written element for which `function` gives another."""

    def rule(item: Node) -> Node:
        if isinstance(item, Load):
            return item if (new := function(item)) is None else new
        if isinstance(item, Store) and (new := function(element_of(item))) is not None:
            return Store(new.buffer, new.indices, item.value, item.reducer)
        return item

    return rewrite(root, rule)


def element_of(store: Store) -> Load:
    return Load(store.buffer, store.indices)


def assigned(element: Load, value: Expr | int, reducer: str | None = None) -> Store:
    return Store(element.buffer, element.indices, value, reducer)


def lazy_operands(item: Node) -> tuple[Node, ...]:
    """The operands of `?:`, `&&` and `||` that are evaluated only under a condition."""
    is_lazy = isinstance(item, Select) or (isinstance(item, Binary) and item.op in ("&&", "||"))
    return item.children()[1:] if is_lazy else ()


def certain_parts(root: Node) -> Iterator[Expr]:
    """The expressions in `root` that are evaluated whatever its conditions give."""
    stack, seen = [root], {id(root)}
    while stack:
        if isinstance(item := stack.pop(), Expr):
            yield item
        for child in item.children()[: 1 if lazy_operands(item) else None]:
            if isinstance(child, Expr) and id(child) not in seen:
                seen.add(id(child))
                stack.append(child)


@memo
def depends_on_data(expr: Expr) -> bool:
    """Whether it reads an element or checks a subscript, and so is more than index arithmetic."""
    return any(isinstance(item, Load | Checked) for item in walk(expr))
