"""What a first call asks of the tuning database.

Most users have none, and a warm call loads no compiler, so the rest is imported only when needed.
"""

from __future__ import annotations

import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tcsched.errors import ArgumentError, warn_user
from tcsched.runtime.cache import key
from tcsched.support.lock import COMPILING
from tcsched.tune.db.location import database_path

if TYPE_CHECKING:
    from tcsched.autoschedule.nearest import Choices
    from tcsched.expr.stage import Program
    from tcsched.loopnest.schedule import Schedule
    from tcsched.tune.db.identity import Hardware

# A stored schedule and a prediction both come from the rows of the program's family alone.
_ROWS = """SELECT *, (SELECT count(*) || ' ' || total(ratio) FROM trials WHERE problem = id)
    FROM problems WHERE family = ? ORDER BY id"""
_HEADER = "SELECT * FROM pragma_application_id, pragma_user_version"
_PATIENCE = 0.2  # seconds; the look-up itself waits longer


def look_up(
    program: Program, hardware: Hardware, cache: Any = True, *, simulated: bool = False
) -> Schedule | Choices | None:
    """The stored schedule, or else decisions predicted from other sizes, or else None."""
    path = database_path(cache)
    if path is None or not os.path.exists(path):
        return None
    from tcsched.tune.db.identity import extents_of, family_key, hardware_key, program_key
    from tcsched.tune.db.predict import predictions
    from tcsched.tune.db.store import opened

    device = hardware_key(hardware, simulated)
    try:
        with opened(path) as tables:
            if best := tables.latest(program_key(program), device):
                return best.schedule
            if program.sizes:
                return None
            family, extents = family_key(program, hardware), extents_of(program, {})
            return next(iter(predictions(tables, family, device, extents)), None) or None
    except ArgumentError as error:
        report_unusable(error, cache)
        return None


def report_unusable(error: ArgumentError, cache: Any) -> None:
    """A call goes on without the default database, but not without one that it names."""
    if cache is not True:
        raise error
    warn_user(f"{error}. Using the default schedule", RuntimeWarning)


def database_digest(path: Path | None, family: str) -> str | None:
    """Changes whenever `look_up` may answer differently for a family. None if it is unreadable."""
    if path is None or not os.path.exists(path):
        return ""
    if not path.is_file():
        return None
    import sqlite3

    from tcsched.tune.db.locks import address

    try:
        # Under the lock, fork() cannot carry the connection into a child.
        with COMPILING, closing(sqlite3.connect(address(path), _PATIENCE, uri=True)) as connection:
            rows = [*connection.execute(_HEADER), *connection.execute(_ROWS, (family,))]
    except (sqlite3.Error, ValueError):  # a garbled schema's message may not be UTF-8
        return None
    return key(repr(rows))
