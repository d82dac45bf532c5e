"""Keeps a NaN out of the gradient of an element that no result uses.

    before:  dX(i) = strong_div(G(i), X(i))
    after:   dX(i) = q == q ? q : (G(i) != 0 || X(i) != X(i) ? strong_div(G(i), X(i)) : 0)

Here q is the plain `G(i) / X(i)`, so the rest runs only where that is NaN. The guard is left out
where it would cost a product its tiles, or make the next derivative too large.
"""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from tcsched.autodiff.chain import or_zero
from tcsched.autodiff.gather import is_total
from tcsched.autodiff.zeros import Risk, weakened
from tcsched.expr import arith
from tcsched.expr.arith import TRUE
from tcsched.expr.formula import Formula
from tcsched.expr.limits import MAX_OPERATIONS
from tcsched.expr.nodes import Binary, Buffer, Call, Cast, Const, Expr, Load, Select
from tcsched.expr.speculation import has_rare_arm, unless_nan
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import loads, walk

# Operations in a value that is written out three times. The next derivative needs room to grow.
_MAX_SPECULATED = MAX_OPERATIONS // 10
_MAX_SHORT = 100  # in a value whose test for NaN is differentiated along with it


class ReadSite(NamedTuple):
    """A read in a forward statement. `seed` reads the cotangent of the statement's target."""

    stage: Stage
    read: Load
    seed: Load
    risk: Risk  # of the read's cotangent
    all_used: bool  # or else a zero seed may mean that a branch was not chosen


def guarded(site: ReadSite, value: Expr, inputs: Container[Buffer]) -> Expr:
    """The read's cotangent, given the chain rule's `value` with its strong zeros."""
    if loads(value) == loads(site.seed):
        return value
    plain, stage = weakened(value), site.stage
    is_sum_of_products = stage.reducer is not None and is_total(plain)
    is_matrix_product = _factors(stage.value) == 2  # which must keep a GPU's matrix instructions
    is_exempt = site.risk < Risk.STEEP or is_matrix_product
    if is_sum_of_products and is_exempt and _is_tiled(site, plain):
        return plain
    keeps_nan = TRUE if is_sum_of_products else _keeps_nan(site, value, inputs)
    is_kept = arith.binary("||", arith.compare("==", value, value), keeps_nan)
    if plain != value:
        # The limit at a pole counts even where the seed is zero.
        has_limit = keeps_nan != TRUE and any(map(has_rare_arm, walk(value)))
        counts = is_kept if has_limit else keeps_nan
        speculated = unless_nan(plain, lambda _: or_zero(value, counts))
        if speculated.bulk.operations <= _MAX_SPECULATED:
            return speculated
    is_costly = site.all_used and (plain != value or value.bulk.operations > _MAX_SHORT)
    return value if keeps_nan == TRUE or is_costly else or_zero(value, is_kept)


def _keeps_nan(site: ReadSite, value: Expr, inputs: Container[Buffer]) -> Expr:
    """When a NaN stays. A zero seed contributes nothing, even if the derivative is NaN.

    Where no branch has left the element out, a NaN in an input still shows.
    """
    is_used = (Formula(site.seed) != 0).expr
    if not site.all_used:
        return is_used
    given = [arith.widen(x) for x in _always_read(value) if x.buffer in inputs]
    only_inputs = all(x.buffer in inputs for x in loads(site.stage.value))
    if site.risk is Risk.NONE or (only_inputs and not given):
        return TRUE
    return arith.any_of([is_used, *[arith.compare("!=", x, x) for x in given]])


def _always_read(root: Expr) -> list[Load]:
    found, stack = dict[Expr, None](), [root]
    while stack:
        if (expr := stack.pop()) not in found and expr.dtype.is_float:
            found[expr] = None
            if not isinstance(expr, Load | Select):
                stack += [child for child in expr.children() if isinstance(child, Expr)]
    return [expr for expr in found if isinstance(expr, Load)]


def _spans(read: Load, stage: Stage) -> bool:
    """Whether each point of the statement reads an element of its own."""
    axes = {axis.var for axis in stage.axes if axis.extent != arith.ONE}
    return axes <= read.variables and len(axes) <= sum(bool(i.variables) for i in read.indices)


def _is_tiled(site: ReadSite, value: Expr) -> bool:
    """Whether every element serves many terms, so that arithmetic and not memory sets the pace."""
    return not any(_spans(read, site.stage) for read in (site.read, *loads(value)))


def _factors(value: Expr) -> int | None:
    """How many reads, padded or not, a value multiplies; None if it does anything else."""
    match value:
        case Load() | Const():
            return int(isinstance(value, Load))
        case Cast(_, inner) | Select(_, inner, Const()) | Select(_, Const(), inner):
            return _factors(inner)
        case Binary("*", left, right) | Call("strong_mul", (left, right)) if left != right:
            counts = [count for count in map(_factors, (left, right)) if count is not None]
            return sum(counts) if len(counts) == 2 else None
    return None
