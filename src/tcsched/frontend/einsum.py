"""Translates NumPy's `einsum` subscripts into a TC def.

    "ij,jk->ik"   becomes   result(i,k) +=! operand0(i,j) * operand1(j,k)

More than two operands are contracted in pairs, in the order that `numpy.einsum_path` finds.
"""

from __future__ import annotations

import re
import string
import sys
from collections import Counter
from collections.abc import Sequence
from operator import index
from typing import Any

import numpy as np

from tcsched.errors import ArgumentError
from tcsched.expr.types import (
    BOOL,
    ELEMENT_TYPES,
    FLOAT32,
    INT32,
    INT64,
    DType,
    arithmetic_type,
    is_lossless,
)

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in the order of implicit results
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_EXHAUSTIVE = 5  # operands, up to which every order of contraction is tried

Labels = tuple[str, ...]
Operand = tuple[tuple[int, ...], Any]  # a shape, and a type of NumPy or PyTorch
TypeOptions = tuple[Any, Any, Any]  # `dtype=`, the type of `out=`, and `casting=`


def from_sublists(arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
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


def source_for(
    subscripts: str,
    operands: Sequence[Operand],
    types: TypeOptions = (None, None, "safe"),
    transposed: bool = False,
) -> str:
    """The def for operands of these shapes and types. `transposed` reverses its result's axes."""
    shapes = [tuple(shape) for shape, _ in operands]
    dtypes = [element_type(dtype, f"operand {n}") for n, (_, dtype) in enumerate(operands)]
    terms, kept = _parse(subscripts, [len(shape) for shape in shapes])
    kept = kept[::-1] if transposed else kept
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


def element_type(dtype: Any, subject: str) -> DType:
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
    stored = [] if out is None else [element_type(out, "out=")]
    dtype = _promoted([*dtypes, *stored]) if wanted is None else element_type(wanted, "dtype=")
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
