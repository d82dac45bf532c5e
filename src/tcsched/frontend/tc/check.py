"""The checks on a def: its signature, and the type of each tensor that it writes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tcsched.errors import suggestion
from tcsched.expr.reducers import ARITHMETIC, POSITIONS, REDUCERS
from tcsched.expr.types import BOOL, FLOAT32, FLOAT64, INT64, DType, arithmetic_type, promote
from tcsched.frontend import typecheck
from tcsched.frontend.tc import limits, quotients, syntax, terms
from tcsched.frontend.tc.model import Body, Statement, TensorSymbol
from tcsched.frontend.tc.scope import Scope, already_defined, is_reserved, require_rank
from tcsched.frontend.tc.source import Diagnostic
from tcsched.frontend.tc.statements import check_statement
from tcsched.frontend.tc.syntax import Name, Number
from tcsched.frontend.typecheck import ValueType

_STATEMENT_COST = 3  # operations that a statement counts as in a pass that is abandoned


def check(defs: Sequence[syntax.Def]) -> list[Body]:
    names: set[str] = set()
    for tree in defs:
        if tree.name.text in names:
            raise already_defined(tree.name)
        names.add(tree.name.text)
    bodies, spent = [], 0
    for tree in defs:
        settled: dict[str, TensorSymbol] = {}
        body = None
        while body is None:
            checker = _Checker(tree, names, settled, spent)
            body, spent = checker.run(), checker.spent
            spent += 0 if body else _STATEMENT_COST * len(tree.statements)
        bodies.append(body)
    return bodies


class _Checker:
    """One pass over a def.

    A tensor that holds only a literal gets its type from its next statement. If something read it
    before then, the pass puts the type in `settled` and returns None, and `check` starts another.
    """

    def __init__(
        self, tree: syntax.Def, defs: Collection[str], settled: dict[str, TensorSymbol], spent: int
    ) -> None:
        self.tree, self.settled, self.spent = tree, settled, spent
        targets = {statement.target.text for statement in tree.statements}
        targets |= {result.name.text for result in tree.results}
        self.scope = Scope(defs, targets, _real_type(tree))
        self.inputs: dict[str, TensorSymbol] = {}
        self.typed_results: dict[str, TensorSymbol] = {}
        self.size_scalars: set[str] = set()

    def run(self) -> Body | None:
        tree, scope = self.tree, self.scope
        count = len(tree.parameters) + len(tree.results)
        limits.enforce(count, limits.PARAMETERS, "parameters and results", tree.name.at)
        limits.enforce(len(tree.statements), limits.STATEMENTS, "statements", tree.name.at)
        self.spent += sum(len(item.dims) for item in (*tree.parameters, *tree.results))
        self._parameters()
        self._results()
        statements = []
        for assignment in tree.statements:
            statement = self._statement(assignment)
            if statement is None:
                return None
            statements.append(statement)
            self._note_quotient(statement)
        if scope.untyped_reads:
            self.settled |= {name: scope.tensors[name] for name in scope.untyped}
            return None
        for statement in statements:
            _check_store(statement, scope.tensors[statement.target], scope.real)
        results = tuple(result.name.text for result in tree.results)
        for name, at in (result.name for result in tree.results):
            if name not in scope.tensors:
                hint = suggestion(name, sorted({item.target for item in statements} - {*results}))
                raise Diagnostic(f"result {name!r} is never written{hint}", at)
        inputs, sizes = tuple(self.inputs.values()), frozenset(self.size_scalars)
        return Body(tree.name, scope.tensors, inputs, results, sizes, tuple(statements))

    def _require_new_tensor(self, name: Name, rank: int) -> None:
        if is_reserved(name.text):
            raise Diagnostic(
                f"{name.text!r} is a builtin, so a tensor may not have that name", name.at
            )
        if name.text in self.scope.tensors or name.text in self.scope.sizes:
            raise already_defined(name)
        limits.enforce(rank, limits.RANK, f"dimensions in {name.text!r}", name.at)

    def _parameters(self) -> None:
        scope = self.scope
        for name, dtype, dims in self.tree.parameters:
            assert dtype is not None
            for dim in dims:
                if isinstance(dim, Name):
                    if dim.text in scope.tensors:
                        raise already_defined(dim)
                    scope.sizes.add(dim.text)
            self._require_new_tensor(name, len(dims))
            tensor = TensorSymbol(name.text, name.at, dtype, dims)
            self.inputs[name.text] = scope.tensors[name.text] = tensor
            if tensor.is_integer_scalar:
                scope.scalars.add(name.text)

    def _results(self) -> None:
        seen = set()
        for name, dtype, dims in self.tree.results:
            if name.text in self.inputs:
                raise already_defined(name, f"; {_read_only(name)}")
            if name.text in seen:
                raise already_defined(name)
            seen.add(name.text)
            self._require_new_tensor(name, len(dims))
            if dtype is not None:
                declared = tuple(self._result_dim(dim) for dim in dims)
                self.typed_results[name.text] = TensorSymbol(
                    name.text, name.at, dtype, declared, dims
                )

    def _result_dim(self, dim: Name | Number) -> Name | Number | None:
        if isinstance(dim, Number) or dim.text in self.scope.sizes:
            return dim
        if dim.text in self.scope.scalars:
            self.size_scalars.add(dim.text)
            return dim
        if dim.text in self.inputs or dim.text in self.scope.targets:
            raise already_defined(dim, ", and is neither a size nor an integer scalar")
        return None

    def _statement(self, tree: syntax.Assignment) -> Statement | None:
        scope, (name, at) = self.scope, tree.target
        if name in self.inputs:
            raise Diagnostic(_read_only(tree.target), at)
        if name not in scope.tensors:
            self._require_new_tensor(tree.target, len(tree.left))
        known = scope.tensors.get(name) or self.typed_results.get(name)
        if known:
            require_rank(known, len(tree.left), at)
        declared = known.declared if known else (None,) * len(tree.left)
        read_earlier = name in scope.untyped_reads
        scope.built = 0
        statement, roots = check_statement(tree, scope, declared, known.dims if known else ())
        self._account(statement, roots)
        if known is None:
            dtype = _natural_type(statement, scope.real)
            own = TensorSymbol(name, at, dtype, declared, weak=_is_weak(dtype, statement))
            scope.tensors[name] = self.settled.get(name, own)
            if name not in self.settled and _stores_literal(statement):
                scope.untyped[name] = statement.right
        elif name in scope.untyped:
            del scope.untyped[name]
            dtype = _natural_type(statement, scope.real)
            if _stores_literal(statement):
                dtype = promote(dtype, known.dtype) or dtype
            typed = replace(known, dtype=dtype, weak=_is_weak(dtype, statement))
            scope.tensors[name] = self.settled[name] = typed
            if name in scope.untyped_reads:
                scope.untyped_reads.remove(name)
                return None if read_earlier else self._statement(tree)
        else:
            is_weak = known.weak and _is_weak(known.dtype, statement)
            scope.tensors[name] = replace(known, weak=is_weak)
        return statement

    def _note_quotient(self, statement: Statement) -> None:
        """A tensor that holds an integer quotient and no data counts as that quotient."""
        right, held = statement.right, self.scope.held
        if right.type.quotient is None or statement.operator in POSITIONS:
            return
        if all(term.value in held for term in right.walk() if term.op == "read"):
            held[statement.target] = right.type.quotient

    def _account(self, statement: Statement, roots: Sequence[terms.Term]) -> None:
        """Counts the statement against the limit, and notes which scalars act as sizes."""
        self.spent += max(self.scope.built, sum(root.size for root in roots))
        limits.enforce(self.spent, limits.TOTAL_SIZE, "operations in the source", statement.at)
        shaping = [*statement.left, *(item for pair in statement.bounds.values() for item in pair)]
        for root in roots:
            if root.scalars:
                shaping += [term for term in root.walk() if term.op == "read"]
        self.size_scalars.update(*(term.scalars for term in shaping))


def _read_only(name: Name) -> str:
    return f"{name.text!r} is an input and is read-only"


def _stores_literal(statement: Statement) -> bool:
    return statement.right.op == "literal" and statement.operator in ("=", *REDUCERS)


def _real_type(tree: syntax.Def) -> DType:
    """Double if the signature has that and no narrower float, and otherwise float."""
    declared = [item.dtype for item in (*tree.parameters, *tree.results)]
    floats = {dtype for dtype in declared if dtype is not None and dtype.is_float}
    return FLOAT64 if floats == {FLOAT64} else FLOAT32


def _is_weak(dtype: DType, statement: Statement) -> bool:
    """Whether the target is a double only by default: no declared or cast double goes into it."""
    return dtype is FLOAT64 and (statement.right.weak or statement.right.dtype is not FLOAT64)


def _natural_type(statement: Statement, real: DType) -> DType:
    """The type that the statement gives a target that has none."""
    dtype = statement.right.dtype
    if statement.operator in POSITIONS:
        return INT64
    if statement.operator == "logsumexp":
        return dtype if dtype.is_float else real
    return arithmetic_type(dtype) if statement.operator in ARITHMETIC else dtype


def _check_store(statement: Statement, target: TensorSymbol, real: DType) -> None:
    right, dtype = statement.right, _natural_type(statement, real)
    number = right.value if _stores_literal(statement) else None
    if statement.operator in ARITHMETIC:
        # A narrow sum wraps, so it takes a cast; a wide one holds whatever its addends promote to.
        if target.dtype is BOOL:
            number = None
        elif target.dtype.widened.bits >= 32 or right.op == "cast":
            dtype = right.dtype
    stored = ValueType(dtype, weak=_is_weak(dtype, statement), number=number)
    terms.located(statement.at, typecheck.require_storable, stored, target.name, target.dtype)
    becomes = INT64 if statement.operator in POSITIONS else target.dtype
    if division := typecheck.hidden_division(right.type, becomes):
        raise quotients.refusal(division)
