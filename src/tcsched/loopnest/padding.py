"""Padding: finds the guarded reads of a tensor, and the padded copy that can replace them.

`y + r >= 1 ? X(y + r - 1) : 0` depends on y and r only through its subscript. So it is element
`y + r` of a tensor P with `P(p) = p >= 1 ? X(p - 1) : 0`, whose reader needs no condition.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tcsched.bounds.accesses import in_bounds
from tcsched.expr import arith, intervals
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Binary, Buffer, Cast, Checked, Const, Expr, Load, Node, Select, Unary
from tcsched.expr.speculation import unless_nan
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import loads, map_children, rewrite, substitute, walk
from tcsched.expr.tree import Tree
from tcsched.expr.types import INDEX, promote
from tcsched.loopnest.coordinates import Coordinates, coordinates_of, is_linear, position

Rebuild = Callable[[Expr], Expr]


@dataclass(frozen=True)
class _PaddedRead:
    """`node` is `rebuild(conditions ? value : fill)`, where all three are in terms of positions."""

    stage: Stage
    node: Expr
    forms: tuple[Expr, ...]
    conditions: tuple[Expr, ...]
    value: Expr
    fill: Expr
    rebuild: Rebuild
    is_plain: bool = False  # it has no guard, but can read the padded copy too

    def ends(self, dim: int) -> tuple[Expr, Expr]:
        """The least and the greatest position."""
        box = {axis.var: (axis.start, arith.sub(axis.stop, 1)) for axis in self.stage.axes}
        return intervals.enclose_symbolic(self.forms[dim], box)

    def implies(self, conditions: Iterable[Expr], facts: Facts) -> bool:
        for dim in range(len(self.forms)):
            least, greatest = self.ends(dim)
            facts = facts.within(position(dim), least, arith.add(greatest, 1))
        facts = facts.assume(*self.conditions)
        return all(c in self.conditions or facts.proves(c) for c in conditions)


@dataclass(frozen=True)
class Padding:
    """Element 0 of `buffer` is position `origin`, and `value` gives the element at a position."""

    buffer: Buffer
    origin: tuple[Expr, ...]
    value: Expr
    sites: tuple[_PaddedRead, ...]

    def element(self, indices: Sequence[Expr]) -> Expr:
        places = map(arith.add, indices, self.origin)
        return substitute(self.value, {position(dim): place for dim, place in enumerate(places)})

    def apply(self, stage: Stage, copy: Buffer) -> Stage:
        """`stage`, reading `copy`, which holds the elements of `buffer` in any wider type."""
        sites = {site.node: site for site in self.sites if site.stage == stage}
        done: dict[Node, Node] = {}

        def visit(item: Node) -> Node:
            if item not in done:
                if isinstance(item, Expr) and (site := sites.get(item)):
                    read = Load(copy, tuple(map(arith.sub, site.forms, self.origin)))
                    done[item] = site.rebuild(arith.cast(site.value.dtype, read))
                else:
                    done[item] = map_children(item, visit)
            return done[item]

        value = visit(stage.value)
        assert isinstance(value, Expr)
        return replace(stage, value=value)


def find_padding(tree: Tree, stages: Iterable[Stage], buffer: Buffer) -> Padding | None:
    """For the first guarded or clamped read of `buffer`, and the other reads that agree with it."""
    facts = Facts(tree.assumptions)
    sites = [site for stage in stages for site in _ReadFinder(tree, stage, buffer).sites()]
    first = next((site for site in sites if not site.is_plain), None)
    if first is None:
        return None
    members, conditions = [first], list(first.conditions)
    for site in sites:
        alike = site.value == first.value and (site.fill == first.fill or not site.conditions)
        if site is first or not alike or not site.implies(conditions, facts):
            continue
        more = [c for c in site.conditions if c not in conditions]
        if all(member.implies(more, facts) for member in members):
            members.append(site)
            conditions += more
    origin, shape, inside = [], [], facts
    for dim in range(len(buffer.shape)):
        lows, highs = zip(*(site.ends(dim) for site in members), strict=True)
        start, stop = arith.minimum(*lows), arith.add(arith.maximum(*highs), 1)
        start, stop = facts.simplify(start), facts.simplify(stop)
        origin.append(start)
        shape.append(facts.simplify(arith.maximum(arith.sub(stop, start), 0)))
        inside = inside.within(position(dim), start, stop)
    value, fill, dtype = first.value, first.fill, first.value.dtype
    if isinstance(read := _stored(value), Load) and isinstance(fill, Const):
        narrow = _held(fill, read)
        if narrow is not None:
            value, fill, dtype = arith.widen(read), arith.widen(narrow), read.dtype
    # The copy also covers positions that no stage reads, and those need a guard of their own.
    condition = arith.all_of(dict.fromkeys([*conditions, *_in_bounds(value)]))
    value = inside.simplify(arith.select(condition, value, fill))
    return Padding(Buffer(buffer.name, dtype, shape), tuple(origin), value, tuple(members))


def _stored(value: Expr) -> Expr:
    """`value` without the casts that one widening cast can stand for."""
    outer = value
    while isinstance(value, Cast) and promote(value.value.dtype, value.dtype) is value.dtype:
        may_round = value.dtype.is_float and not value.value.dtype.is_float
        if may_round and value is not outer:
            break
        value = value.value
    return value


def _held(fill: Const, read: Load) -> Const | None:
    if not read.dtype.is_float and not math.isfinite(fill.value):
        return None
    narrow = arith.const(fill.value, read.dtype)
    return narrow if arith.const(narrow.value, fill.dtype) == fill else None


def _in_bounds(value: Expr) -> list[Expr]:
    return [condition for read in loads(value) for condition in in_bounds(read)]


def _has(expr: Expr, *kinds: type) -> bool:
    return any(isinstance(item, kinds) for item in walk(expr))


def _is_lazy(item: Node) -> bool:
    lazy = isinstance(item, Select) or (isinstance(item, Binary) and item.op in ("&&", "||"))
    return lazy and bool(loads(item))


def _choice(conditions: Sequence[Expr], fill: Expr, then: Expr) -> Expr:
    return arith.select(arith.all_of(conditions), then, fill)


class _ReadFinder:
    """The sites of one buffer in one stage."""

    def __init__(self, tree: Tree, stage: Stage, buffer: Buffer) -> None:
        self.stage, self.buffer = stage, buffer
        self.steady = {*tree.inputs, buffer}  # a copy may read these, as they do not change
        self.axes = frozenset(axis.var for axis in stage.axes)
        self.sizes = Facts(tree.assumptions)
        self.facts = self.sizes.over(stage.axes)

    def sites(self) -> Iterator[_PaddedRead]:
        stack, seen = [self.stage.value], set[Expr]()
        while stack:
            node = stack.pop()
            if node in seen or node.dtype is INDEX or not self._reads(node):
                continue
            seen.add(node)
            if (site := self._guarded(node) or self._unguarded(node)) is not None:
                yield site
            else:
                stack += [child for child in reversed(node.children()) if isinstance(child, Expr)]

    def _reads(self, expr: Expr) -> list[Load]:
        return [read for read in loads(expr) if read.buffer == self.buffer]

    def _unguarded(self, node: Expr) -> _PaddedRead | None:
        read = node.value if isinstance(node, Cast) and node.value.dtype.is_short_float else node
        if not isinstance(read, Load) or read.buffer != self.buffer:
            return None
        frame = coordinates_of(read, self.axes)
        if frame is None or (value := self._copyable(node, frame)) is None:
            return None
        plain = all(is_linear(index, self.axes) for index in read.indices)
        zero = arith.const(0, node.dtype)
        return _PaddedRead(self.stage, node, frame.forms, (), value, zero, lambda x: x, plain)

    def _guarded(self, node: Expr) -> _PaddedRead | None:
        if not isinstance(node, Select):
            return None
        tests, then, fill = self._arms(node)
        while isinstance(then, Select) and (inner := self._arms(then))[2] == fill:
            tests, then = tests + inner[0], inner[1]
        then = self.facts.assume(*tests).simplify(then)
        if not (reads := self._reads(then)) or not (frame := coordinates_of(reads[0], self.axes)):
            return None
        moved = {
            c: e
            for c in tests
            if not _has(c, Load, Checked) and (e := frame.express(c)) is not None
        }
        if not any(c.variables & self.axes for c in moved):
            return None
        rest = [c for c in tests if c not in moved]
        rest = tests if any(_has(c, Load, Checked) for c in rest) else rest
        site = partial(_PaddedRead, self.stage, node, frame.forms, tuple(moved.values()))
        steady_fill = (
            self.axes.isdisjoint(fill.variables)
            and self._copyable(fill, frame) is not None
            and all(map(self.sizes.proves, _in_bounds(fill)))  # the reader may never reach it
        )
        if steady_fill and (value := self._copyable(then, frame)) is not None:
            return site(value, fill, partial(_choice, rest, fill))
        is_term = node is self.stage.value and not rest
        if is_term and (found := self._absorbed(then, tests, fill, frame)):
            value, term = found
            otherwise = partial(_choice, tests, fill)
            return site(value, fill, lambda read: unless_nan(term(read), otherwise))
        # The reader keeps its condition, but its read is then safe to make without one.
        read = arith.widen(reads[0])
        if (value := self._copyable(read, frame)) is None or len(reads) > 1:
            return None
        zero = arith.const(0, read.dtype)
        return site(value, zero, lambda new: _choice(tests, fill, _replaced(then, read, new)))

    def _arms(self, node: Select) -> tuple[list[Expr], Expr, Expr]:
        """The conditions under which the buffer is read, that arm, and the other."""
        if self._reads(node.then):
            return self.facts.conjuncts(node.condition), node.then, node.otherwise
        return self.facts.conjuncts(arith.unary("!", node.condition)), node.otherwise, node.then

    def _copyable(self, expr: Expr, frame: Coordinates) -> Expr | None:
        """`expr` in terms of positions, if a copy may evaluate it wherever it is in bounds."""
        reads = loads(expr)
        if any(read.buffer not in self.steady or len(loads(read)) > 1 for read in reads):
            return None
        unsafe = _has(expr, Checked) or any(map(_is_lazy, walk(expr)))
        return None if unsafe else frame.express(expr)

    def _absorbed(
        self, term: Expr, tests: list[Expr], fill: Expr, frame: Coordinates
    ) -> tuple[Expr, Rebuild] | None:
        """An operand that makes the whole term `fill`, or NaN, when it is `fill` itself."""
        if not isinstance(fill, Const):
            return None
        if fill.value == 0 and self.stage.reducer == "+":
            operators = ("*", "/")
        elif math.isinf(fill.value) and self.stage.reducer:
            operators = ("+", "-")
        else:
            return None
        if (value := self._copyable(term, frame)) is not None:
            return value, lambda read: read
        if isinstance(term, Unary) and fill.value == 0:
            if (inner := self._absorbed(term.value, tests, fill, frame)) is None:
                return None
            return inner[0], lambda read: Unary(term.op, inner[1](read))
        if not isinstance(term, Binary) or term.op not in operators:
            return None
        on_left = bool(self._reads(term.left))
        mine, other = (term.left, term.right) if on_left else (term.right, term.left)
        if _has(other, Checked) or not all(map(self.facts.proves, _in_bounds(other))):
            other = _choice(tests, arith.const(term.op == "/", other.dtype), other)
        found = self._absorbed(mine, tests, fill, frame)
        if found is None or not (on_left or term.op == operators[0]):
            return None
        order = 1 if on_left else -1
        return found[0], lambda read: Binary(term.op, *(found[1](read), other)[::order])


def _replaced(root: Expr, old: Expr, new: Expr) -> Expr:
    return rewrite(root, lambda item: new if item == old else item)
