"""Refuses a user's schedule whose long float sums would lose accuracy.

The schedulers keep their own chains of additions short. No check of results can stand in for this:
on the made-up inputs a sum is exact, and on like-signed ones many right programs are not stable.
"""

from __future__ import annotations

from collections.abc import Mapping

from tcsched.autoschedule.summation import MAX_ROW
from tcsched.errors import ScheduleError
from tcsched.expr.nodes import Expr, Var
from tcsched.expr.sizes import index_value
from tcsched.expr.tree import Leaf, Path, Tree, leaves
from tcsched.lower import long_sums

_TILE, _LANES = 64, 8  # a vector loop up to a tile's width is one step, and a longer one has lanes


def longest_chain(tree: Tree, sizes: Mapping[Var, int]) -> int:
    """The most additions into one float32 accumulator."""
    sums = [(path, leaf) for path, leaf in leaves(tree.body) if long_sums.rounds(leaf.stage)]
    narrow = [x for x in sums if x[1].stage.name not in dict(tree.widened)]
    return max((_chain(*x, sizes) for x in narrow), default=0)


def _value(index: Expr, sizes: Mapping[Var, int]) -> int:
    return index_value(index, {var: sizes.get(var, 0) for var in index.variables})


def _chain(path: Path, leaf: Leaf, sizes: Mapping[Var, int]) -> int:
    if leaf.stage.is_scatter:
        return _value(long_sums.most_terms(leaf.stage), sizes)
    count = 1
    for loop in reversed(path):
        if any(storage.buffer == leaf.stage.target for storage in loop.storages):
            break  # each iteration starts a sum of its own
        if loop.var not in leaf.write.variables:
            extent = _value(loop.extent, sizes)
            if loop.kind in ("serial", "unrolled"):
                count *= extent
            elif loop.kind == "vector":
                count *= extent // _LANES if extent > _TILE else 1
    return count


def check_chains(tree: Tree, sizes: Mapping[Var, int]) -> None:
    if (count := longest_chain(tree, sizes)) > MAX_ROW:
        raise ScheduleError(
            f"it adds {count} floats in a row, and a tuned schedule may add at most {MAX_ROW}; "
            "use widen"
        )
