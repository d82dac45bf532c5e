"""What the verifier reports, and the wording of its counterexamples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tcsched.bounds.linear import SIZE, Defined, Form, Model, Row, Scope, named
from tcsched.bounds.system import System, smallest
from tcsched.expr.nodes import Var
from tcsched.expr.stage import short_name


@dataclass(frozen=True, slots=True)
class Violation:
    """Why a tree may not compute its program. `kind` is one of:

    structure    the tree breaks a rule of its own form
    unsupported  an extent, point, guard or storage is not affine
    domain       a leaf runs outside its stage's ranges
    once         a point runs twice in one storage instance
    storage      an access lies outside its storage
    coverage     a point that is needed does not run, or runs in other storage
    order        an access comes before one that it must follow
    race         iterations of a parallel loop conflict
    vector       lanes of a vector loop conflict
    ring         a sliding window overwrites an element that is still in use
    rewrite      the stages do not compute what the program's do

    `reason` and `example` are sentences that start in lower case and end with a full stop. The
    `example` may be empty.
    """

    kind: str
    loop: str | None
    stage: str | None
    tensor: str | None
    reason: str
    example: str = ""


Violations = Iterator[Violation]


def listing(pairs: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{name}={value}" for name, value in pairs)


class Example:
    """The smallest solution of a system, in the user's terms. `fixed` sizes are not in it."""

    def __init__(
        self,
        system: System,
        facts: System,
        sizes: Sequence[Var],
        fixed: Mapping[Var, int],
        scopes: Iterable[Scope],
    ) -> None:
        assumed = frozenset().union(*[part.clauses for part in facts.parts])
        used = {name for part in system.parts if part.clauses - assumed for name in part.sizes}
        shown = {var: named(SIZE, var) for var in sizes if named(SIZE, var) in used}
        names = [*shown.values(), *[name for scope in scopes for name in scope.values()]]
        others = {name for part in system.parts for name in part.links if type(name) is not Defined}
        self.model: Model = smallest(system, dict.fromkeys([*names, *sorted(others)]))
        values = {var: self.model.get(name, 0) for var, name in shown.items()} | dict(fixed)
        self.sizes = listing((var.name, values[var]) for var in sizes if var in values)

    def sentence(self, text: str) -> str:
        return f"with {self.sizes}, {text}." if self.sizes else f"{text}."

    def values(self, scope: Scope) -> str:
        """Such as "i=0, j=3". Loops keep their stage's name only where they need it."""
        short = [short_name(var) for var in scope]
        return listing(
            (label if short.count(label) == 1 else var.name, self.model.get(name, 0))
            for label, (var, name) in zip(short, scope.items(), strict=True)
        )

    def at(self, scope: Scope) -> str:
        return f" at {self.values(scope)}" if scope else ""

    def element(self, tensor: str, forms: Sequence[Form]) -> str:
        indices = ", ".join(str(value_of(form, self.model)) for form in forms)
        return f"{tensor}[{indices}]" if forms else tensor


def value_of(form: Form, model: Model) -> int:
    """A form's value, also if it holds a defined variable that no constraint mentions."""
    missing = [name for name, _ in form.terms if type(name) is Defined and name not in model]
    if missing:
        pins = [Row(((name, 1),), -value, True) for name, value in model.items()]
        rules = [rule for name in missing if isinstance(name, Defined) for rule in name.definition]
        model = System().given((*pins, *rules)).solution() or model
    return form.at(model)
