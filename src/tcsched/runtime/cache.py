"""The files of the kernel cache: bytes by key, with a checksum. Any failure here gives a miss."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import platformdirs

MAX_BYTES = 256 << 20
# Raise the number when the same key would give another object, or an entry changes its form.
_FOLDER = "kernels-1"
# Entries are spread over folders by their first digit, so that a write looks at few of them.
_SHELVES = 16
_BLOCK = 4096
_DIGEST_BYTES = 32
_CLOCK_SKEW = 3600  # seconds


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()


def root() -> Path | None:
    """The folder of the cache and of the default tuning database. A user may have no home."""
    if chosen := os.environ.get("TCSCHED_CACHE_DIR"):
        return Path(chosen)
    try:
        folder = Path(platformdirs.user_cache_dir("tcsched"))
    except RuntimeError:
        return None
    return folder if folder.is_absolute() else None  # older releases leave the "~" in it


def files() -> list[Path]:
    """Every file of this user's cache, those of other releases included."""
    folder = root()
    paths = folder.glob(f"kernels-*-user{os.geteuid()}/*/*") if folder else ()
    return [x for x in paths if x.is_file() and not any(map(Path.is_symlink, x.parents[:2]))]


def read(name: str) -> bytes | None:
    with suppress(OSError), _shelf(name) as shelf:
        with open(name[1:], "rb", opener=partial(_open_own, inside=shelf)) as file:
            if os.fstat(file.fileno()).st_size > MAX_BYTES // _SHELVES:
                return None
            entry = file.read() or b""
        content = entry[_DIGEST_BYTES:]
        if entry[:_DIGEST_BYTES] == _checksum(name, content):
            with suppress(OSError):
                os.utime(name[1:], dir_fd=shelf)  # eviction goes by the time of the last use
            return content
    return None


def write(name: str, content: bytes) -> None:
    entry, draft = _checksum(name, content) + content, f"{os.urandom(8).hex()}.part"
    room = MAX_BYTES // _SHELVES - max(len(entry), _BLOCK)
    if room < 0:
        return
    with suppress(OSError), _shelf(name, create=True) as shelf:
        _evict(shelf, room)  # first, so that the bound holds if this process is killed
        try:
            with open(draft, "xb", opener=partial(_open_own, inside=shelf)) as file:
                file.write(entry)
            os.replace(draft, name[1:], src_dir_fd=shelf, dst_dir_fd=shelf)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft, dir_fd=shelf)
            raise


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _open_own(path: str | Path, flags: int, inside: int | None = None) -> int:
    """An entry is code that will run, so nobody else may be able to write it or its folders.

    The check is of what was opened, since whoever owns the root could swap a name afterwards.
    """
    handle = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=inside)
    status = os.fstat(handle)
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        os.close(handle)
        raise PermissionError(f"others can write to {path}")
    return handle


@contextmanager
def _shelf(name: str, create: bool = False) -> Iterator[int]:
    """Opens the folder that holds an entry."""
    if (folder := root()) is None:
        raise FileNotFoundError("there is no home folder")
    folder /= f"{_FOLDER}-user{os.geteuid()}"
    if create:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    outer = _open_own(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if create:
            with suppress(FileExistsError):
                os.mkdir(name[0], 0o700, dir_fd=outer)
        shelf = _open_own(name[0], os.O_RDONLY | os.O_DIRECTORY, outer)
    finally:
        os.close(outer)
    try:
        yield shelf
    finally:
        os.close(shelf)


def _evict(shelf: int, room: int) -> None:
    """Keeps the most recently used files. Drafts of killed processes age out with the rest."""
    found, future = [], time.time() + _CLOCK_SKEW
    for name in os.listdir(shelf):
        with suppress(FileNotFoundError):  # another process is evicting too
            status = os.lstat(name, dir_fd=shelf)
            used = status.st_mtime if status.st_mtime < future else 0  # or it would never age
            found.append((used, max(status.st_size, _BLOCK), name))
    for _, size, name in sorted(found, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                os.unlink(name, dir_fd=shelf)
