"""Coordinate descent, with which both cost models look for their best point."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

P = TypeVar("P")
Moves = Callable[[P], Iterable[P]]  # the neighbours of a point along one coordinate


def coordinate_descent(
    point: P,
    cost: Callable[[P], float],
    coordinates: Sequence[Moves[P]],
    *,
    escape: Moves[P] | None = None,
    ratio: float = 1.0,
    rounds: float = math.inf,
) -> P:
    """Takes the best move along each coordinate in turn, until a round changes nothing.

    A move must cost less than `ratio` times the point that it leaves. `escape` is tried only
    where no single coordinate helps.
    """

    def better(current: P, moves: Moves[P]) -> P:
        best = min(moves(current), key=cost, default=current)
        return best if cost(best) < ratio * cost(current) else current

    while rounds > 0:
        start, rounds = point, rounds - 1
        for moves in coordinates:
            point = better(point, moves)
        if point is start and escape:
            point = better(point, escape)
        if point is start:
            break
    return point
