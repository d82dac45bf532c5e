"""What the text says of subscripts: which are guarded, and which can give an index its range."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from tcsched.frontend.tc.model import Statement, Subscript
from tcsched.frontend.tc.syntax import Name, Number
from tcsched.frontend.tc.terms import Term

Premises = tuple[tuple[Term, bool], ...]


def describe(
    tensor: str,
    dim: int,
    term: Term,
    *,
    written: bool = False,
    guards: frozenset[str] = frozenset(),
    premises: Premises = (),
) -> Subscript:
    """`guards` are the indices in the conditions of the `?:`, `&&` and `||` around it."""
    nonaffine: frozenset[str] = frozenset()
    scales = []
    stack = [term]
    while stack:
        part = stack.pop()
        if part.op == "index" or not part.indices:
            continue
        if part.exact and part.op in ("+", "-", "neg"):
            stack += part.args
            continue
        if part.exact and part.op in ("*", "/"):
            scaled, scale = part.args[::-1] if part.op == "*" and part.args[0].static else part.args
            if scale.static and (scale.number is None or is_scale(part.op, int(scale.number))):
                scales.append((scaled.indices, part.op, scale))
                stack.append(scaled)
                continue
        nonaffine |= part.indices
    guarded = not guards.isdisjoint(term.indices)
    return Subscript(tensor, dim, term, written, guarded, premises, nonaffine, tuple(scales))


def is_scale(op: str, value: int) -> bool:
    """Whether multiplying or dividing by `value` keeps a subscript affine."""
    return value != 0 if op == "*" else value > 0


def of_reads(roots: Sequence[Term]) -> Iterator[Subscript]:
    """The subscripts of all reads in `roots`, but for the data-dependent ones."""
    stack: list[tuple[Term, frozenset[str], Premises]]
    stack = [(root, frozenset(), ()) for root in reversed(roots)]
    while stack:
        term, guards, premises = stack.pop()
        if not term.reads:
            continue
        if term.op in ("?", "&&", "||"):
            condition = term.args[0]
            for branch, taken in zip(term.args[:0:-1], _TAKEN_WHEN[term.op], strict=True):
                known = ((condition, taken),) if condition.static else ()
                stack.append((branch, guards | condition.indices, premises + known))
            stack.append((condition, guards, premises))
            continue
        if term.op == "read":
            for dim, arg in enumerate(term.args):
                if not arg.reads:
                    yield describe(term.value, dim, arg, guards=guards, premises=premises)
        stack += [(arg, guards, premises) for arg in reversed(term.args)]


_TAKEN_WHEN = {"?": (False, True), "&&": (True,), "||": (False,)}  # last branch first


def usable(
    subscripts: Iterable[Subscript], resolved: Collection[str]
) -> Iterator[tuple[str, Subscript]]:
    """The unguarded subscripts that are affine in their one unresolved index, with that index."""
    for subscript in subscripts:
        unresolved = subscript.term.indices.difference(resolved)
        if len(unresolved) == 1 and not subscript.guarded and not unresolved & subscript.nonaffine:
            yield next(iter(unresolved)), subscript


def bare_guarded(statement: Statement, resolved: Collection[str]) -> dict[str, list[Subscript]]:
    """The unresolved indices that guarded subscripts hold alone only as the whole subscript."""
    found: dict[str, list[Subscript]] = {}
    for subscript in statement.subscripts:
        if subscript.guarded and len(subscript.term.indices) == 1:
            found.setdefault(next(iter(subscript.term.indices)), []).append(subscript)
    return {
        name: group
        for name, group in found.items()
        if name not in resolved and all(subscript.term.op == "index" for subscript in group)
    }


def unresolvable(statement: Statement) -> list[str]:
    """The indices that inference leaves without a range, whatever the sizes."""
    resolved = set(statement.bounds)
    while found := (
        {name for name, _ in usable(statement.subscripts + statement.declared, resolved)}
        or bare_guarded(statement, resolved).keys()
    ):
        resolved |= found
    return [name for name in statement.indices if name not in resolved]


def cannot_size(target: str, dims: Sequence[Name | Number], dim: int) -> str:
    """`dims` is the target's shape in the signature, if it has one."""
    problem = f"cannot infer the size of {target!r}"
    if dims and isinstance(free := dims[dim], Name):
        return (
            f"{problem}, since no input gives {free.text!r} a value; add the parameter "
            f"'int {free.text}', or declare a number or an input's size in its place"
        )
    return f"{problem}; declare it in the result list, with its type and shape"


def cannot_infer(names: Iterable[str]) -> str:
    return f"cannot infer the range of {', '.join(map(repr, names))}; add a where clause"
