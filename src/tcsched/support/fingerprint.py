"""Tells one state of tcsched's own files from another, so that no cache outlives an edit."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def file_state(path: str) -> str:
    """Text that changes when a file is replaced, even by one of the same size and date.

    An installer can set the time of modification, but not that of the last change of status. If
    that is a whole second, times are coarse or fixed, so the content is hashed too.
    """
    status = os.stat(path)
    state = f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    if status.st_ctime_ns % 10**9:
        return state
    with open(path, "rb") as file:
        return f"{state} {hashlib.sha256(file.read()).hexdigest()}"


def fingerprint() -> str:
    found, folders = [], [_PACKAGE]
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:  # it is being edited
            for entry in entries:
                if entry.is_file():
                    with suppress(OSError):
                        found.append(file_state(entry.path))
                elif entry.is_dir(follow_symlinks=False) and entry.name != "__pycache__":
                    folders.append(entry.path)
    return "\n".join(sorted(found))


# The package imports this module first, so no code in this process is older than this.
AT_IMPORT = fingerprint()
