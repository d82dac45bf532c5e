"""Refuses a stencil that reads the gap that range inference left in an earlier result.

    T(i) = X(i - 1) + X(i + 1)      # i starts at 1, so T(0) is only filled with 0
    Y(i) = T(i - 1) + T(i + 1)      # refused, since Y(1) would take T(0) for data

A plain subscript may read a gap, and so may an index with a `where` range.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tcsched.bounds.effort import TooHard
from tcsched.bounds.linear import POINT, NotAffine, all_hold, named
from tcsched.bounds.system import System
from tcsched.expr import arith, intervals
from tcsched.expr.nodes import Expr, Var
from tcsched.expr.traverse import substitute
from tcsched.expr.types import BOOL, INDEX
from tcsched.frontend.tc.model import Body, Statement
from tcsched.frontend.tc.ranges import infer
from tcsched.frontend.tc.source import Diagnostic
from tcsched.frontend.tc.subscripts import Branches, reads
from tcsched.frontend.tc.syntax import Name
from tcsched.frontend.tc.terms import Term
from tcsched.frontend.tc.values import MAX_DYNAMIC, ExprBuilder, Ranges, Sizes, UnknownSizeError

Span = tuple[arith.Index, arith.Index]  # a start and a stop


class _Gaps(NamedTuple):
    """The inferred ranges that cover only part of a dimension, and the boxes written since."""

    computed: dict[int, Span]
    written: list[list[Span]]


class _GapRead(NamedTuple):
    """A read that is in a gap where `condition` holds. `indices` are those that need a `where`."""

    read: Term
    dim: int
    indices: list[str]
    condition: Expr


class GapChecker:
    """Follows the statements of a def. With symbolic sizes it refuses only what all sizes would."""

    def __init__(self, body: Body, sizes: Sizes) -> None:
        self._body, self._sizes = body, sizes
        self._builder = ExprBuilder(sizes, "")
        self._gaps: dict[str, _Gaps] = {}

    def check(self, statement: Statement, ranges: Ranges) -> None:
        hits = [
            hit
            for read, branches in (reads([statement.right, *statement.left]) if self._gaps else ())
            if read.value in self._gaps
            for hit in self._hits(read, branches, statement)
        ]
        for hit in hits:
            if self._is_certain(hit.condition, ranges):
                raise self._refusal(hit, hits, ranges)
        self._note(statement, ranges)

    def _note(self, statement: Statement, ranges: Ranges) -> None:
        """Records the gaps that a statement leaves in its target, or fills."""
        name = statement.target
        if not (statement.first or statement.reset):
            if name in self._gaps:
                self._gaps[name].written.append([*self._written(statement, ranges)])
            return
        self._gaps.pop(name, None)
        may_continue = statement.operator != "=" and name in self._body.results
        if statement.scatter or (may_continue and not statement.reset):
            return
        computed = {
            dim: ranges[term.value]
            for dim, term in enumerate(statement.left)
            if term.value not in statement.bounds
            and ranges[term.value] != (0, self._sizes.extent(name, dim))
        }
        if computed:
            self._gaps[name] = _Gaps(computed, [])

    def _written(self, statement: Statement, ranges: Ranges) -> Iterator[Span]:
        """A box around what a statement writes."""
        ends = {self._builder.var(name): pair for name, pair in ranges.items()}
        is_empty = any(start == stop for start, stop in ranges.values())
        for dim, term in enumerate(statement.left):
            if is_empty:
                yield 0, 0
            elif term.op == "index":
                yield ranges[term.value]
            elif term.reads:
                yield 0, self._sizes.extent(statement.target, dim)
            else:
                box = intervals.box_around(ends, self._sizes.symbols)
                least, greatest = intervals.enclose(self._builder.value(term, INDEX), box)
                yield least, greatest + 1

    def _may_be(self, condition: Term, truth: bool) -> Expr:
        """Where a condition may have this value, whatever the data."""
        if condition.op == "!":
            return self._may_be(condition.args[0], not truth)
        if condition.op in ("&&", "||"):
            join = arith.all_of if (condition.op == "&&") == truth else arith.any_of
            return join(self._may_be(arg, truth) for arg in condition.args)
        if condition.reads or not condition.scalars <= self._sizes.values.keys():
            return arith.TRUE
        test = self._builder.value(condition, BOOL)
        return test if truth else arith.unary("!", test)

    def _hits(self, read: Term, branches: Branches, statement: Statement) -> Iterator[_GapRead]:
        gaps = self._gaps[read.value]
        reached = arith.all_of(self._may_be(*branch) for branch in branches)
        at = {d: self._builder.value(x, INDEX) for d, x in enumerate(read.args) if not x.reads}
        unwritten = [
            arith.any_of(_outside(index, box[dim]) for dim, index in at.items())
            for box in gaps.written
        ]
        for dim, span in gaps.computed.items():
            if dim in at and (indices := _without_where(read.args[dim], statement)):
                inside = _inside(at[dim], (0, self._sizes.extent(read.value, dim)))
                meets = [reached, inside, _outside(at[dim], span), *unwritten]
                yield _GapRead(read, dim, indices, arith.all_of(meets))

    def _is_possible(self, condition: Expr, ranges: Ranges) -> bool | None:
        inside = [_inside(self._builder.var(name), span) for name, span in ranges.items()]
        sizes = map(arith.nonnegative, self._sizes.symbols)
        scope = {var: named(POINT, var) for var in map(self._builder.var, ranges)}
        try:
            return System().given(all_hold([*sizes, *inside, condition], scope)).possible
        except (NotAffine, TooHard):
            return None

    def _is_certain(self, condition: Expr, ranges: Ranges) -> bool:
        """Whether some point meets it. With symbolic sizes the first point must, at all sizes."""
        if not self._sizes.symbols:
            return self._is_possible(condition, ranges) is True
        first = {self._builder.var(name): arith.add(start) for name, (start, _) in ranges.items()}
        spared = arith.unary("!", substitute(condition, first))
        return self._is_possible(spared, ranges) is False and bool(
            self._is_possible(condition, ranges)
        )

    def _trimmed(self, name: str, hits: Sequence[_GapRead], ranges: Ranges) -> Span:
        """The range of an index, cut at one end by the least amount that avoids the gaps."""
        start, stop = ranges[name]
        meets = arith.any_of(hit.condition for hit in hits if hit.indices[0] == name)

        def cut(count: int, at_end: bool) -> Span:
            return (start, arith.sub(stop, count)) if at_end else (arith.add(start, count), stop)

        def least_cut(at_end: bool) -> int:
            def is_enough(count: int) -> bool:
                return not self._is_possible(meets, ranges | {name: cut(count, at_end)})

            high = 1  # doubling first keeps the questions few, since most cuts are short
            while high < MAX_DYNAMIC and not is_enough(high):
                high *= 2
            return high if high > MAX_DYNAMIC else bisect_left(range(high), True, key=is_enough)

        return cut(*min((least_cut(at_end), at_end) for at_end in (False, True)))

    def _refusal(self, shown: _GapRead, hits: Sequence[_GapRead], ranges: Ranges) -> Diagnostic:
        hits = [hit for hit in hits if self._is_possible(hit.condition, ranges)]
        names = dict.fromkeys(name for hit in hits for name in hit.indices)
        without = ", ".join(
            "{} in {}:{}".format(name, *self._trimmed(name, hits, ranges)) for name in names
        )
        whole = ", ".join("{} in {}:{}".format(name, *ranges[name]) for name in names)
        tensor = shown.read.value
        start, stop = self._gaps[tensor].computed[shown.dim]
        return Diagnostic(
            f"{tensor!r} is read at elements that were never computed, since the range inferred "
            f"for its dimension {shown.dim} is {start}:{stop}; write 'where {without}' to leave "
            f"them out, or 'where {whole}' to read the value that fills them",
            shown.read.at,
        )


def check_all_sizes(body: Body) -> None:
    """Raises the refusals that hold at every size at which the reader has any work."""
    if not _may_be_refused(body):
        return
    sizes = Sizes()
    for tensor in body.inputs:
        for size in tensor.declared:
            if isinstance(size, Name):
                var = sizes.values[size.text] = Var(size.text)
                sizes.symbols[var] = 0, MAX_DYNAMIC
        sizes.set_shape(tensor.name, [sizes.of(size) for size in tensor.declared if size])
    gaps = GapChecker(body, sizes)
    with suppress(UnknownSizeError):
        for statement in body.statements:
            try:
                ranges = infer(statement, body.tensors[statement.target], sizes, defer=True)
            except Diagnostic:
                return  # no formula, so each call is checked on its own
            gaps.check(statement, ranges)


def _may_be_refused(body: Body) -> bool:
    """A quick test that spares most defs the solver: is a gap possible, and read with a shift?

    Only a subscript that subtracts can make a range start above 0.
    """
    gapped: set[str] = set()
    for statement in body.statements:
        read = [x for x in statement.subscripts if not x.written]
        if any(x.tensor in gapped and _without_where(x.term, statement) for x in read):
            return True
        for subscript in (x for x in read if not x.guarded and not x.nonaffine):
            if any(x.op in ("-", "neg") or (x.number or 0) < 0 for x in subscript.term.walk()):
                gapped.add(statement.target)
    return False


def _without_where(subscript: Term, statement: Statement) -> list[str]:
    """The indices of a shifted subscript that lack a `where`: those on the left, if it has any."""
    if subscript.op == "index":
        return []
    left = subscript.indices & {name for term in statement.left for name in term.indices}
    if not left and not subscript.indices.isdisjoint(statement.bounds):
        return []
    deciding = (left or subscript.indices) - statement.bounds.keys()
    return [name for name in statement.indices if name in deciding]


def _inside(index: Expr, span: Span) -> Expr:
    return arith.all_of(arith.within(index, *span))


def _outside(index: Expr, span: Span) -> Expr:
    return arith.any_of([arith.less(index, span[0]), arith.at_least(index, span[1])])
