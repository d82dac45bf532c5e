"""Decides whether writing out an unrolled loop gains anything. If not, it only slows LLVM down."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Expr, Load, Var
from tcsched.expr.stmt import For, Store
from tcsched.expr.traverse import walk

MAX_SPANNED = 4  # the longest stride at which loading the whole span beats a gather
_MAX_GUARDED = 64  # iterations of an unrolled loop whose count is known only at run time
_MAX_TILE = 512  # iterations of a vector loop that is part of a tile


def pays_to_unroll(
    loop: For,
    count: Expr,
    gone: Collection[Var],
    serial: Var | None,
    sizes: Collection[Var],
    facts: Facts,
) -> bool:
    """Of the loops around, `gone` were written out, and `serial` is the innermost that was not."""
    is_guarded = arith.constant(count) is None
    if facts.upper(count) > 1 and any(_gathers(loop, gone, facts, is_guarded=is_guarded)):
        return False
    if is_guarded and facts.upper(count) > _MAX_GUARDED:
        return False
    # A dynamic size gives each tile ragged versions. In those, only a sum's steps are worth copies.
    counts = (facts.value(arith.sub(x.stop, x.start)) for x in _loops(loop, "unrolled", "vector"))
    if all(x.variables.isdisjoint(sizes) or facts.upper(x) > _MAX_TILE for x in counts):
        return True
    return serial is not None and any(
        isinstance(store, Store) and store.reducer and serial not in store.indices[0].variables
        for store in walk(loop.body)
    )


def runs_at_most_once(loop: For, facts: Facts) -> bool:
    """Whether a loop has no second iteration, like that over the last, ragged tile."""
    if loop.kind != "serial" or not loop.start.variables:
        return False
    started = facts.assume(arith.at_least(loop.var, loop.start))
    stops = arith.operands("min", loop.stop)
    return any(started.proves(arith.at_least(loop.var, arith.sub(x, 1))) for x in stops)


def _loops(root: For, *kinds: str) -> list[For]:
    return [item for item in walk(root) if isinstance(item, For) and item.kind in kinds]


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
