"""Expressions and buffers: immutable data, compared by structure.

Nodes have no operators. Passes build expressions with `arith`, which keeps index arithmetic in one
canonical form.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import wraps
from operator import attrgetter, index
from typing import Any, ClassVar, NamedTuple, SupportsIndex, TypeVar, dataclass_transform
from weakref import WeakValueDictionary

from tcsched.errors import SourceError
from tcsched.expr import printer
from tcsched.expr.printer import ATOM, BINDING, COMPARE, CONDITIONAL, SUM, UNARY, Printer, Spelling
from tcsched.expr.types import BOOL, INDEX, DType, as_dtype

_T = TypeVar("_T", bound="Node")
_R = TypeVar("_R")
_NOTHING: frozenset[Var] = frozenset()
_set = object.__setattr__


class Bulk(NamedTuple):
    """The size of a node. `operations` counts a shared part at each use."""

    depth: int
    operations: int


class Node:
    """The base of all IR. Equality is by structure; what follows from it is cached."""

    __slots__ = ("_bulk", "_children", "_hash", "_memo", "_variables")
    __match_args__: ClassVar[tuple[str, ...]] = ()
    _key: ClassVar[attrgetter[Any]]
    _values: ClassVar[attrgetter[Any]]
    _bulk: Bulk
    _hash: int
    _children: tuple[Node, ...]
    _memo: dict[Any, Any]
    _variables: frozenset[Var]

    def __eq__(self, other: object) -> bool:
        return self is other or (
            type(other) is type(self)
            and hash(self) == hash(other)
            and self._key(self) == self._key(other)
        )

    def __hash__(self) -> int:
        try:
            return self._hash
        except AttributeError:
            _set(self, "_hash", found := hash(self._key(self)))
            return found

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields()  # a cached hash is wrong in another process

    def __repr__(self) -> str:
        return structure(self)

    def fields(self) -> tuple[Any, ...]:
        values: tuple[Any, ...] = self._values(self)
        return values if len(self.__match_args__) > 1 else (values,)

    def children(self) -> tuple[Node, ...]:
        try:
            return self._children
        except AttributeError:
            found: list[Node] = []
            for value in self.fields():
                if isinstance(value, Node):
                    found.append(value)
                elif type(value) is tuple and value and isinstance(value[0], Node):
                    found += value
            _set(self, "_children", children := tuple(found))
            return children

    @property
    def variables(self) -> frozenset[Var]:
        """Every variable that occurs in this node, bound or free, outside a buffer's shape."""
        try:
            return self._variables
        except AttributeError:
            found = frozenset([self]) if isinstance(self, Var) else _NOTHING
            for child in self.children():
                if type(child) is not Buffer and not (more := child.variables) <= found:
                    found = found | more if found else more
            _set(self, "_variables", found)
            return found

    @property
    def bulk(self) -> Bulk:
        pending = [self]  # it may be too deep to recurse on
        while not hasattr(self, "_bulk"):
            parts = [part for part in pending[-1].children() if type(part) is not Buffer]
            if waiting := [part for part in parts if not hasattr(part, "_bulk")]:
                pending += waiting
            else:
                depths, counts = zip((0, 0), *[part._bulk for part in parts], strict=True)
                _set(pending.pop(), "_bulk", Bulk(1 + max(depths), 1 + sum(counts)))
        return self._bulk


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def node(cls: type[_T]) -> type[_T]:
    """Declares an IR node."""
    init = "__init__" not in vars(cls)
    made = dataclass(frozen=True, slots=True, eq=False, repr=False, init=init)(cls)
    made._values = attrgetter(*made.__match_args__)
    if "_key" not in vars(made):
        made._key = attrgetter(*[x.name for x in fields(made) if x.compare])  # type: ignore[arg-type]
    return made


def assign(target: Node, **values: Any) -> None:
    """Sets the fields of a node from inside its own constructor."""
    for name, value in values.items():
        _set(target, name, value)


def structure(value: Any) -> str:
    """Every field, written out: a key that orders nodes alike in all processes."""
    if isinstance(value, Node):
        fields = map("{}={}".format, value.__match_args__, map(structure, value.fields()))
        return f"{type(value).__qualname__}({', '.join(fields)})"
    if type(value) is tuple:
        return f"({', '.join(map(structure, value))}{',' * (len(value) == 1)})"
    return repr(value)


def memo(function: Callable[[_T], _R]) -> Callable[[_T], _R]:
    """Keeps a function's result on its node, so that asking again hashes and compares nothing."""

    @wraps(function)
    def remembered(item: _T) -> _R:
        try:
            return item._memo[function]  # type: ignore[no-any-return]
        except (AttributeError, KeyError):
            pass
        found = function(item)
        _set(item, "_memo", getattr(item, "_memo", {}) | {function: found})
        return found

    return remembered


class Expr(Node):
    """A typed value. The operands of an operation already have one type: casts are explicit."""

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    def spell(self, out: Printer) -> Spelling:
        raise NotImplementedError

    def __str__(self) -> str:
        return Printer({}).text(self)

    def __repr__(self) -> str:
        return Printer({var.name: var.name for var in self.variables}).text(self)

    def __bool__(self) -> bool:
        if not (isinstance(self, Const) and self.type is BOOL):
            raise TypeError(f"'{self}' has no truth value")
        return bool(self.value)

    def __int__(self) -> int:
        if not isinstance(self, Const):
            raise TypeError(f"'{self}' is not a constant")
        return int(self.value)


@node
class Const(Expr):
    """A literal: a Python bool, int or float that `type` holds exactly."""

    value: Any
    type: DType = INDEX
    _key = attrgetter("_identity", "type")

    @property
    def _identity(self) -> Any:
        return self.value.hex() if self.type.is_float else self.value  # NaN is NaN, -0.0 is not 0.0

    def __index__(self) -> int:
        return index(self.value)

    @property
    def dtype(self) -> DType:
        return self.type

    def spell(self, out: Printer) -> Spelling:
        return printer.literal(self.value, self.type), UNARY if self.value < 0 else ATOM


class _Weak(Expr):
    __slots__ = ("__weakref__",)


@node
class Var(_Weak):
    """A symbolic size or a loop variable. Two with one name are the same variable."""

    name: str
    dtype = INDEX

    # There is one object for each name in use, because these are the keys of the busiest tables.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __new__(cls, name: str) -> Var:
        if (var := _VARIABLES.get(name)) is None:
            var = object.__new__(cls)
            _set(var, "name", name)
            with _naming:  # a weak table's setdefault is not atomic
                var = _VARIABLES.setdefault(name, var)
        return var

    def __init__(self, name: str) -> None:
        pass

    def spell(self, out: Printer) -> Spelling:
        return out.variable(self.name), ATOM


_VARIABLES = WeakValueDictionary[str, Var]()
_naming = threading.RLock()


def _renew_lock() -> None:
    global _naming
    _naming = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)  # its owner may not be in the child


@node
class Affine(Expr):
    """The index `sum(coefs[i] * atoms[i]) + offset`. No atom is a constant or another Affine."""

    atoms: tuple[Expr, ...]
    coefs: tuple[int, ...]
    offset: int
    dtype = INDEX

    def spell(self, out: Printer) -> Spelling:
        return out.sum(zip(self.atoms, self.coefs, strict=True), self.offset)


@node
class Binary(Expr):
    """`+ - * / % min max`, with TC's meaning, or the lazy `&&` and `||`."""

    op: str
    left: Expr
    right: Expr

    @property
    def dtype(self) -> DType:
        return self.right.dtype

    def spell(self, out: Printer) -> Spelling:
        if (own := BINDING.get(self.op)) is None:
            return out.call(self.op, self.left, self.right)
        return f"{out.text(self.left, own)} {self.op} {out.text(self.right, own + 1)}", own


@node
class Compare(Expr):
    """`< <= > >= == !=`. Between indices it is always `x >= 0`, `x == 0` or `x != 0`."""

    op: str
    left: Expr
    right: Expr
    dtype = BOOL

    def spell(self, out: Printer) -> Spelling:
        op, left, right = self.balanced()
        return f"{out.text(left, SUM)} {op} {out.text(right, SUM)}", COMPARE

    def balanced(self) -> tuple[str, Expr, Expr]:
        """As a person would write it: `i < N` for `N - i - 1 >= 0`. Loop variables go left."""
        op, difference = self.op, self.left
        if not isinstance(difference, Affine):
            return op, difference, self.right
        terms = dict(zip(difference.atoms, difference.coefs, strict=True))
        left = {x: n for x, n in terms.items() if any("." in var.name for var in x.variables)}
        left = left or {x: n for x, n in terms.items() if n < 0} or terms
        sign, offset = 1 if max(left.values()) > 0 else -1, difference.offset
        if sign < 0 and op == ">=":
            op, offset = "<", offset + 1
        right = {x: -sign * n for x, n in terms.items() if x not in left}
        return op, _sum({x: sign * n for x, n in left.items()}, 0), _sum(right, -sign * offset)


def _sum(terms: dict[Expr, int], offset: int) -> Expr:
    """An index from terms that are already in canonical order."""
    if not offset and [*terms.values()] == [1]:
        return next(iter(terms))
    return Affine(tuple(terms), tuple(terms.values()), offset) if terms else Const(offset)


@node
class Unary(Expr):
    """`-`, `abs` or `!`."""

    op: str
    value: Expr

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def spell(self, out: Printer) -> Spelling:
        if self.op == "abs":
            return out.call(self.op, self.value)
        return self.op + out.text(self.value, ATOM), UNARY


@node
class Select(Expr):
    """`condition ? then : otherwise`. The branch that is not chosen reads and raises nothing."""

    condition: Expr
    then: Expr
    otherwise: Expr

    @property
    def dtype(self) -> DType:
        return self.then.dtype

    def spell(self, out: Printer) -> Spelling:
        parts = out.text(self.condition, 1), out.text(self.then, 1), out.text(self.otherwise)
        return "{} ? {} : {}".format(*parts), CONDITIONAL


@node
class Cast(Expr):
    """A conversion. Integers wrap; a float is truncated and saturates, and NaN gives 0.

    A 16-bit float is made from a float or a double, by one rounding, and converts only to float.
    """

    type: DType
    value: Expr

    @property
    def dtype(self) -> DType:
        return self.type

    def spell(self, out: Printer) -> Spelling:
        return self.value.spell(out) if self.type is INDEX else out.call(self.type, self.value)


@node
class Call(Expr):
    """A function that `builtins` names. Its arguments and its result have one float type."""

    name: str
    args: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return self.args[0].dtype

    def spell(self, out: Printer) -> Spelling:
        return out.call(self.name, *self.args)


@node
class Checked(Expr):
    """`index`, or an IndexError that names `tensor` unless 0 <= index < extent.

    With `overflow` it guards a value that is stored in `tensor`, and raises an OverflowError with
    that message instead.
    """

    index: Expr
    extent: Expr
    tensor: str
    overflow: str = ""
    dtype = INDEX

    def spell(self, out: Printer) -> Spelling:
        return out.call("checked", self.index)


@node
class Load(Expr):
    """The element of `buffer` at `indices`."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def spell(self, out: Printer) -> Spelling:
        return out.element(self.buffer.name, self.indices), ATOM


def as_index(value: Expr | SupportsIndex) -> Expr:
    """An integer, or an integer expression, as an index."""
    if not isinstance(value, Expr):
        return Const(index(value))
    if value.dtype is INDEX:
        return value
    assert value.dtype.is_integer, f"{value.dtype} as an index"
    return Const(value.value) if isinstance(value, Const) else Cast(INDEX, value)


@node
class Buffer(Node):
    """A named array.

    `strides` count elements; None means row-major. They affect addresses, never meaning.
    """

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...] | None

    def __init__(
        self,
        name: str,
        dtype: Any,
        shape: Sequence[Expr | int],
        strides: Sequence[Expr | int] | None = None,
    ) -> None:
        extents = tuple(map(as_index, shape))
        if any(isinstance(extent, Const) and extent.value < 0 for extent in extents):
            raise SourceError(f"the shape of {name!r} has a negative extent")
        steps = None if strides is None else tuple(map(as_index, strides))
        assign(self, name=name, dtype=as_dtype(dtype), shape=extents, strides=steps)

    def declaration(self, out: Printer) -> str:
        return f"{self.dtype} {out.element(self.name, self.shape)}"

    def __str__(self) -> str:
        return self.declaration(Printer({}))

    def __repr__(self) -> str:
        return f"<Buffer {self}>"
