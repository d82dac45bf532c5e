"""The checks on one statement: its clauses, its indices and what it reads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tcsched.expr.builtins import BUILTINS, Trait
from tcsched.expr.reducers import POSITIONS, REDUCERS
from tcsched.frontend.tc import limits, subscripts, terms
from tcsched.frontend.tc.model import Statement
from tcsched.frontend.tc.scope import Scope, already_defined
from tcsched.frontend.tc.source import Diagnostic
from tcsched.frontend.tc.syntax import (
    Assignment,
    Exists,
    Expression,
    LetClause,
    Name,
    Number,
    Range,
)
from tcsched.frontend.tc.terms import Term


def check_statement(
    tree: Assignment,
    scope: Scope,
    declared: Sequence[Name | Number | None],
    dims: Sequence[Name | Number],
) -> tuple[Statement, list[Term]]:
    """The statement and its outermost terms. `declared` and `dims` are as in a `TensorSymbol`."""
    target, first = tree.target.text, tree.target.text not in scope.tensors
    operator = tree.operator.text.rstrip("=!") or "="
    bounds, exists = _clauses(tree, scope)
    if operator not in REDUCERS:
        _require_plain(tree, scope)
    left, right = tuple(scope.term(item) for item in tree.left), scope.term(tree.right)
    for term in left:
        terms.require_integer(term, f"subscript of {target!r}")
    plain = {term.value for term in left if term.op == "index"}
    roots = [*left, right, *exists]
    size = sum(root.size for root in roots)
    limits.enforce(size, limits.STATEMENT_SIZE, "operations in one statement", tree.target.at)
    indices = _indices(roots)
    limits.enforce(len(indices), limits.INDICES, "indices in one statement", tree.target.at)
    written = [
        subscripts.describe(target, dim, term, written=True)
        for dim, term in enumerate(left)
        if not term.reads
    ]
    statement = Statement(
        target=target,
        at=tree.target.at,
        first=first,
        left=left,
        scatter=len(plain) != len(left),
        operator=operator,
        reset=tree.operator.text.endswith("!"),
        right=right,
        indices=indices,
        bounds=bounds,
        subscripts=(*subscripts.of_reads(roots), *([] if first else written)),
        initial=tuple(written if first else ()),
    )
    _check_indices(statement, tree, scope)
    _check_in_place(statement)
    if first:
        _check_new_shape(statement, declared, dims)
    if missing := subscripts.unresolvable(statement, declared):
        hint = _misspelling(missing[0], statement, scope)
        raise Diagnostic(subscripts.cannot_infer(missing) + hint, indices[missing[0]])
    return statement, [*roots, *(bound for pair in bounds.values() for bound in pair)]


def _clauses(tree: Assignment, scope: Scope) -> tuple[dict[str, tuple[Term, Term]], list[Term]]:
    """The ranges and the `exists` reads. The let names go into the scope."""
    scope.lets.clear()
    bounds: dict[str, tuple[Term, Term]] = {}
    exists = []
    for clause in tree.clauses:
        if isinstance(clause, Exists):
            scope.tensor(str(clause.read.head), clause.read.at)
            exists.append(scope.term(clause.read))
            continue
        scope.require_new(clause.name)
        if clause.name.text in bounds:
            raise already_defined(clause.name)
        if isinstance(clause, LetClause):
            scope.lets[clause.name.text] = scope.term(clause.value)
        else:
            name = clause.name.text
            limits.enforce(len(bounds) + 1, limits.INDICES, "ranges", clause.name.at)
            bounds[name] = _bound(name, clause.start, scope), _bound(name, clause.stop, scope)
    return bounds, exists


def _bound(name: str, tree: Expression, scope: Scope) -> Term:
    bound = scope.term(tree)
    scope.built += bound.size
    limits.enforce(scope.built, limits.TOTAL_SIZE, "operations in the source", bound.at)
    for term in bound.walk():
        if term.op in ("index", "read"):
            hint = scope.nearest_value(term.value) if term.op == "index" else ""
            raise Diagnostic(
                f"the range of {name!r} may not depend on {term.value!r}{hint}", term.at
            )
        if term.op == "call" and Trait.FOLDS not in BUILTINS[term.value].traits:
            raise Diagnostic(f"the range of {name!r} may not use {term.value!r}", term.at)
    terms.require_integer(bound, f"a bound of {name!r}")
    return bound


def _require_plain(tree: Assignment, scope: Scope) -> None:
    rule = f"the left side of {tree.operator.text!r} lists distinct indices"
    seen = set()
    for item in tree.left:
        if not isinstance(item, Name):
            raise Diagnostic(f"{rule}; only '+=', '*=', 'min=' and 'max=' can scatter", item.at)
        if item.text in seen or scope.is_taken(item.text):
            raise already_defined(item, f"; {rule}")
        seen.add(item.text)


def _indices(roots: Iterable[Term]) -> dict[str, int]:
    found: dict[str, int] = {}
    for root in roots:
        for term in root.walk():
            if term.op == "index":
                found.setdefault(term.value, term.at)
    return found


def _misspelling(name: str, statement: Statement, scope: Scope) -> str:
    """An index that is in no subscript may be meant as a size."""
    in_use = (*(subscript.term for subscript in statement.subscripts), *statement.left)
    if name in statement.bounds or any(name in term.indices for term in in_use):
        return ""
    return scope.nearest_value(name)


def _check_indices(statement: Statement, tree: Assignment, scope: Scope) -> None:
    for name, at in statement.indices.items():
        if name in scope.lets:
            raise Diagnostic(f"{name!r} is used before the clause that defines it", at)
    for clause in tree.clauses:
        if isinstance(clause, Range) and clause.name.text not in statement.indices:
            raise Diagnostic(
                f"{clause.name.text!r} has a range but is used nowhere", clause.name.at
            )
    reduced = list(statement.indices)[len(statement.left) :]
    if statement.operator == "=" and reduced:
        name = reduced[0]
        message = f"{name!r} appears only on the right of '='; use a reduction such as '+=!'"
        raise Diagnostic(message + _misspelling(name, statement, scope), statement.indices[name])
    if statement.operator in POSITIONS and len(reduced) != 1:
        message = f"{tree.operator.text!r} needs exactly one reduction index, not {len(reduced)}"
        raise Diagnostic(message, tree.operator.at)


def _check_in_place(statement: Statement) -> None:
    own = [term.value for term in statement.left]
    pointwise = not statement.scatter and not statement.reset and len(statement.indices) == len(own)
    for root in (*statement.left, statement.right):
        for term in root.walk():
            if term.op != "read" or term.value != statement.target:
                continue
            if not pointwise or [arg.value for arg in term.args if arg.op == "index"] != own:
                message = "is read at elements that this statement also writes; use a new tensor"
                raise Diagnostic(f"{statement.target!r} {message}", term.at)


def _check_new_shape(
    statement: Statement, declared: Sequence[Name | Number | None], dims: Sequence[Name | Number]
) -> None:
    affine = {x.dim for x in statement.initial if not x.nonaffine}
    for dim, term in enumerate(statement.left):
        if declared[dim] is None and dim not in affine:
            raise Diagnostic(subscripts.cannot_size(statement.target, dims, dim), term.at)
