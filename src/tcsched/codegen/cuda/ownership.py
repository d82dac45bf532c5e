"""Privatization: finds the buffers in which each element is only ever touched by one thread.

They need no barrier, and those of a block can live in registers. The test is that thread indices
are the same digits of the subscripts in every access, and that nothing else carries into them.

Before `privatize`:
    shared float T#1[32];  // strides 1
    ...
      T#1[threadIdx_x] = X[b, threadIdx_x];
After:
    float T#1[1];
    ...
      T#1[0] = X[b, threadIdx_x];
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tcsched.codegen.cuda.nodes import THREADS, Fold, Shape, ThreadAccess
from tcsched.expr import arith
from tcsched.expr.nodes import Affine, Binary, Buffer, Const, Expr, Load, Var
from tcsched.expr.stmt import Stmt
from tcsched.expr.traverse import walk
from tcsched.lower.traverse import assigned, map_accesses, map_statements

Table = NDArray[np.int64]
_OPERATORS: dict[str, Any] = {
    "/": np.floor_divide,
    "%": np.mod,
    "*": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def thread_indices(block: Shape) -> dict[Expr, Table]:
    """Each axis's index for each thread, in the order in which threads fill warps."""
    z, y, x = np.indices(block[::-1]).reshape(3, -1)
    return dict(zip(THREADS, (x, y, z), strict=True))


def tabulate(index: Expr, threads: dict[Expr, Table]) -> Table:
    """An index for each thread. Whatever else it depends on counts as 0."""
    zeros = np.zeros_like(threads[THREADS[0]])
    match index:
        case Const(value):
            return zeros + int(value)
        case Var():
            return threads.get(index, zeros)
        case Affine(atoms, coefs, offset):
            terms = (c * tabulate(a, threads) for a, c in zip(atoms, coefs, strict=True))
            return sum(terms, zeros + offset)
        case Binary(op, left, right):
            with np.errstate(divide="ignore"):
                return np.asarray(_OPERATORS[op](tabulate(left, threads), tabulate(right, threads)))
    return zeros


@dataclass(frozen=True)
class Digit:
    """`weight * atom`, with 0 <= atom < count, is a term of subscript `dim`."""

    dim: int
    atom: Expr
    weight: int
    count: int

    def split(self, index: Expr) -> tuple[Expr, Expr]:
        """What is above this digit, in units of its whole span, and what is below."""
        span = self.weight * self.count
        terms, offset = arith.terms_of(arith.sub(index, arith.mul(self.atom, self.weight)))
        high = {atom: coef // span for atom, coef in terms.items() if coef % span == 0}
        low = {atom: coef for atom, coef in terms.items() if coef % span}
        return arith.from_terms(high, offset // span), arith.from_terms(low, offset % span)


def _is_plain(index: Expr) -> bool:
    return all(isinstance(part, Var | Const | Affine | Binary) for part in walk(index))


def _thread_terms(element: Load) -> set[tuple[int, Expr, int]]:
    return {
        (dim, atom, coef)
        for dim, index in enumerate(element.indices)
        for atom, coef in arith.terms_of(index)[0].items()
        if not atom.variables.isdisjoint(THREADS)
    }


def digits_of(uses: Sequence[ThreadAccess], block: Shape) -> list[Digit] | None:
    """The digits that tell whose element an access names, highest first; None if it is shared."""
    threads = thread_indices(block)
    terms = _thread_terms(uses[0].element)
    if any(_thread_terms(use.element) != terms or use.span > 1 for use in uses):
        return None
    if not all(a.variables <= set(THREADS) and _is_plain(a) and c > 0 for _, a, c in terms):
        return None
    runs = np.ones_like(threads[THREADS[0]], dtype=bool)
    for thread in THREADS:
        runs &= threads[thread] <= max(_last(use, thread) for use in uses)
    tables = {atom: tabulate(atom, threads)[runs] for _, atom, _ in terms}
    owners = set(zip(*(table.tolist() for table in tables.values()), strict=True)) or {()}
    if len(owners) < runs.sum() or any(table.min() < 0 for table in tables.values()):
        return None
    digits = [Digit(dim, atom, coef, int(tables[atom].max()) + 1) for dim, atom, coef in terms]
    digits.sort(key=lambda digit: (-digit.weight, digit.dim, str(digit.atom)))
    for use in uses:
        indices = list(use.element.indices)
        for digit in digits:
            high, low = digit.split(indices[digit.dim])
            fits = use.facts.lower(low) >= 0 and use.facts.upper(low) < digit.weight
            if not fits or not high.variables.isdisjoint(THREADS):
                return None
            indices[digit.dim] = arith.add(arith.mul(high, digit.weight), low)
    return digits


def _last(use: ThreadAccess, thread: Var) -> int:
    """The greatest index along an axis of a thread that makes the access."""
    return max(int(use.facts.upper(thread)), 0)


def _share(buffer: Buffer, digits: Sequence[Digit]) -> Buffer:
    """One thread's share of a buffer."""
    shape = list(buffer.shape)
    for digit in digits:
        above = arith.ceil_div(shape[digit.dim], digit.weight * digit.count)
        shape[digit.dim] = arith.minimum(arith.mul(above, digit.weight), shape[digit.dim])
    return Buffer(buffer.name, buffer.dtype, shape)


def privatized(stmt: Stmt, digits: Mapping[Buffer, list[Digit]]) -> tuple[Stmt, list[Buffer]]:
    """`stmt` with a thread's own share in place of each of these buffers, and the shares."""
    shares = {buffer: _share(buffer, own) for buffer, own in digits.items()}

    def in_share(element: Load) -> Load | None:
        if element.buffer not in shares:
            return None
        indices = list(element.indices)
        for digit in digits[element.buffer]:
            high, low = digit.split(indices[digit.dim])
            indices[digit.dim] = arith.add(arith.mul(high, digit.weight), low)
        return Load(shares[element.buffer], tuple(indices))

    def without_atomics(item: Stmt) -> Stmt:
        if isinstance(item, Fold) and item.target.buffer in shares.values():
            return assigned(item.target, item.value, item.reducer)
        return map_statements(item, without_atomics)

    return without_atomics(map_accesses(stmt, in_share)) if shares else stmt, [*shares.values()]
