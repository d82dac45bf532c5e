"""The generic traversals. A new kind of node needs no code here unless it has a canonical form."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import islice
from operator import is_
from typing import Any, TypeVar, cast

from tcsched.expr import arith
from tcsched.expr.limits import MAX_DEPTH, MAX_OPERATIONS
from tcsched.expr.nodes import (
    Affine,
    Binary,
    Buffer,
    Cast,
    Checked,
    Compare,
    Const,
    Expr,
    Load,
    Node,
    Select,
    Unary,
    Var,
    memo,
)
from tcsched.support.memo import bounded_cache

N = TypeVar("N", bound=Node)

_LEAVES = frozenset([Var, Const, Buffer])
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
    if not (old := parent.children()):
        return parent
    new = list(map(function, old))
    if all(map(is_, old, new)):
        return parent
    fields, rest = list(parent.fields()), iter(new)
    for place, value in enumerate(fields):
        if isinstance(value, Node):
            fields[place] = next(rest)
        elif type(value) is tuple and value and isinstance(value[0], Node):
            fields[place] = tuple(islice(rest, len(value)))
    made: Any = _CONSTRUCTORS.get(type(parent), type(parent))
    return made(*fields)  # type: ignore[no-any-return]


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
    if all(map(is_, values, values.values())):
        return root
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


@bounded_cache(1024)
def instantiate(formula: Expr, variables: tuple[Expr, ...], values: tuple[Expr, ...]) -> Expr:
    """`substitute`, cached: inlining and its proof both apply a long formula to one subscript."""
    pairs = zip(variables, values, strict=True)
    return substitute(formula, {var: value for var, value in pairs if isinstance(var, Var)})


@bounded_cache(1024)
def inline(root: N, element: Load, formula: Expr) -> N:
    """Replaces each read of a buffer with the `formula` of its `element`, at the read's subscripts.

    Equal parts become one object, so that a pass visits each once. Cached as `instantiate` is.
    """
    known: dict[Node, Node] = {}

    def shared(item: Node) -> Node:
        return known.setdefault(item, item)

    @cache
    def value_at(indices: tuple[Expr, ...]) -> Node:
        return rewrite(instantiate(formula, element.indices, indices), shared)

    def rule(item: Node) -> Node:
        if type(item) is Load and item.buffer == element.buffer:
            return value_at(item.indices)
        return shared(item)

    return rewrite(root, rule)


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
            stack += item.children()[::-1]


def loads(root: Node) -> list[Load]:
    """The distinct reads in `root`, those inside subscripts included."""
    return [root, *_loads_below(root)] if isinstance(root, Load) else [*_loads_below(root)]


@memo
def _loads_below(root: Node) -> tuple[Load, ...]:
    found: dict[Load, None] = {}
    stack, seen = list(root.children()[::-1]), set()
    while stack:
        item = stack.pop()
        if type(item) not in _LEAVES and id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, Load):
                found[item] = None
            stack += item.children()[::-1]
    return tuple(found)


def excess(root: Node) -> str | None:
    """Says how an expression is past the limits within which the recursive passes are safe."""
    if root.bulk.depth > MAX_DEPTH:
        return f"is nested more than {MAX_DEPTH} deep"
    if root.bulk.operations > MAX_OPERATIONS:
        return f"has more than {MAX_OPERATIONS} operations"
    return None
