"""Limits on the work of proofs. Whoever catches `TooHard` must assume the worst answer.

Work is counted and never timed, so that a schedule is accepted on every machine or on none. A unit
is under a microsecond. The count is that of a process whose memo tables start empty: a remembered
answer costs what it took to find, and any answer is paid for once in an allowance.

So a function that leads to `spend` is memoized with `metered`, never with `bounded_cache`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar, cast

from tcsched.support.memo import bounded_cache

_F = TypeVar("_F", bound=Callable[..., Any])
# A function with its arguments. A set of one, since a frozenset is hashed only once.
_Call = frozenset[tuple[Callable[..., Any], tuple[Any, ...]]]

DEFAULT_WORK = 2_500_000  # for a question that is asked outside any allowance
_LOOK_UP = 5


class TooHard(Exception):
    """A question took more than its share of work."""


@dataclass(slots=True, eq=False)
class _Answer:
    """A metered call's value, the work of its own, and the answers that it rests on."""

    call: _Call
    value: Any = None
    work: int = 0
    parts: list[_Answer] = field(default_factory=list)


class Allowance:
    """The work that is `left` to spend, and the answers that have been paid for."""

    def __init__(self, work: int) -> None:
        self.left = work
        self._paid: dict[_Call, _Answer] = {}
        self._current = _Answer(frozenset())

    def spend(self, work: int) -> int:
        self._current.work += work
        self.left -= work
        if self.left < 0:
            raise TooHard
        return self.left

    @contextmanager
    def waived(self) -> Iterator[None]:
        """The answers that are asked for inside count as paid for, and cost nothing."""
        left, self.left = self.left, sys.maxsize
        yield
        self.left = left

    def find(self, call: _Call) -> _Answer:
        """Works an answer out, and pays as it goes."""
        ((function, args),) = call
        outer, self._current = self._current, _Answer(call)
        try:
            self._current.value = function(*args)
            return self._paid.setdefault(call, self._current)
        finally:
            self._current = outer

    def ask(self, call: _Call) -> Any:
        """The value of a call. If it is remembered, pays for all that finding it would take."""
        answer = self._paid.get(call) or _remembered(call)
        unpaid = [answer]
        for part in unpaid:
            if part.call not in self._paid:
                self._paid[part.call] = part
                self.left -= part.work
                unpaid += part.parts
        self._current.parts.append(answer)
        self.spend(_LOOK_UP)
        return answer.value


_meter = ContextVar[Allowance]("meter")


@bounded_cache(32768)
def _remembered(call: _Call) -> _Answer:
    return _meter.get().find(call)


@contextmanager
def allowance(work: int = DEFAULT_WORK) -> Iterator[Allowance]:
    """Limits all the work inside together, whatever was done or allowed outside."""
    token = _meter.set(meter := Allowance(work))
    try:
        yield meter
    finally:
        _meter.reset(token)


def spend(work: int) -> int:
    """Returns the work that is left."""
    return meter.spend(work) if (meter := _meter.get(None)) else DEFAULT_WORK


def metered(function: _F) -> _F:
    """Memoizes a pure function. It takes no keywords, and catches nothing from a metered one."""

    @wraps(function)
    def ask(*args: Any) -> Any:
        call = frozenset([(function, args)])
        if meter := _meter.get(None):
            return meter.ask(call)
        with allowance() as meter:
            return meter.ask(call)

    return cast(_F, ask)
