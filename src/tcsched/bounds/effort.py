"""Limits on processor time. Whoever catches `TooHard` must assume the worst answer."""

from __future__ import annotations

import gc
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

_T = TypeVar("_T")

SEARCH_SECONDS = 1.0

_deadline = ContextVar("deadline", default=math.inf)


class TooHard(Exception):
    """A question took more than its share of work."""


class _Reading(threading.local):
    spent, processor, collections = 0.0, 0.0, -1


_last = _Reading()


def clock() -> float:
    """Seconds of the thread's own work, so that a busy machine refuses nothing more.

    A stretch in which Python collected its whole heap does not count. That takes seconds in a
    large program, however easy the question.
    """
    collections = gc.get_stats()[-1]["collections"]  # which allocates, and so may start one
    processor = time.thread_time()
    if collections == _last.collections == gc.get_stats()[-1]["collections"]:
        _last.spent += max(processor - _last.processor, 0)  # a forked child starts from 0
    _last.processor, _last.collections = processor, collections
    return _last.spent


@contextmanager
def allowance(seconds: float) -> Iterator[None]:
    """Limits all the searches inside together. An allowance further out still holds."""
    token = _deadline.set(min(_deadline.get(), clock() + seconds))
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    return _deadline.get() - clock()


def check_effort() -> None:
    if seconds_left() < 0:
        raise TooHard


def patiently(stack: list[_T]) -> Iterator[_T]:
    """Pops a search's stack until it is empty, or its time is up."""
    deadline = min(_deadline.get(), clock() + SEARCH_SECONDS)
    while stack:
        if clock() > deadline:
            raise TooHard
        yield stack.pop()
