"""Greedy producer-consumer fusion. Each target says which producers are worth adding to a group.

for y, x: T[y, x] = f(X[y, x])            for each tile of Y:
for y, x: Y[y, x] = T[y, x] + T[y + 1, x]     compute the tile's footprint of T
                                              compute the tile of Y
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TypeVar

from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.dataflow import Phase, reads_of
from tcsched.expr import arith
from tcsched.expr.intervals import Interval, hull, weighted_sum
from tcsched.expr.nodes import Buffer, Expr
from tcsched.expr.stage import Stage

_MAX_MEMBERS = 16


@dataclass(frozen=True)
class TileFootprint:
    """A tile of `size` along a root dimension needs `scale * size + halo` along `dim`."""

    dim: int
    scale: int = 1
    halo: int = 0


@dataclass
class Group:
    """A phase whose tiles each compute what they need of `members`, consumers first."""

    root: Phase
    members: list[Buffer] = field(default_factory=list)
    footprints: dict[Buffer, dict[int, TileFootprint]] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)


G = TypeVar("G", bound=Group)


def greedy_groups(
    phases: Sequence[Phase], start: Callable[[list[Phase]], G], grow: Callable[[G, Buffer], G]
) -> Iterator[tuple[G, list[Phase]]]:
    """Each group with the phases of its members, from the end of the program backwards.

    `start` takes a root off the end of the phases that are left. `grow` gives the group with one
    more producer, or as it was.
    """
    left = list(phases)
    while left:
        group = start(left)
        for buffer in dict.fromkeys(phase.stage.target for phase in reversed(left)):
            if buffer not in group.footprints and len(group.members) < _MAX_MEMBERS:
                group = grow(group, buffer)
        yield group, [phase for phase in left if phase.stage.target in group.members]
        left = [phase for phase in left if phase.stage.target not in group.members]


def tile_footprint(
    builder: ScheduleBuilder, group: Group, root_dim: int, buffer: Buffer, users: Sequence[Stage]
) -> TileFootprint | None:
    """What a tile of the root needs of `buffer`, if its reads all move alike."""
    shapes, reached = set(), []
    for user in users:
        known = group.footprints[user.target][root_dim]
        var = user.indices[known.dim]
        # The part of the user that the root's first element needs, with all of its terms.
        box: dict[Expr, Interval] = {
            axis.var: (builder.estimate(axis.start), builder.estimate(axis.stop) - 1)
            for axis in user.axes
            if axis.var not in user.indices
        }
        box[var] = 0, known.halo + known.scale - 1
        for load in (x for x in reads_of(user) if x.buffer == buffer):
            dims = [dim for dim, index in enumerate(load.indices) if var in index.variables]
            if len(dims) != 1:
                return None
            terms, offset = arith.terms_of(arith.unchecked(load.indices[dims[0]]))
            if terms.get(var, 0) <= 0 or not terms.keys() <= box.keys():
                return None
            shapes.add((dims[0], terms[var] * known.scale))
            reached.append(weighted_sum([(box[x], weight) for x, weight in terms.items()], offset))
    if len(shapes) != 1:
        return None
    ((dim, scale),), (low, high) = shapes, reduce(hull, reached)
    halo = max(high - low + 1 - scale, 0)
    is_thin = 8 * halo <= builder.estimate(buffer.shape[dim])
    return TileFootprint(dim, scale, halo) if is_thin else None
