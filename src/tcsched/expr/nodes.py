"""Expressions and buffers: immutable data, compared by structure.

Passes build expressions with `arith`, which keeps index arithmetic in one canonical form.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import wraps
from operator import attrgetter, index
from typing import Any, ClassVar, TypeVar, dataclass_transform
from weakref import WeakValueDictionary

import numpy as np

from tcsched.errors import SourceError
from tcsched.expr.types import BOOL, INDEX, DType, as_dtype

_T = TypeVar("_T", bound="Node")
_R = TypeVar("_R")
_NOTHING: frozenset[Var] = frozenset()
_set = object.__setattr__


class Node:
    """The base of all IR. Equality is by structure; what follows from it is cached."""

    __slots__ = ("_children", "_hash", "_memo", "_variables")
    __match_args__: ClassVar[tuple[str, ...]] = ()
    _key: ClassVar[attrgetter[Any]]
    _values: ClassVar[attrgetter[Any]]
    is_link: ClassVar[bool] = False  # whether its last child may start a long chain of its kind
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

    def __str__(self) -> str:
        from tcsched.expr.printer import show

        return show(self)

    def __repr__(self) -> str:
        from tcsched.expr.printer import represent

        return represent(self)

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


def fresh(original: _T) -> _T:
    """An equal node that remembers nothing of how it was written."""
    return type(original)(*original.fields())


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


def _operator(op: str, *, swapped: bool = False) -> Any:
    def method(self: Operators, other: Any) -> Expr:
        from tcsched.expr.sugar import operate

        return operate(op, other, self) if swapped else operate(op, self, other)

    return method


class Operators:
    """Python's operators, with TC's promotion. `==` is not among them: it compares structure."""

    __slots__ = ()
    __array_ufunc__ = None  # so that `np.float32(2) * x` comes to `__rmul__`

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", swapped=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", swapped=True)
    __pow__, __rpow__ = _operator("**"), _operator("**", swapped=True)
    __and__, __rand__ = _operator("&&"), _operator("&&", swapped=True)
    __or__, __ror__ = _operator("||"), _operator("||", swapped=True)
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")

    def _unary(self, op: str) -> Expr:
        from tcsched.expr.sugar import operate_unary

        return operate_unary(op, self)

    def __neg__(self) -> Expr:
        return self._unary("-")

    def __pos__(self) -> Expr:
        return self._unary("+")

    def __invert__(self) -> Expr:
        return self._unary("!")

    def __abs__(self) -> Expr:
        return self._unary("abs")


class Expr(Operators, Node):
    """A typed value. The operands of an operation already have one type: casts are explicit."""

    # `_bulk` belongs to `limits`, `_double` to `sugar`, `_quotient` to `quotients`, and the last
    # two to `magnitudes`. None of them takes part in equality.
    __slots__ = ("_bulk", "_double", "_quotient", "_unwrapped", "_wraps")

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    def __bool__(self) -> bool:
        if isinstance(self, Const) and self.type is BOOL:
            return bool(self.value)  # as from `shape[0] == 3`, or from a look-up by `i + 1`
        raise SourceError(
            f"'{self}' has no truth value until the kernel runs; use tc.where, tc.minimum, "
            "tc.maximum, & and | in place of if, min, max, and, or"
        )

    def __int__(self) -> int:
        if not isinstance(self, Const):
            raise TypeError(f"'{self}' is not a constant")
        return int(self.value)

    def __float__(self) -> float:
        if not isinstance(self, Const):
            raise SourceError(f"'{self}' has no value until the kernel runs; use tc.math, tc.cast")
        return float(self.value)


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


class _Weak(Expr):
    __slots__ = ("__weakref__",)


@node
class Var(_Weak):
    """A symbolic size or a loop variable. Two with one name are the same variable."""

    name: str

    # There is one object for each name in use, because these are the keys of the busiest tables.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __new__(cls, name: str) -> Var:
        if not isinstance(name, str):
            raise SourceError(f"the name of a Var must be a str, not {type(name).__name__}")
        if (var := _VARIABLES.get(name)) is None:
            var = object.__new__(cls)
            _set(var, "name", name)
            with _naming:  # a weak table's setdefault is not atomic
                var = _VARIABLES.setdefault(name, var)
        return var

    def __init__(self, name: str) -> None:
        pass

    @property
    def dtype(self) -> DType:
        return INDEX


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

    @property
    def dtype(self) -> DType:
        return INDEX


@node
class Binary(Expr):
    """`+ - * / % min max`, with TC's meaning, or the lazy `&&` and `||`."""

    op: str
    left: Expr
    right: Expr

    @property
    def dtype(self) -> DType:
        return self.right.dtype


@node
class Compare(Expr):
    """`< <= > >= == !=`. Between indices it is always `x >= 0`, `x == 0` or `x != 0`."""

    op: str
    left: Expr
    right: Expr

    @property
    def dtype(self) -> DType:
        return BOOL


@node
class Unary(Expr):
    """`-`, `abs` or `!`."""

    op: str
    value: Expr

    @property
    def dtype(self) -> DType:
        return self.value.dtype


@node
class Select(Expr):
    """`condition ? then : otherwise`. The branch that is not chosen reads and raises nothing."""

    condition: Expr
    then: Expr
    otherwise: Expr

    @property
    def dtype(self) -> DType:
        return self.then.dtype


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


@node
class Call(Expr):
    """A function that `builtins` names. Its arguments and its result have one float type."""

    name: str
    args: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return self.args[0].dtype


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

    @property
    def dtype(self) -> DType:
        return INDEX


@node
class Load(Expr):
    buffer: Buffer
    indices: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


def as_index(value: Any, what: str = "an index") -> Expr:
    """An integer, or an integer expression, as an index."""
    if hasattr(value, "_quotient"):
        value = value._quotient.plain
    if isinstance(value, Expr) and value.dtype is INDEX:
        return value
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return Const(int(value))
    if isinstance(value, Expr) and value.dtype.is_integer:
        return Const(value.value) if isinstance(value, Const) else Cast(INDEX, value)
    found = value.dtype if isinstance(value, Expr) else type(value).__name__
    raise SourceError(f"{what} must be an integer, not {found}")


@node
class Buffer(Node):
    """A named array. `buffer[i, j]` reads an element.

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
        if not isinstance(name, str):
            raise SourceError(f"the name of a Buffer must be a str, not {type(name).__name__}")
        for what, given in ("shape", shape), ("strides", () if strides is None else strides):
            if not isinstance(given, tuple | list):
                raise SourceError(f"the {what} of {name!r} must be a tuple, not {given}")
        extents = tuple(as_index(extent, f"an extent of {name!r}") for extent in shape)
        if any(isinstance(extent, Const) and extent.value < 0 for extent in extents):
            raise SourceError(f"the shape of {name!r} has a negative extent")
        if strides is not None and len(strides) != len(shape):
            raise SourceError(f"{name!r} has {len(shape)} dimensions but {len(strides)} strides")
        steps = None if strides is None else tuple(as_index(step, "a stride") for step in strides)
        assign(self, name=name, dtype=as_dtype(dtype), shape=extents, strides=steps)

    def __getitem__(self, subscripts: Any) -> Expr:
        read = Load(self, self.subscripts(subscripts))
        return Cast(self.dtype.widened, read) if self.dtype.is_short_float else read

    def __iter__(self) -> Iterator[Expr]:
        raise TypeError(f"{self.name!r} is symbolic and cannot be iterated")  # or it never ends

    def subscripts(self, given: Any) -> tuple[Expr, ...]:
        """One subscript or a sequence of them, as one index for each dimension."""
        items = given if isinstance(given, tuple | list) else (given,)
        if len(items) != len(self.shape):
            raise SourceError(
                f"{self.name!r} has {len(self.shape)} dimensions "
                f"but is given {len(items)} subscripts"
            )
        return tuple(as_index(item, f"subscript of {self.name!r}") for item in items)
