"""Tells whether a database would still give the same answer, without loading the tuner."""

from __future__ import annotations

import os
from contextlib import closing
from pathlib import Path

from tcsched.runtime.cache import key
from tcsched.support.lock import COMPILING

# A stored schedule and a prediction both come from the rows of the program's family alone.
_ROWS = """SELECT *, (SELECT count(*) || ' ' || total(ratio) FROM trials WHERE problem = id)
    FROM problems WHERE family = ? ORDER BY id"""
_HEADER = "SELECT * FROM pragma_application_id, pragma_user_version"
_PATIENCE = 0.2  # seconds; the look-up itself waits longer


def stamp(path: Path | None, family: str) -> str | None:
    """A digest of what is stored about a family of programs, or None if it cannot be read."""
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
