"""`tc.einsum`: NumPy's subscripts, written out as a TC def."""

from __future__ import annotations

import re
import string
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import index
from typing import Any

import numpy as np

from tcsched.driver.training import is_compiling
from tcsched.errors import ArgumentError
from tcsched.expr.types import BOOL, ELEMENT_TYPES, FLOAT32, INT32, INT64, DType, arithmetic_type
from tcsched.op import Op
from tcsched.ops.generated import memoized, operator_for
from tcsched.runtime.arrays.arguments import is_lossless
from tcsched.runtime.arrays.foreign import device_name, host_view, is_tensor

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in the order of implicit results
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_MAX_OPERANDS = 64
_EXHAUSTIVE = 5  # operands, up to which every order of contraction is tried
_ORDERS = ("K", "C", "F", "A")
_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")

Labels = tuple[str, ...]
_Operand = tuple[tuple[int, ...], Any]  # a shape, and a type of NumPy or PyTorch
_Types = tuple[Any, Any, Any]  # `dtype=`, the type of `out=`, and `casting=`


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    casting: str = "safe",
    order: str | None = "K",
    optimize: Any = True,
    **choices: Any,
) -> Any:
    """`numpy.einsum` on any kind of array, as one compiled operator with gradients.

    Operands are contracted in pairs, in a cheap order, whatever `optimize` says. `choices` are
    keywords of an operator's call, such as `target`.
    """
    if isinstance(subscripts, bytes):
        subscripts = subscripts.decode(errors="replace")
    if not isinstance(subscripts, str):
        subscripts, operands = _from_sublists((subscripts, *operands))
    if not 0 < len(operands) <= _MAX_OPERANDS:
        raise ArgumentError(f"einsum takes 1 to {_MAX_OPERANDS} operands, got {len(operands)}")
    if "outputs" in choices:
        raise ArgumentError("einsum writes into out=, not outputs=")
    if order is not None and (not isinstance(order, str) or order.upper() not in _ORDERS):
        raise ArgumentError(f"order= is one of {', '.join(map(repr, _ORDERS))}, not {order!r}")
    if not isinstance(casting, str) or casting not in _CASTINGS:
        raise ArgumentError(f"casting= is one of {', '.join(map(repr, _CASTINGS))}")
    # A column-major result is a row-major one with its dimensions reversed.
    turned = order != "K" and out is None and _wants_columns(order, operands)
    if is_compiling():
        types = dtype, None if out is None else out.dtype, casting
        op = _traced(subscripts, operands, types, turned)
    else:
        described = tuple([_describe(x, f"operand {n}") for n, x in enumerate(operands)])
        wanted = None if dtype is None else _element_type(dtype, "dtype=").label
        stored = None if out is None else _describe(out, "out=")[1]
        op = _operator(subscripts, described, (wanted, stored, casting), turned)
    result = op(*operands, outputs=out, **choices)
    if turned and len(result.shape) > 1:
        return _transposed(result)
    return result[()] if out is None and type(result) is np.ndarray and not result.ndim else result


def _wants_columns(order: str | None, operands: Sequence[Any]) -> bool:
    if order in ("A", "a"):
        return all(_is_column_major(x, f"operand {n}") for n, x in enumerate(operands))
    return order in ("F", "f")


def _is_column_major(value: Any, subject: str) -> bool:
    if isinstance(value, int | float):
        return True
    if is_tensor(array := _array(value, subject)):
        return bool(_transposed(array).is_contiguous())
    return bool((array if isinstance(array, np.ndarray) else array.outline()).flags.f_contiguous)


def _transposed(array: Any) -> Any:
    if is_tensor(array):
        return array.permute(tuple(range(array.ndim))[::-1])
    if hasattr(array, "transpose"):
        return array.transpose()
    return replace(array, shape=array.shape[::-1], strides=array.strides[::-1])  # a DeviceArray


def _traced(subscripts: str, values: Sequence[Any], types: _Types, turned: bool) -> Op:
    """With no order to choose, only broadcasting matters, so the shapes can stay symbolic."""
    from tcsched.torch.constants import constant_op

    operands: list[_Operand] = []
    for value in values:
        if isinstance(value, int | float):
            operands.append(((), "float64" if isinstance(value, float) else "int64"))
        else:
            shape = [index(n) if len(values) > 2 else 1 if n == 1 else 2 for n in value.shape]
            operands.append((tuple(shape), value.dtype))
    return constant_op(_uncached, subscripts, tuple(operands), types, turned)


def _from_sublists(arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The subscripts and operands of the form `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""

    def letter(label: Any) -> str:
        if isinstance(label, bool | np.bool) or not 0 <= index(label) < len(_LETTERS):
            raise TypeError
        return _LETTERS[index(label)]

    def term(labels: Any) -> str:
        try:
            return "".join(["..." if x is ... else letter(x) for x in labels])
        except TypeError:
            raise ArgumentError(
                "einsum takes a string and then the operands, or each operand followed by a list "
                f"of integers from 0 to {len(_LETTERS) - 1}"
            ) from None

    text = ",".join(map(term, arguments[1::2]))
    if len(arguments) % 2:
        return f"{text}->{term(arguments[-1])}", arguments[:-1:2]
    return text, arguments[::2]


def _describe(value: Any, subject: str) -> _Operand:
    array = value if type(value) is np.ndarray else _array(value, subject)
    return array.shape, array.dtype


def _array(value: Any, subject: str) -> Any:
    """An array of NumPy's or PyTorch's, or a DeviceArray."""
    if type(value) is not np.ndarray and not is_tensor(value):
        if device_name(value) != "cpu":
            from tcsched.runtime.cuda.arrays import describe

            value = describe(value)
        else:
            view = host_view(value, subject)
            try:
                value = np.asarray(value) if view is None else view
            except (RuntimeError, TypeError, ValueError) as error:
                raise ArgumentError(f"{subject} is not an array: {error}") from None
    return value


def _uncached(subscripts: str, operands: tuple[_Operand, ...], types: _Types, turned: bool) -> Op:
    return operator_for(source_for(subscripts, operands, types, turned))


_operator = memoized(_uncached)


def source_for(
    subscripts: str,
    operands: Sequence[_Operand],
    types: _Types = (None, None, "safe"),
    turned: bool = False,
) -> str:
    """The def for operands of these shapes and types. If `turned`, its result is transposed."""
    shapes = [tuple(shape) for shape, _ in operands]
    dtypes = [_element_type(dtype, f"operand {n}") for n, (_, dtype) in enumerate(operands)]
    terms, kept = _parse(subscripts, [len(shape) for shape in shapes])
    kept = kept[::-1] if turned else kept
    extents, (dtype, stored) = _extents(terms, shapes), _result_types(dtypes, *types)
    held = dtype if dtype is BOOL else arithmetic_type(dtype)
    parameters, factors = [], []
    for n, (term, shape, own) in enumerate(zip(terms, shapes, dtypes, strict=True)):
        # An extent of 1 is broadcast, so it is always read at 0.
        used = [x if extents[x] == extent else "0" for x, extent in zip(term, shape, strict=True)]
        dims = ["1" if label == "0" else f"size_{label}" for label in used]
        parameters.append(f"{own}({','.join(dims)}) operand{n}")
        read = f"operand{n}({','.join(used)})"
        labels = tuple([label for label in dict.fromkeys(used) if label != "0"])
        if not is_lossless(own.numpy, dtype.numpy):
            read, own = _cast(read, own, dtype), held if dtype is held else own
        factors.append((read if own.widened is held else f"{held}({read})", labels))
    statements: list[str] = []

    def contract(
        name: str, chosen: Sequence[tuple[str, Labels]], wanted: Sequence[str]
    ) -> tuple[str, Labels]:
        present = dict.fromkeys(label for _, labels in chosen for label in labels)
        labels = tuple([label for label in dict.fromkeys(wanted) if label in present])
        assign = "=" if len(labels) == len(present) else "max=!" if held is BOOL else "+=!"
        product = (" && " if held is BOOL else " * ").join(read for read, _ in chosen)
        if assign == "+=!" and held is INT32:  # the cast makes the sum wrap, as NumPy's does
            product = f"{held}({product})"
        statements.append(f"{name}({','.join(labels)}) {assign} {product}")
        return f"{name}({','.join(labels)})", labels

    # What only one operand has is summed first, since a product would repeat that sum.
    counts = Counter(label for _, labels in factors for label in labels) + Counter(kept)
    for n, (read, labels) in enumerate(factors):
        shared = [label for label in labels if counts[label] > 1]
        if len(factors) > 1 and len(shared) < len(labels):
            factors[n] = contract(f"sum{n}", [(read, labels)], shared)
    for n, step in enumerate(_path([labels for _, labels in factors], kept, extents)[:-1]):
        chosen = [factors.pop(position) for position in sorted(step, reverse=True)][::-1]
        later = [label for _, labels in factors for label in labels]
        factors.append(contract(f"partial{n}", chosen, [*kept, *later]))
    if stored is not dtype or (dtype.is_integer and dtype is not held):  # narrow integers wrap
        read, _ = contract("wide", factors, kept)
        factors = [(_cast(f"{dtype}({read})", dtype, stored), kept)]
    contract("result", factors, kept)
    result = f"{stored}({','.join(f'size_{label}' for label in kept)}) result"
    body = "".join(f"    {statement}\n" for statement in statements)
    return f"def einsum({', '.join(parameters)}) -> ({result}) {{\n{body}}}"


def _cast(value: str, source: DType, target: DType) -> str:
    """TC's cast of a float saturates. NumPy's wraps, as that of an integer does."""
    if not (source.is_float and target.is_integer) or target is INT64:
        return f"{target}({value})"
    wrapped = f"{target}(int64({value}))"
    return f"({value} < 0 ? {wrapped} : {target}({value}))" if target.size == 8 else wrapped


def _element_type(dtype: Any, subject: str) -> DType:
    try:
        name = np.dtype(dtype).name
    except (TypeError, ValueError):
        name = str(dtype).removeprefix("torch.")
    if name not in ELEMENT_TYPES:
        raise ArgumentError(f"{subject} must have a type of real numbers, not {name}")
    return ELEMENT_TYPES[name]


def _result_types(
    dtypes: Sequence[DType], wanted: Any, out: Any, casting: Any
) -> tuple[DType, DType]:
    """The type of the arithmetic, and that of the result."""
    stored = [] if out is None else [_element_type(out, "out=")]
    dtype = _promoted([*dtypes, *stored]) if wanted is None else _element_type(wanted, "dtype=")
    casts = [(f"operand {n}", own, dtype) for n, own in enumerate(dtypes)]
    for subject, source, target in casts + [("the result", dtype, x) for x in stored]:
        if not np.can_cast(source.numpy, target.numpy, casting):
            raise ArgumentError(
                f"casting={casting!r} cannot make {subject} {target.label} from {source.label}"
            )
    return dtype, stored[0] if stored else dtype


def _promoted(dtypes: Sequence[DType]) -> DType:
    try:
        return ELEMENT_TYPES[np.result_type(*[dtype.numpy for dtype in dtypes]).name]
    except np.exceptions.DTypePromotionError:  # bfloat16 with half, or with a wide integer
        return _promoted([*(dtype.widened for dtype in dtypes), FLOAT32])


def _parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The labels of each operand and of the result. Those of `...` count from its right end."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(ranks):
        raise ArgumentError(f"{subscripts!r} has {len(texts)} terms for {len(ranks)} operands")

    def parts(text: str) -> tuple[str, str | None, str]:
        if not (match := _TERM.fullmatch(text)):
            raise ArgumentError(f"the term {text!r} may have only letters and one '...'")
        return match[1], match[2], match[3]

    def dots(count: int) -> list[str]:
        return [f"dot{n}" for n in reversed(range(count))]

    terms, widest = [], 0
    for position, (text, rank) in enumerate(zip(texts, ranks, strict=True)):
        before, ellipsis, after = parts(text)
        hidden = rank - len(before + after)
        if hidden < 0 or (hidden and not ellipsis):
            raise ArgumentError(f"operand {position} has rank {rank}, which does not fit {text!r}")
        terms.append((*before, *dots(hidden), *after))
        widest = max(widest, hidden)
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        return terms, (*dots(widest), *(label for label in _LETTERS if counts[label] == 1))
    before, ellipsis, after = parts(right)
    if widest and not ellipsis:
        raise ArgumentError(f"the result {right!r} needs '...' for the operands' other dimensions")
    for label, count in Counter(before + after).items():
        if count > 1 or label not in counts:
            fault = "appears twice" if count > 1 else "is in no operand"
            raise ArgumentError(f"the result's subscript {label!r} {fault}")
    return terms, (*before, *dots(widest), *after)


def _extents(terms: Sequence[Labels], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    extents: dict[str, int] = {}
    owners: dict[str, int] = {}
    for position, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        own: dict[str, int] = {}
        for label, extent in zip(term, shape, strict=True):
            known, owner = own.setdefault(label, extent), position
            if known == extent and extents.get(label, 1) == 1:
                extents[label], owners[label] = extent, position
            elif known == extent != 1:
                known, owner = extents[label], owners[label]
            if known != extent:
                subject = f"subscript {label!r}" if len(label) == 1 else "a dimension of '...'"
                raise ArgumentError(
                    f"{subject} is {known} in operand {owner} but {extent} in operand {position}"
                )
    if len(extents) > len(_LETTERS):
        raise ArgumentError(f"einsum takes at most {len(_LETTERS)} different subscripts")
    return extents


def _path(terms: Sequence[Labels], kept: Labels, extents: dict[str, int]) -> list[Sequence[int]]:
    """The positions to contract at each step. Each step's result goes to the end of the list."""
    if len(terms) <= 2:
        return [range(len(terms))]
    letters = dict(zip(extents, _LETTERS, strict=False))
    *left, right = ("".join(letters[label] for label in term) for term in (*terms, kept))
    shapes = [np.broadcast_to(False, [max(extents[x], 1) for x in term]) for term in terms]
    search = "optimal" if len(terms) <= _EXHAUSTIVE else "greedy", sys.maxsize
    path = np.einsum_path(f"{','.join(left)}->{right}", *shapes, optimize=search)[0]
    return list(path[1:])
