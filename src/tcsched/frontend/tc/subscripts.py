"""What the text says of subscripts: which are guarded, and which can give an index its range."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from tcsched.frontend.tc.model import Statement, Subscript
from tcsched.frontend.tc.syntax import Name, Number
from tcsched.frontend.tc.terms import Term

# The conditions of the `?:`, `&&` and `||` around a term, each with the value that leads to it.
Branches = tuple[tuple[Term, bool], ...]


def describe(
    tensor: str, dim: int, term: Term, branches: Branches = (), *, written: bool = False
) -> Subscript:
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
    guarded = any(condition.indices & term.indices for condition, _ in branches)
    premises = tuple([(condition, taken) for condition, taken in branches if condition.static])
    return Subscript(tensor, dim, term, written, guarded, premises, nonaffine, tuple(scales))


def is_scale(op: str, value: int) -> bool:
    """Whether multiplying or dividing by `value` keeps a subscript affine."""
    return value != 0 if op == "*" else value > 0


def reads(roots: Sequence[Term]) -> Iterator[tuple[Term, Branches]]:
    """Every read in `roots`, in the order of the text, with the branches that it is in."""
    stack: list[tuple[Term, Branches]] = [(root, ()) for root in reversed(roots)]
    while stack:
        term, branches = stack.pop()
        if term.op == "read":
            yield term, branches
        for place, arg in reversed([*enumerate(term.args)]):
            if arg.reads and place and term.op in ("?", "&&", "||"):
                stack.append((arg, (*branches, (term.args[0], place == 1 and term.op != "||"))))
            elif arg.reads:
                stack.append((arg, branches))


def of_reads(roots: Sequence[Term]) -> Iterator[Subscript]:
    """The subscripts of all reads in `roots`, but for the data-dependent ones."""
    for read, branches in reads(roots):
        for dim, arg in enumerate(read.args):
            if not arg.reads:
                yield describe(read.value, dim, arg, branches)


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


def unresolvable(statement: Statement, declared: Sequence[Name | Number | None]) -> list[str]:
    """The indices that inference leaves without a range, whatever the sizes."""
    resolved, sized = set(statement.bounds), [x for x in statement.initial if declared[x.dim]]
    while found := (
        {name for name, _ in usable([*statement.subscripts, *sized], resolved)}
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
