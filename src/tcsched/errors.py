"""The exceptions that tcsched raises, and its warnings."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

# The files that are not the user's. Our context managers are entered through contextlib.
_OURS = os.path.dirname(__file__) + os.sep, contextlib.__file__
_LONGEST_COMPARED = 60  # characters; the time to compare two names grows as their product
Warnings = list[tuple[str, type[Warning]]]
_records: ContextVar[tuple[Warnings, ...]] = ContextVar("records of warnings", default=())


class Error(Exception):
    """The base of every tcsched error."""


class SourceError(Error):
    """A mistake in the definition of an operator.

    `line` and `column` count from 1. Both are None if the mistake has no place in a TC text.
    """

    def __init__(self, message: str, line: int | None = None, column: int | None = None) -> None:
        super().__init__(message)
        self.line = line
        self.column = column


class ArgumentError(Error):
    """The arguments of a call do not fit the operator."""


class ScheduleError(Error):
    """A scheduling step was refused. The nest is as it was before the step."""


class BackendError(Error):
    """Code could not be generated, loaded or run on the chosen target."""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """The tail of a message about a misspelt name: "; did you mean 'x'?", or nothing."""
    from difflib import get_close_matches

    if len(name) > _LONGEST_COMPARED:
        return ""
    by_lower = {other.lower(): other for other in known if len(other) <= _LONGEST_COMPARED}
    matches = get_close_matches(name.lower(), by_lower, n=1)
    nearest = by_lower[matches[0]] if matches else name
    return "" if nearest == name else f"; did you mean {nearest!r}?"


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the first line on the stack that is the user's."""
    for record in _records.get():
        record.append((message, category))
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextlib.contextmanager
def recorded_warnings() -> Iterator[Warnings]:
    """Lists this thread's calls of `warn_user`, which warn as usual."""
    record: Warnings = []
    token = _records.set((*_records.get(), record))
    try:
        yield record
    finally:
        _records.reset(token)
