"""`tcsched cache`: the tuning database, and the compiled kernels beside it."""

from __future__ import annotations

import os
from argparse import Namespace
from contextlib import suppress

from tcsched.cli.parser import UsageError
from tcsched.errors import ArgumentError, counted
from tcsched.runtime import cache as kernels
from tcsched.support.writing import reported
from tcsched.tune.db.database import Database
from tcsched.tune.db.store import opened


def show(flags: Namespace) -> None:
    database = _existing(flags)
    count = len(database.entries())
    print(f"{counted(count, 'tuned schedule')} in {database.path}")
    if count:
        print(database)
    if flags.cache is True:
        print(compiled_kernels())


def merge(flags: Namespace) -> None:
    database = Database(flags.cache)
    before = len(database.entries())
    database.merge(*flags.words)
    after = len(database.entries())
    print(f"{counted(after, 'tuned schedule')} in {database.path}, {after - before} of them new")


def export(flags: Namespace) -> None:
    database = _existing(flags)
    database.export(flags.file)
    print(f"{counted(len(database.entries()), 'tuned schedule')} in {flags.file}")


def clear(flags: Namespace) -> None:
    if flags.tuning:
        database = _existing(flags)
        with opened(database.path, write=database.path.exists()) as tables:
            count = tables.clear()
        print(f"deleted {counted(count, 'tuned schedule')} from {database.path}")
        return
    if flags.cache is not True:
        raise UsageError("--cache names a tuning database; add --tuning to delete its records")
    files = kernels.files()
    for path in files:
        with reported("delete", path):
            path.unlink(missing_ok=True)
    print(f"deleted {counted(len(files), 'file')} of compiled kernels")
    if (path := Database().path).exists():
        print(f"kept the tuning records in {path}; 'tcsched cache clear --tuning' deletes them")


def compiled_kernels() -> str:
    sizes = []
    for path in kernels.files():
        with suppress(FileNotFoundError):  # another process has evicted it
            sizes.append(path.stat().st_size)
    amount = f"{counted(len(sizes), 'file')} of compiled kernels, {sum(sizes) / 2**20:.1f} MiB"
    return f"{amount}, in {Database().path.parent}"


def _existing(flags: Namespace) -> Database:
    database = Database(flags.cache)
    if flags.cache is not True and not os.path.exists(database.path):
        raise ArgumentError(f"there is no tuning database {str(database.path)!r}")
    return database
