"""The exceptions that tcsched raises."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches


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


def suggestion(name: str, known: Iterable[str]) -> str:
    """The tail of a message about a misspelt name: "; did you mean 'x'?", or nothing."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    matches = get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5)
    return f"; did you mean {by_lower[matches[0]]!r}?" if matches else ""
