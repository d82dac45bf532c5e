"""Proves two formulas equal, by case analysis on their conditions.

    i >= 1 ? X(i - 1) + 1 : 0    equals    i < 1 ? 0 : (i >= 0 ? X(i - 1) : 7) + 1

It uses no law of arithmetic but those of indices and exact casts, so floats agree to the bit.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce

from tcsched.bounds.accesses import Cases
from tcsched.bounds.effort import spend
from tcsched.bounds.linear import NotAffine, Scope, all_hold, formula_of
from tcsched.bounds.system import System
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Binary, Cast, Const, Expr, Load, Node, Select, Unary
from tcsched.expr.speculation import fast_path
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import N, rewrite
from tcsched.expr.types import BOOL, INDEX, DType
from tcsched.verify.domains import domain_of
from tcsched.verify.queries import facts_of


def holds_exactly(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is one of `wide`, and both are floats or neither is."""
    if wide.is_float or narrow.is_float:
        return wide is narrow or (wide.kind == narrow.kind and wide.bits > narrow.bits)
    return all(map(wide.holds, narrow.limits))


def without_exact_casts(root: N) -> N:
    """`float(double(x))` becomes x for a float x. Casts move into the arms of a `?:` to meet."""

    def rule(item: Node) -> Node:
        match item:
            case Cast(dtype, Select(test, then, otherwise)):
                return Select(test, cast(dtype, then), cast(dtype, otherwise))
            case Cast(dtype, Cast(middle, value)) if holds_exactly(middle, value.dtype):
                return arith.cast(dtype, value)
        return item

    def cast(dtype: DType, value: Expr) -> Expr:
        result = rule(arith.cast(dtype, value))
        assert isinstance(result, Expr)
        return result

    return rewrite(root, rule)


def between(indices: Iterable[Expr], spans: Iterable[tuple[Expr, Expr]]) -> tuple[Expr, ...]:
    """The conditions under which each index lies from its start up to its stop."""
    return tuple(
        test
        for index, (start, stop) in zip(indices, spans, strict=True)
        for test in (arith.at_least(index, start), arith.less(index, stop))
    )


def in_bounds(read: Load) -> tuple[Expr, ...]:
    return between(read.indices, [(arith.ZERO, extent) for extent in read.buffer.shape])


@dataclass(frozen=True)
class PathCondition:
    """What is known at a point of a stage, in one branch of the case analysis.

    `facts` answers quickly, and `system` exactly. `opaque` has the outcomes of the tests that
    are not affine, such as those on data.
    """

    scope: Scope
    facts: Facts
    system: System
    opaque: tuple[tuple[Expr, bool], ...] = ()

    @staticmethod
    def of(stage: Stage, assumptions: tuple[Expr, ...]) -> PathCondition:
        scope, spans = domain_of(stage).scope, [(axis.start, axis.stop) for axis in stage.axes]
        tests = [*between(scope, spans), *stage.condition]
        system = facts_of(assumptions).given(all_hold(tests, scope, loose=True))
        return PathCondition(scope, Facts([*assumptions, *tests]), system)

    def where(self, cases: Cases) -> Iterator[PathCondition]:
        """The branches in which all the tests of some case hold."""
        test = arith.any_of(map(arith.all_of, cases))
        return (known for truth, known in self._outcomes(test) if truth)

    def holds(self, *cases: Iterable[Expr]) -> bool:
        """Whether all the tests of some case hold, in every branch."""
        return all(truth for truth, _ in self._outcomes(arith.any_of(map(arith.all_of, cases))))

    def equal(self, a: Expr, b: Expr) -> bool:
        """Whether `b` has the value of `a`, wherever the program evaluates `a`."""
        for x, outer in () if a == b else self._arms(a):
            for y, inner in (outer._reading(x) if isinstance(b, Select) else outer)._arms(b):
                if not (x == y or inner._congruent(x, y) or inner._same_scalar(x, y)):
                    return False
        return True

    def _reading(self, expr: Node) -> PathCondition:
        """Adds that the reads which `expr` always makes are in bounds, as a program's are."""
        if isinstance(expr, Select) or (isinstance(expr, Binary) and expr.op in ("&&", "||")):
            return self
        case = reduce(PathCondition._reading, expr.children(), self)
        for test in in_bounds(expr) if isinstance(expr, Load) else ():
            case = next(case.where(((test,),)), case)
        return case

    def equal_stages(self, before: Stage, after: Stage) -> bool:
        """Their values must be `equal`, or a term may leave its condition to one operand.

        For `c ? X * W : 0` it may be `(c ? X : 0) * W`, if it is the old term wherever that is NaN.
        A zero that is added may then change its sign.
        """
        old, new, plain = before.value, after.value, fast_path(after.value)
        if replace(before, value=new) != after:
            return False
        is_guarded = isinstance(new, Select) and plain is not new and self.equal(old, new.otherwise)
        if new.dtype.is_float and not is_guarded:
            return self.equal(old, new)
        for value, case in self._arms(old):
            fill = value.value if isinstance(value, Const) else math.nan
            absorbs = math.isinf(fill) or (fill == 0 and before.reducer == "+")
            if not (absorbs and case._absorbed(plain, fill)) and not case.equal(value, plain):
                return False
        return True

    def _absorbed(self, term: Expr, fill: float) -> bool:
        """Whether `term` is NaN or `fill`, which is a zero of either sign or an infinity."""
        is_zero = fill == 0
        commutative, other = "*/" if is_zero else "+-"
        for value, case in self._arms(term):
            operands: tuple[Expr, ...] = ()
            match value:
                case Const(number) if number == fill:
                    continue
                case Binary(op, left, right) if op in (commutative, other):
                    operands = (left, right) if op == commutative else (left,)
                case Unary("-" | "abs", inner) if is_zero:
                    operands = (inner,)
            if not any(case._absorbed(operand, fill) for operand in operands):
                return False
        return True

    def _congruent(self, a: Expr, b: Expr) -> bool:
        """Whether they are one operation on equal operands."""
        if type(a) is not type(b) or _label(a) != _label(b):
            return False
        for x, y in zip(a.children(), b.children(), strict=True):
            if isinstance(x, Expr) and isinstance(y, Expr) and not self.equal(x, y):
                return False
        return True

    def _same_scalar(self, a: Expr, b: Expr) -> bool:
        """For indices and conditions, which the solver can compare whatever their form."""
        if a.dtype is b.dtype is INDEX:
            return self.holds([arith.compare("==", *map(self.facts.simplify, (a, b)))])
        if a.dtype is b.dtype is BOOL:
            return self.holds([a, b], [arith.unary("!", a), arith.unary("!", b)])
        return False

    def _arms(self, expr: Expr) -> Iterator[tuple[Expr, PathCondition]]:
        """The values that an outermost `?:` can choose."""
        if not isinstance(expr, Select):
            yield expr, self
            return
        for truth, case in self._outcomes(expr.condition):
            yield from case._arms(expr.then if truth else expr.otherwise)

    def _outcomes(self, test: Expr) -> Iterator[tuple[bool, PathCondition]]:
        """The values that a test can have, each with what is known then."""
        spend(25)
        match test:
            case Unary("!", inner):
                yield from ((not truth, case) for truth, case in self._outcomes(inner))
            case Binary("&&" | "||" as op, left, right):
                for truth, case in self._outcomes(left):
                    yield from case._outcomes(right) if truth == (op == "&&") else [(truth, case)]
            case _ if isinstance(known := self.facts.simplify(test), Const):
                yield bool(known.value), self
            case _:
                for truth in (True, False):
                    if possible := self._given(test, truth):
                        yield truth, possible

    def _given(self, test: Expr, truth: bool) -> PathCondition | None:
        """None if the test cannot have that value."""
        facts = self.facts.assume(test if truth else arith.unary("!", test))
        with suppress(NotAffine):
            system = self.system.given(formula_of(test, self.scope, truth))
            return replace(self, facts=facts, system=system) if system.possible else None
        affine = replace(self, opaque=())  # or comparing two tests could ask this again
        for other, outcome in self.opaque:
            if outcome != truth and (other == test or affine._congruent(other, test)):
                return None
        return replace(self, facts=facts, opaque=(*self.opaque, (test, truth)))


def _label(expr: Expr) -> list[object]:
    """All of a node but its operands."""
    fields = (x for field in expr.fields() for x in (field if type(field) is tuple else [field]))
    return [None if isinstance(x, Expr) else x for x in fields] if expr.children() else [expr]
