"""What names mean: syntax trees of expressions to typed terms."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from tcsched.errors import counted, suggestion
from tcsched.expr.builtins import BUILTINS, Trait
from tcsched.expr.types import ELEMENT_TYPES, DType
from tcsched.frontend import typecheck
from tcsched.frontend.tc import limits, quotients, terms
from tcsched.frontend.tc.model import TensorSymbol
from tcsched.frontend.tc.source import Diagnostic
from tcsched.frontend.tc.syntax import Apply, Chain, Expression, Extent, Name, Number
from tcsched.frontend.tc.terms import Term
from tcsched.frontend.typecheck import Quotient

_CALLED_OPERATORS = {"abs": 1, "min": 2, "max": 2}  # with their arities
_UNARY = {"-": "neg", "!": "!", "abs": "abs"}


@dataclass(slots=True)
class Scope:
    """The names of one def, as they stand before some statement."""

    defs: Collection[str]
    targets: Collection[str]  # every tensor that the def writes, sooner or later
    real: DType  # the type of a float that is made of literals and integers
    tensors: dict[str, TensorSymbol] = field(default_factory=dict)
    sizes: set[str] = field(default_factory=set)
    scalars: set[str] = field(default_factory=set)  # the integer scalar parameters
    # Tensors whose type is left to their next statement, each with the literal that it holds.
    untyped: dict[str, Term] = field(default_factory=dict)
    untyped_reads: set[str] = field(default_factory=set)
    held: dict[str, Quotient] = field(default_factory=dict)  # in tensors that hold no data
    lets: dict[str, Term] = field(default_factory=dict)
    built: int = 0  # terms, those of unused let names included

    def is_taken(self, name: str) -> bool:
        return any(name in names for names in (self.tensors, self.sizes, self.targets, self.lets))

    def arity(self, name: str) -> int | None:
        """That of the builtin `name`. None if there is none, or if a tensor of the def hides it."""
        if (name in self.tensors or name in self.targets) and not is_reserved(name):
            return None
        return BUILTINS[name].arity if name in BUILTINS else _CALLED_OPERATORS.get(name)

    def require_new(self, name: Name) -> None:
        if self.is_taken(name.text):
            raise already_defined(name)

    def nearest_value(self, name: str) -> str:
        """A suggestion for a bare name that became an index by mistake."""
        rank_0 = [tensor.name for tensor in self.tensors.values() if not tensor.rank]
        return suggestion(name, [*sorted(self.sizes), *rank_0, *self.lets])

    def term(self, tree: Expression) -> Term:
        self.built += 1
        match tree:
            case Number():
                return terms.literal(tree.value, tree.at, self.real)
            case Name():
                return self._bare(tree)
            case Extent():
                return self._extent(tree)
            case Chain():
                term = self.term(tree.operands[0])
                for (op, at), operand in zip(tree.operators, tree.operands[1:], strict=True):
                    term = quotients.noted(terms.binary(op, term, self.term(operand), at))
                term = terms.balance(term)
            case Apply():
                term = self._apply(tree)
        limits.enforce(term.depth, limits.DEPTH, "levels of operations in one expression", tree.at)
        return term

    def tensor(self, name: str, at: int, also_known: Iterable[str] = ()) -> TensorSymbol:
        if name in self.tensors:
            return self.tensors[name]
        if name in self.targets:
            hint = "; a tensor can be read only after its first statement"
        elif self.arity(name):
            raise Diagnostic(f"expected a tensor but found the builtin {name!r}", at)
        elif name in self.defs:
            message = f"expected a tensor or a builtin but found {name!r}"
            raise Diagnostic(f"{message}; defs cannot call each other", at)
        else:
            hint = suggestion(name, [*also_known, *self.tensors])
        raise Diagnostic(
            f"{name!r} is not an input, a builtin or a tensor defined earlier{hint}", at
        )

    def _bare(self, name: Name) -> Term:
        if name.text in self.lets:
            return self.lets[name.text]
        if name.text in self.sizes:
            return terms.size("size", name.text, name.at)
        if self.is_taken(name.text):
            return self._read(self.tensor(name.text, name.at), [], name.at)
        return terms.index(name.text, name.at)

    def _extent(self, tree: Extent) -> Term:
        tensor = self.tensor(tree.tensor.text, tree.at)
        if tree.dim >= tensor.rank:
            has = counted(tensor.rank, "dimension")
            raise Diagnostic(
                f"{tensor.name!r} has {has}, so it has no dimension {tree.dim}", tree.at
            )
        return terms.size("extent", (tensor.name, tree.dim), tree.at)

    def _apply(self, tree: Apply) -> Term:
        head, at = tree.head, tree.at
        if isinstance(head, DType):
            return terms.cast(head, self.term(tree.args[0]), at)
        arity = self.arity(head)
        if head.isidentifier() and arity is None:
            tensor = self.tensor(head, at, [*BUILTINS, *_CALLED_OPERATORS, *ELEMENT_TYPES])
            require_rank(tensor, len(tree.args), at)
            return self._read(tensor, [self.term(arg) for arg in tree.args], at)
        if arity is not None:
            terms.located(at, typecheck.require_arity, head, arity, len(tree.args))
        args = [self.term(arg) for arg in tree.args]
        if head in _UNARY:
            return terms.unary(_UNARY[head], args[0], at)
        if head == "?":
            return terms.select(args[0], args[1], args[2], at)
        if head in ("min", "max"):
            return terms.binary(head, args[0], args[1], at)
        return terms.call(head, args, at, self.real)

    def _read(self, tensor: TensorSymbol, subscripts: list[Term], at: int) -> Term:
        require_rank(tensor, len(subscripts), at)
        if tensor.name in self.scalars:
            return terms.scalar(tensor.name, tensor.dtype, at)
        type = typecheck.element(tensor.dtype)
        type = type._replace(weak=tensor.weak, quotient=self.held.get(tensor.name))
        if tensor.name in self.untyped:
            self.untyped_reads.add(tensor.name)
            literal = self.untyped[tensor.name].type
            type = type._replace(weak=literal.weak, number=literal.number)
        return terms.read(tensor.name, type, subscripts, at)


def is_reserved(name: str) -> bool:
    """Whether no tensor may have this name. Later builtins reserve none, so old sources work."""
    if name in BUILTINS:
        return Trait.RESERVED in BUILTINS[name].traits
    return name in _CALLED_OPERATORS


def already_defined(name: Name, hint: str = "") -> Diagnostic:
    return Diagnostic(f"{name.text!r} is already defined{hint}", name.at)


def require_rank(tensor: TensorSymbol, count: int, at: int) -> None:
    terms.located(at, typecheck.require_rank, tensor.name, tensor.rank, count)
