"""The generic traversals. A new kind of node needs no code here unless it has a canonical form."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from tcsched.expr import arith
from tcsched.expr.nodes import (
    Affine,
    Binary,
    Buffer,
    Cast,
    Checked,
    Compare,
    Expr,
    Load,
    Node,
    Select,
    Unary,
    Var,
)

N = TypeVar("N", bound=Node)

_CONSTRUCTORS: dict[type, Callable[..., Node]] = {
    Affine: lambda atoms, coefs, offset: arith.combination(zip(atoms, coefs, strict=True), offset),
    Binary: arith.binary,
    Cast: arith.cast,
    Checked: arith.checked,
    Compare: arith.compare,
    Select: arith.select,
    Unary: arith.unary,
}


def map_children(parent: N, function: Callable[[Any], Any]) -> N:
    """`parent` with `function` applied to each child, in canonical form again."""
    fields, changed = [], False
    for old in parent.fields():
        new = old
        if isinstance(old, Node):
            new = function(old)
            changed = changed or new is not old
        elif type(old) is tuple and old and isinstance(old[0], Node):
            new = []
            for item in old:
                new.append(function(item))
                changed = changed or new[-1] is not item
            new = tuple(new)
        fields.append(new)
    return cast(N, _CONSTRUCTORS.get(type(parent), type(parent))(*fields)) if changed else parent


def rewrite(root: N, rule: Callable[[Any], Any]) -> N:
    """Applies `rule` to every node, children first. A buffer counts as a leaf."""
    done: dict[int, Any] = {}

    def visit(old: Node) -> Any:
        if id(old) not in done:
            done[id(old)] = rule(old if isinstance(old, Buffer) else map_children(old, visit))
        return done[id(old)]

    return cast(N, visit(root))


def substitute(root: N, values: Mapping[Var, Expr]) -> N:
    """Replaces variables, all at once. The shapes of buffers stay as they are."""
    done: dict[int, Any] = {}

    def visit(old: Node) -> Any:
        if type(old) is Var:
            return values.get(old, old)
        if type(old) is Buffer or old.variables.isdisjoint(values):
            return old
        if id(old) not in done:
            done[id(old)] = map_children(old, visit)
        return done[id(old)]

    return cast(N, visit(root))


def specialize(root: N, sizes: Mapping[Var, int]) -> N:
    """Gives sizes their values, in the shapes and strides of buffers too."""
    values = {var: arith.add(value) for var, value in sizes.items()}

    def rule(item: Node) -> Node:
        if isinstance(item, Buffer):
            return map_children(item, lambda extent: substitute(extent, values))
        return values.get(item, item) if isinstance(item, Var) else item

    return rewrite(root, rule)


def replace_buffers(root: N, buffers: Mapping[Buffer, Buffer]) -> N:
    return rewrite(root, lambda item: buffers.get(item, item) if type(item) is Buffer else item)


def walk(root: Node) -> Iterator[Node]:
    """Every distinct node object, parents first, from left to right."""
    stack, seen = [root], set()
    while stack:
        item = stack.pop()
        if id(item) not in seen:
            seen.add(id(item))
            yield item
            stack += reversed(item.children())


def loads(root: Node) -> list[Load]:
    """The distinct reads in `root`, those inside subscripts included."""
    return list(dict.fromkeys(item for item in walk(root) if isinstance(item, Load)))


MAX_DEPTH, MAX_OPERATIONS = 200, 50_000


def excess(root: Node) -> str | None:
    """Says how an expression is past the limits within which the recursive passes are safe."""
    level = {id(root): (root, 1)}
    operations = 0
    for _ in range(MAX_DEPTH):
        below: dict[int, tuple[Node, int]] = {}
        for item, uses in level.values():
            operations += uses
            for child in () if isinstance(item, Buffer) else item.children():
                below[id(child)] = (child, uses + below.get(id(child), (child, 0))[1])
        if operations > MAX_OPERATIONS:
            return f"has more than {MAX_OPERATIONS} operations"
        if not below:
            return None
        level = below
    return f"is nested more than {MAX_DEPTH} deep"
