"""Tensorization: gives a sum of products to a dot or matrix instruction.

    for m < 16, n < 8, k < 16: C(m, n) += ...
    for lane < 32 on threadIdx.x, m_outer < 2, n_inner < 2, k < 16 as a matrix loop:
        C(8 * m_outer + lane / 4, 2 * (lane % 4) + n_inner) += ...

The loops stay ordinary loops, in the order in which the instruction spreads its results over a
warp. So the verifier and the evaluator need to know nothing of the instruction.
"""

from __future__ import annotations

from dataclasses import replace

from tcsched.expr import arith, lookup
from tcsched.expr.nodes import Binary, Cast, Expr, Var
from tcsched.expr.patterns import narrow_factors
from tcsched.expr.stage import Stage, owner_name, unused
from tcsched.expr.tree import Leaf, Loop, Path, Tree, leaves
from tcsched.expr.types import FLOAT32
from tcsched.expr.warp_tile import WarpTile
from tcsched.hardware.gpu import DOT_TERMS, MMA_COLUMNS, MMA_ROWS, MMA_TERM_BYTES, WARP
from tcsched.loopnest import edit
from tcsched.loopnest.primitives.arguments import LoopName
from tcsched.loopnest.primitives.loops import (
    fuse,
    reorder,
    set_kind,
    split,
)
from tcsched.loopnest.refusal import Refusal


def tensorize(tree: Tree, *loops: LoopName, precision: str | None = None) -> Tree:
    """Runs a sum of products on a GPU's dot or matrix instruction.

    One loop, of 4 bytes, becomes `dp4a`. Three directly nested loops over 16 rows, 8 columns and
    the terms (16 of half or bfloat16, or 32 bytes) become a warp's `mma`, with a new loop on
    threadIdx.x. `precision="tf32"` allows 8 terms of float, which are then rounded to 11 bits.
    """
    if len(loops) not in (1, 3):
        raise Refusal("it takes the loop of a dot product, or the three loops of a matrix product.")
    if precision not in (None, "tf32"):
        raise Refusal(f"precision must be 'tf32' or None, not {precision!r}.")
    for _, loop in edit.find_loop(tree, loops[-1]):
        for _, leaf in leaves(loop.body):
            is_float = len(loops) == 3 and factors(leaf.stage)[0].dtype is FLOAT32
            if is_float != (precision == "tf32"):
                raise Refusal(
                    "tensor cores take float operands only by rounding them to TF32."
                    if is_float
                    else "precision= is only for a matrix product of floats.",
                    "pass precision='tf32' to allow that." if is_float else "leave it out.",
                    proposals=[[{"precision": "tf32" if is_float else None}]],
                )
    if len(loops) == 1:
        return set_kind(tree, loops[0], "dot")
    rows, columns, terms = loops
    for name, extent in ((rows, MMA_ROWS), (columns, MMA_COLUMNS)):
        for _, loop in edit.find_loop(tree, name):
            if loop.extent != arith.add(extent) or loop.kind != "serial":
                raise Refusal(
                    f"{name!r} must be a serial loop of {extent} iterations.",
                    f"split it by {extent}, and name '{name}_inner'.",
                )
    by_row = edit.Outcome(tree, split(tree, rows, MMA_ROWS // 2))
    by_column = edit.Outcome(by_row.tree, split(by_row.tree, columns, 2))
    (half, group), (pair, column) = by_row.loops, by_column.loops
    tree = reorder(by_column.tree, group, pair, half, column, terms)
    lane = Var(unused(f"{owner_name(Var(rows))}.lane", lookup.loop_names(tree)))
    fused = edit.Outcome(tree, fuse(tree, group, pair))
    tree = replace(fused.tree, body=edit.rebind(fused.tree.body, {Var(fused.loops[0]): lane}))
    kinds = {lane.name: "threadIdx.x", half: "unrolled", column: "vector", terms: "matrix"}
    for name, kind in kinds.items():
        tree = set_kind(tree, name, kind)
    return tree


def factors(stage: Stage) -> tuple[Expr, Expr]:
    """The operands of a sum of products, in the types that an instruction takes."""
    match stage.value:
        case Binary("*", left, right) if stage.reducer == "+":
            if (found := narrow_factors(stage.value)) is not None:
                return found
            a, b = (x.value if isinstance(x, Cast) else x for x in (left, right))
            raise Refusal(
                f"no instruction sums products of {a.dtype} and {b.dtype} in {left.dtype}.",
                "the operands can be bytes with an int32 sum, or half, bfloat16 or float with a "
                "float sum.",
            )
    raise Refusal(f"{stage.name!r} is not a sum of products.")


def check_tensorized(path: Path, loop: Loop) -> None:
    """Refuses a dot or matrix loop that its instruction cannot run."""
    late = "take the steps that change these loops before tensorize, or leave them out."
    leaf = loop.body[0]
    if len(loop.body) > 1 or not isinstance(leaf, Leaf) or loop.storages:
        raise Refusal(f"{loop.name!r} must hold one statement and nothing else.", late)
    operands = [leaf.bind(operand) for operand in factors(leaf.stage)]
    if leaf.stage.is_scatter or loop.var in leaf.write.variables:
        raise Refusal(f"{loop.name!r} does not run over the terms of one element's sum.", late)
    size = operands[0].dtype.size
    if loop.kind == "dot" and size != 1:
        raise Refusal("the dot instruction takes only bytes.", "name three loops, for mma.")
    terms = DOT_TERMS if loop.kind == "dot" else MMA_TERM_BYTES // size
    if loop.extent != arith.add(terms):
        raise Refusal(
            f"the instruction sums {terms} terms, but {loop.name!r} has {loop.extent}.",
            f"split it by {terms}, and name '{loop.name}_inner'.",
        )
    if loop.kind == "matrix":
        _check_tile(path[-3:], loop, leaf, operands, late)


def _check_tile(around: Path, loop: Loop, leaf: Leaf, operands: list[Expr], late: str) -> None:
    shape = [(outer.kind, arith.constant(outer.extent)) for outer in around]
    # Statements on the same element, such as its starting value, can get loops of their own.
    if (
        shape != [("threadIdx.x", WARP), ("unrolled", 2), ("vector", 2)]
        or any(outer.storages for outer in around)
        or any(len(outer.body) > 1 for outer in around[:2])
        or any(
            not isinstance(item, Leaf) or item.write != leaf.write
            for item in around[2].body
            if item is not loop
        )
    ):
        raise Refusal(f"the loops around {loop.name!r} no longer form a warp's tile.", late)
    tile = WarpTile(around[0].var, around[1].var, around[2].var, loop.var)
    a, b = operands
    crossed = any(tile.by_rows(x) and tile.by_columns(y) for x, y in ((a, b), (b, a)))
    # A masked term must be 0 in both operands, since 0 * inf is not 0.
    maskable = all(
        tile.by_rows(mask) + tile.by_columns(mask) > (loop.var in mask.variables)
        for mask in leaf.guard
    )
    if not crossed or not maskable or any(leaf.contends(outer.var) for outer in around):
        raise Refusal(
            f"{leaf.stage.name!r} is not a matrix product over these loops: one operand must be "
            "the same in every column, and the other in every row.",
            "name the loops over the rows, the columns and the terms, in that order.",
        )
