"""Decides whether writing out an unrolled loop gains anything. If not, it only slows LLVM down."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Expr, Load, Var
from tcsched.expr.stmt import For, Store
from tcsched.expr.traverse import walk
from tcsched.loopnest.region import coefficient

MAX_SPANNED = 4  # the longest stride at which loading the whole span beats a gather
_MAX_GUARDED = 64  # iterations of an unrolled loop whose count is known only at run time
MAX_HELD = 40  # vectors of a buffer that may live in registers


@dataclass(frozen=True)
class Unrolling:
    vector_bytes: int
    sizes: Collection[Var]

    def pays(self, loop: For, count: Expr, gone: Collection[Var], facts: Facts) -> bool:
        """`gone` has the variables of the loops around it that were written out."""
        is_guarded = arith.constant(count) is None
        if facts.upper(count) > 1 and any(_gathers(loop, gone, facts, is_guarded=is_guarded)):
            return False
        if not is_guarded:
            return True
        if facts.upper(count) > _MAX_GUARDED:
            return False
        return count.variables.isdisjoint(self.sizes) or self._may_hold(loop, facts)

    def _may_hold(self, loop: For, facts: Facts) -> bool:
        """Copies that each test a dynamic size gain only if they can keep values in registers."""
        lanes = [inner.var for inner in _loops(loop, "vector")]
        room = MAX_HELD * self.vector_bytes
        return any(
            (isinstance(access, Store) and access.reducer)
            or facts.upper(access.buffer.shape[0] * access.buffer.dtype.size) <= room
            for access in walk(loop.body)
            if isinstance(access, Load | Store)
            if isinstance(access, Store) or loop.var in access.variables
            if all(coefficient(access.indices[0], var) in (0, 1) for var in lanes)
        )


def _loops(root: For, kind: str) -> list[For]:
    return [item for item in walk(root) if isinstance(item, For) and item.kind == kind]


def _gathers(loop: For, gone: Collection[Var], facts: Facts, *, is_guarded: bool) -> Iterator[bool]:
    """For each vector access that the loop moves, whether it is a gather or a scatter.

    Beside one of those, the upkeep of a loop and of a sum in memory costs next to nothing.
    Copies that each have a guard cannot be transposed together.
    """
    fixed = {*gone, *(inner.var for inner in _loops(loop, "unrolled"))}
    for vector in _loops(loop, "vector"):
        is_ragged = not facts.value(arith.sub(vector.stop, vector.start)).variables <= fixed
        for access in walk(vector.body):
            if isinstance(access, Load | Store) and loop.var in access.indices[0].variables:
                if (stride := coefficient(access.indices[0], vector.var)) is None:
                    yield is_ragged or _has_symbolic_stride(access.indices[0], vector.var)
                elif isinstance(access, Store):
                    yield is_ragged and stride not in (0, 1)
                else:
                    yield (is_ragged or is_guarded) and stride > MAX_SPANNED


def _has_symbolic_stride(index: Expr, var: Var) -> bool:
    products = (arith.operands("*", atom) for atom in arith.terms_of(index)[0])
    return any(var in factors and len(factors) > 1 for factors in products)
