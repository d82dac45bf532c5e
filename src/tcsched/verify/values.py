"""Proves two formulas equal, by case analysis on their conditions.

    i >= 1 ? X(i - 1) + 1 : 0    equals    i < 1 ? 0 : (i >= 0 ? X(i - 1) : 7) + 1

It uses no law of arithmetic but those of indices and exact casts, so floats agree to the bit.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

from tcsched.bounds.accesses import Cases, in_bounds
from tcsched.bounds.effort import spend
from tcsched.bounds.linear import Formula, NotAffine, Scope, all_hold, formula_of
from tcsched.bounds.system import System
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import (
    Binary,
    Cast,
    Compare,
    Const,
    Expr,
    Load,
    Node,
    Select,
    Unary,
    Var,
    structure,
)
from tcsched.expr.speculation import fast_path
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import N, loads, rewrite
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
    pairs = zip(indices, spans, strict=True)
    return tuple(test for index, span in pairs for test in arith.within(index, *span))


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
        """The branches in which all the tests of some case hold. They may overlap."""
        return (x for case in cases for truth, x in self._outcomes(arith.all_of(case)) if truth)

    def holds(self, *cases: Iterable[Expr]) -> bool:
        """Whether all the tests of some case hold, in every branch."""
        outcomes = self._outcomes(arith.any_of(map(arith.all_of, cases)))
        return all(truth or case._is_unreachable() for truth, case in outcomes)

    def equal(self, a: Expr, b: Expr) -> bool:
        """Whether `b` has the value of `a`, wherever the program evaluates `a`."""
        pairs = self._pairs(a, b)
        return all(case._congruent(x, y) or case._same_value(x, y) for x, y, case in pairs)

    def _alike(self, a: Expr, b: Expr) -> bool:
        """`equal` for two tests, by their form alone: to ask for their outcomes would not end."""
        return all(case._congruent(x, y) for x, y, case in self._pairs(a, b))

    def _pairs(self, a: Expr, b: Expr) -> Iterator[tuple[Expr, Expr, PathCondition]]:
        """The values that the outermost `?:` of two formulas choose together, if they differ."""
        if a == b:
            return
        if isinstance(a, Select):
            test = a.condition
            if isinstance(b, Select) and loads(test) and self._alike(test, b.condition):
                for truth, case in self._merged(test):
                    yield from case._pairs(_arm(a, truth), _arm(b, truth))
            else:
                for truth, case in self._outcomes(test):
                    yield from case._pairs(_arm(a, truth), b)
        elif isinstance(b, Select):
            yield from ((a, y, case) for y, case in self._reading(a)._arms(b) if y != a)
        else:
            yield a, b, self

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
            if not isinstance(x, Expr) or not isinstance(y, Expr):
                continue
            if not (self._alike if a.dtype is x.dtype is BOOL else self.equal)(x, y):
                return False
        return True

    def _same_value(self, a: Expr, b: Expr) -> bool:
        """For formulas of different form. The solver can compare any indices and conditions."""
        a, b = self.facts.simplify(a), self.facts.simplify(b)
        if a.dtype is b.dtype is INDEX:
            return self.holds([arith.compare("==", a, b)])
        if a.dtype is b.dtype is BOOL:
            return self.holds([a, b], [arith.unary("!", a), arith.unary("!", b)])
        return a == b or self._is_unreachable()

    def _arms(self, expr: Expr) -> Iterator[tuple[Expr, PathCondition]]:
        """The values that an outermost `?:` can choose."""
        if not isinstance(expr, Select):
            yield expr, self
            return
        for truth, case in self._outcomes(expr.condition):
            yield from case._arms(_arm(expr, truth))

    def _outcomes(self, test: Expr) -> Iterator[tuple[bool, PathCondition]]:
        """The values that a test can have, each with what is known then."""
        spend(25)
        match test:
            case Unary("!", inner):
                yield from ((not truth, case) for truth, case in self._outcomes(inner))
            case Binary() if loads(test) and (recalled := self._recalled(test)) is not None:
                yield recalled, self
            case Binary("&&" | "||" as op, left, right):
                for truth, case in self._operand(op, left):
                    is_open = truth == (op == "&&")
                    yield from case._operand(op, right) if is_open else [(truth, case)]
            case _ if isinstance(known := self.facts.simplify(test), Const):
                yield bool(known.value), self
            case _:
                for truth in (True, False):
                    # The solver cannot tell that they agree if a product of sizes was simplified.
                    possible = self._given(test, truth)
                    if possible and known != test:
                        possible = possible._given(known, truth)
                    if possible:
                        yield truth, possible

    def _operand(self, op: str, test: Expr) -> Iterator[tuple[bool, PathCondition]]:
        """A rewrite may regroup a chain of `&&` or of `||`, but keeps each operand whole."""
        is_chain = len(self.facts.conjuncts(_stated(test, op == "&&"))) > 1
        return self._outcomes(test) if is_chain or not loads(test) else self._merged(test)

    def _merged(self, test: Expr) -> Iterator[tuple[bool, PathCondition]]:
        """`_outcomes` with one branch for each value. Otherwise n tests make 2**n branches."""
        if isinstance(test, Unary):
            yield from ((not truth, case) for truth, case in self._merged(test.value))
            return
        outcomes = [*self._outcomes(test)]
        for truth in (True, False):
            cases = [case for outcome, case in outcomes if outcome == truth]
            if len(cases) > 1:
                system = self.system.given(self._loosely(test, truth))
                cases = [replace(self, system=system, opaque=(*self.opaque, (test, truth)))]
            yield from ((truth, case) for case in cases)

    def _given(self, test: Expr, truth: bool) -> PathCondition | None:
        """None if the test cannot have that value."""
        tests = self.facts.conjuncts(_stated(test, truth))
        match tests:
            case [Compare("==", index, _)] if index.dtype is INDEX:
                tests += arith.within(index, 0, 1)  # `facts` learns only from inequalities
        facts = self.facts.assume(*tests)
        try:
            formula, opaque = formula_of(test, self.scope, truth), self.opaque
        except NotAffine:
            if self._recalled(test) not in (None, truth):
                return None
            formula, opaque = self._loosely(test, truth), (*self.opaque, (test, truth))
        system = self.system.given(formula)
        return PathCondition(self.scope, facts, system, opaque) if system.possible else None

    def _is_unreachable(self) -> bool:
        """Looks at the opaque tests again: `i % N` becomes i once `i < N` is known."""
        tests = (self._loosely(self.facts.simplify(test), truth) for test, truth in self.opaque)
        return not self.system.given(sum(tests, ())).possible

    def _loosely(self, test: Expr, truth: bool) -> Formula:
        """What the solver can learn from any test. Each product or quotient is a new variable."""

        def rule(item: Node) -> Node:
            match item:
                case Binary("*" | "/" | "%", _, right) if right.dtype is INDEX:
                    is_affine = isinstance(right, Const) or item.variables.isdisjoint(self.scope)
                    return item if is_affine else Var(structure(item))
            return item

        return formula_of(test if loads(test) else rewrite(test, rule), self.scope, truth, True)

    def _recalled(self, test: Expr) -> bool | None:
        """The outcome of an earlier test that is alike. Either of the two may be the program's."""
        for other, outcome in self.opaque:
            if other == test:
                return outcome
        affine = replace(self, opaque=())  # or comparing two tests could ask this again
        for other, outcome in self.opaque:
            if affine._alike(other, test) or affine._alike(test, other):
                return outcome
        return None


def _stated(test: Expr, truth: bool) -> Expr:
    return test if truth else arith.unary("!", test)


def _arm(choice: Select, truth: bool) -> Expr:
    return choice.then if truth else choice.otherwise


def _label(expr: Expr) -> list[object]:
    """All of a node but its operands."""
    fields = (x for field in expr.fields() for x in (field if type(field) is tuple else [field]))
    return [None if isinstance(x, Expr) else x for x in fields] if expr.children() else [expr]
