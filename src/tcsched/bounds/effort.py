"""Limits on processor time. Whoever catches `TooHard` must assume the worst answer."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

_T = TypeVar("_T")

SEARCH_SECONDS = 1.0

# On the clock of the thread's own processor time, so a busy machine refuses nothing more.
_deadline = ContextVar("deadline", default=math.inf)


class TooHard(Exception):
    """A question took more than its share of work."""


@contextmanager
def allowance(seconds: float) -> Iterator[None]:
    """Limits all the searches inside together. An allowance further out still holds."""
    token = _deadline.set(min(_deadline.get(), time.thread_time() + seconds))
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    return _deadline.get() - time.thread_time()


def check_effort() -> None:
    if seconds_left() < 0:
        raise TooHard


def patiently(stack: list[_T]) -> Iterator[_T]:
    """Pops a search's stack until it is empty, or its time is up."""
    deadline = min(_deadline.get(), time.thread_time() + SEARCH_SECONDS)
    while stack:
        if time.thread_time() > deadline:
            raise TooHard
        yield stack.pop()
