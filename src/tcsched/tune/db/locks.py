"""Whether files can be locked. On some network file systems they cannot."""

from __future__ import annotations

import errno
import fcntl
import os
import tempfile
from pathlib import Path

from tcsched.errors import warn_user
from tcsched.support.memo import bounded_cache

_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_has_warned = False


@bounded_cache(64)
def can_lock(path: Path) -> bool:
    """Asks the system, since SQLite takes a lock that cannot be had for one that is held."""
    path = Path(os.path.realpath(path))
    try:
        # Closing a file drops this process's locks on it, so another file is tried if possible.
        is_free = os.access(path.parent, os.W_OK)
        with tempfile.TemporaryFile(dir=path.parent) if is_free else path.open("rb") as file:
            for lock in fcntl.lockf, fcntl.flock:  # SQLite's kind, and the workers'
                lock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in _UNSUPPORTED
    return True


def warn_of_no_locks(folder: Path) -> None:
    """Warns once in a process."""
    global _has_warned
    if not _has_warned:
        warn_user(
            f"the folder {str(folder)!r} has no file locks, so tuners cannot take turns to time "
            "or to store; run one at a time",
            RuntimeWarning,
        )
    _has_warned = True


def address(path: Path) -> str:
    """The URI of a database. Where there are no locks, it is never written in place."""
    path = path.absolute()
    return path.as_uri() + ("" if can_lock(path) else "?nolock=1&mode=ro")
