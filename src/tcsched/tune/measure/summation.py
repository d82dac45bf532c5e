"""Refuses a user's schedule whose long float sums would lose accuracy.

The schedulers use blocked summation, which bounds the additions into one accumulator. Checking
results cannot enforce that: on the tuner's random inputs a sum is exact, and on inputs of one sign
many right programs are unstable.
"""

from __future__ import annotations

from collections.abc import Mapping

from tcsched.autoschedule.summation import MAX_ROW
from tcsched.errors import ScheduleError
from tcsched.expr.nodes import Expr, Var
from tcsched.expr.sizes import index_value
from tcsched.expr.tree import Leaf, Path, Tree, leaves
from tcsched.lower import long_sums

_TILE, _LANES = 64, 8  # a vector loop over _TILE long is taken to run on _LANES accumulators


def longest_serial_sum(tree: Tree, sizes: Mapping[Var, int]) -> int:
    """The most additions into one float32 accumulator."""
    sums = [(path, leaf) for path, leaf in leaves(tree.body) if leaf.stage.is_float32_sum]
    narrow = [x for x in sums if x[1].stage.name not in dict(tree.widened)]
    return max((_serial_terms(*x, sizes) for x in narrow), default=0)


def _value(index: Expr, sizes: Mapping[Var, int]) -> int:
    return index_value(index, {var: sizes.get(var, 0) for var in index.variables})


def _serial_terms(path: Path, leaf: Leaf, sizes: Mapping[Var, int]) -> int:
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


def check_blocked_summation(tree: Tree, sizes: Mapping[Var, int]) -> None:
    if (count := longest_serial_sum(tree, sizes)) > MAX_ROW:
        raise ScheduleError(
            f"it adds {count} floats in a row, and a tuned schedule may add at most {MAX_ROW}; "
            "use widen"
        )
