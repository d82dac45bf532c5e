"""The tuning database's tables. Every use is one transaction on a connection of its own."""

from __future__ import annotations

import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from tcsched.errors import ArgumentError, warn_user
from tcsched.loopnest.schedule import Schedule
from tcsched.support.lock import COMPILING
from tcsched.tune.db.identity import AFTER_STEPS, ProblemKey
from tcsched.tune.db.locks import address, can_lock, warn_of_no_locks
from tcsched.tune.db.records import Best, Row, Trial, problem_from, problem_row

VERSION = 1
_APPLICATION = 0x74637363  # "tcsc"
_HEADER_BYTES = 100
# Seconds to wait for another process. A reader waits only while a writer commits.
_WRITER_PATIENCE, _READER_PATIENCE, _HURRIED_PATIENCE = 30.0, 5.0, 0.5
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

T = TypeVar("T")

_SCHEMA = (
    """CREATE TABLE problems (
        id INTEGER PRIMARY KEY, program TEXT NOT NULL, hardware TEXT NOT NULL,
        variant TEXT NOT NULL, family TEXT NOT NULL, description TEXT NOT NULL,
        extents TEXT NOT NULL, schedule TEXT, seconds REAL, ratio REAL, updated REAL,
        UNIQUE (program, hardware, variant))""",
    "CREATE INDEX families ON problems (family, hardware)",
    """CREATE TABLE trials (
        problem INTEGER NOT NULL REFERENCES problems, steps TEXT NOT NULL,
        changed TEXT NOT NULL, taken TEXT NOT NULL, ratio REAL,
        PRIMARY KEY (problem, steps))""",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {VERSION}",
)
_IS_PROBLEM = "program = :program AND hardware = :hardware AND variant = :variant"


class Tables:
    """The queries. A row that is damaged, or from a later release, does not hide the others.

    It is skipped, with its fault in `unread`, and its schedule is never replaced.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.unread: list[str] = []

    def _rows(self, query: str, values: Any = ()) -> list[Row]:
        return [dict(row) for row in self._connection.execute(query, values)]

    def _read(self, decode: Callable[[Row], T], query: str, values: Any = ()) -> Iterator[T]:
        for row in self._rows(query, values):
            try:
                record = decode(row)
            except ValueError as error:
                self.unread.append(str(error))
            else:
                yield record

    def everything(self) -> list[tuple[ProblemKey, Best | None]]:
        """In the order of their last change, which a merge thus keeps."""
        query = "SELECT * FROM problems ORDER BY updated, id"
        return list(self._read(lambda row: (problem_from(row), _best(row)), query))

    def family(self, family: str, hardware: str) -> list[ProblemKey]:
        """The finished problems of a family, but for those with symbolic sizes or first steps."""
        query = """SELECT * FROM problems WHERE family = ? AND hardware = ? AND variant = ''
            AND schedule NOT NULL ORDER BY id"""
        return list(self._read(problem_from, query, (family, hardware)))

    def latest(self, program: str, hardware: str) -> Best | None:
        """The schedule for a call: that of the variant that was tuned last, from no first steps."""
        query = """SELECT * FROM problems WHERE program = ? AND hardware = ? AND schedule NOT NULL
            AND NOT instr(variant, ?) ORDER BY updated DESC"""
        return next(self._read(Best.of, query, (program, hardware, AFTER_STEPS)), None)

    def best(self, problem: ProblemKey) -> Best | None:
        """A ValueError if there is one that cannot be read."""
        rows = self._rows(f"SELECT * FROM problems WHERE {_IS_PROBLEM}", problem_row(problem))
        return next(map(_best, rows), None)

    def trials(self, problem: ProblemKey, limit: int = -1) -> list[Trial]:
        """The fastest first."""
        query = f"""SELECT * FROM trials
            WHERE problem = (SELECT id FROM problems WHERE {_IS_PROBLEM})
            ORDER BY ratio IS NULL, ratio LIMIT :limit"""
        return list(self._read(Trial.of, query, problem_row(problem) | {"limit": limit}))

    def count(self, problem: ProblemKey) -> int:
        query = f"""SELECT count(*) AS count FROM trials
            WHERE problem = (SELECT id FROM problems WHERE {_IS_PROBLEM})"""
        return int(self._rows(query, problem_row(problem))[0]["count"])

    def add(self, problem: ProblemKey, trials: Iterable[Trial], *, replace: bool = True) -> None:
        number = self._number(problem)
        self._connection.executemany(
            f"""INSERT OR {"REPLACE" if replace else "IGNORE"} INTO trials
            VALUES (:problem, :steps, :changed, :taken, :ratio)""",
            [trial.row() | {"problem": number} for trial in trials],
        )

    def conclude(self, problem: ProblemKey, best: Best, beaten: Container[Schedule] = ()) -> None:
        """Keeps `best`, unless a faster schedule is stored that it has not been timed against."""
        rival = self.best(problem)
        if rival is None or rival.schedule in beaten or best.ratio < rival.ratio:
            self._connection.execute(
                """UPDATE problems SET schedule = :schedule, seconds = :seconds, ratio = :ratio,
                updated = :updated WHERE id = :id""",
                best.row() | {"updated": time.time(), "id": self._number(problem)},
            )

    def clear(self) -> int:
        """Deletes every record, and says how many schedules there were."""
        count = self._rows("SELECT count(schedule) AS count FROM problems")[0]["count"]
        for table in ("trials", "problems"):
            self._connection.execute(f"DELETE FROM {table}")
        return int(count)

    def _number(self, problem: ProblemKey) -> int:
        row = problem_row(problem)
        self._connection.execute(
            f"INSERT OR IGNORE INTO problems ({', '.join(row)}) VALUES (:{', :'.join(row)})", row
        )
        return int(self._rows(f"SELECT id FROM problems WHERE {_IS_PROBLEM}", row)[0]["id"])


def _best(row: Row) -> Best | None:
    return None if row.get("schedule") is None else Best.of(row)


@contextmanager
def opened(path: Path, *, write: bool = False, hurried: bool = False) -> Iterator[Tables]:
    """A transaction. A missing file reads as an empty database, and a write makes it.

    A `hurried` one is for a caller that has written before, and will try again later.
    """
    try:
        # SQLite forbids carrying a connection across fork(), and fork() waits for this lock.
        with COMPILING, _transaction(path, write, hurried) as tables:
            yield tables
    except (sqlite3.Error, OSError, ValueError) as error:
        raise ArgumentError(
            f"cannot use the tuning database {str(path)!r}: {error}. It was left as it is"
            + _advice(error)
        ) from None
    if tables.unread:
        warn_user(
            f"the tuning database {str(path)!r} has records that are damaged or from a later "
            f"release, and are passed over: {tables.unread[0]}",
            RuntimeWarning,
        )


def _advice(error: Exception) -> str:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    is_damage = isinstance(error, ValueError) or code in _DAMAGE
    return "; move it away, or name another file" if is_damage else ""


@contextmanager
def _transaction(path: Path, write: bool, hurried: bool) -> Iterator[Tables]:
    exists = os.path.exists(path)
    if exists and (not path.is_file() or 0 < path.stat().st_size < _HEADER_BYTES):
        raise ValueError("file is not a database")  # SQLite would take one byte for none
    if write:
        path.parent.mkdir(parents=True, exist_ok=True)
    patience = _HURRIED_PATIENCE if hurried else _WRITER_PATIENCE if write else _READER_PATIENCE
    with ExitStack() as stack:
        uri = address(path) if exists or write else ":memory:"
        if write and not can_lock(path.absolute()):
            warn_of_no_locks(path.parent)
            uri = stack.enter_context(_private_copy(path)).as_uri() + "?nolock=1"
        # Closing a connection rolls back what it has not committed.
        file = stack.enter_context(closing(_connect(uri, patience)))
        file.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        if _is_laid_out(file, path):
            if write and not hurried:
                _check_pages(file)
            yield Tables(file)
        elif write:
            yield _laid_out(file)
        else:
            with closing(_connect(":memory:", 0)) as empty:
                yield _laid_out(empty)
        file.execute("COMMIT")


@contextmanager
def _private_copy(path: Path) -> Iterator[Path]:
    """A private copy that then takes the file's place whole, which needs no lock."""

    def state() -> tuple[int, int] | None:
        return ((found := path.stat()).st_ino, found.st_mtime_ns) if path.exists() else None

    path = path.resolve()
    copy, before = path.with_name(f".{os.urandom(8).hex()}.part"), state()
    if os.path.exists(f"{path}-journal"):
        raise OSError("it has an unfinished write, which only a machine with file locks can undo")
    try:
        if before:
            shutil.copy(path, copy)
        yield copy
        if state() != before:
            raise OSError("another process has just written it, and its folder has no file locks")
        copy.replace(path)
    finally:
        copy.unlink(missing_ok=True)


def _connect(uri: str, patience: float) -> sqlite3.Connection:
    connection = sqlite3.connect(uri, timeout=patience, isolation_level=None, uri=True)
    connection.row_factory = sqlite3.Row
    connection.text_factory = lambda text: text.decode(errors="replace")
    return connection


def _check_pages(connection: sqlite3.Connection) -> None:
    """A write to a damaged file could spoil what can still be recovered from it."""
    if connection.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
        raise ValueError("database disk image is malformed")


def _is_laid_out(connection: sqlite3.Connection, path: Path) -> bool:
    application, version, changes = (
        connection.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("application_id", "user_version", "schema_version")
    )
    if not (application or version or changes):
        return False
    if application != _APPLICATION:
        raise ValueError("it is another program's database")
    if version != VERSION:
        raise ArgumentError(
            f"the tuning database {str(path)!r} has version {version}, and this release of tcsched "
            f"reads version {VERSION}; upgrade tcsched, or name another file"
        )
    return True


def _laid_out(connection: sqlite3.Connection) -> Tables:
    for statement in _SCHEMA:
        connection.execute(statement)
    return Tables(connection)
