"""The files that the command reads, and those that it must not replace."""

from __future__ import annotations

import os
from collections.abc import Iterable

from tcsched.errors import ArgumentError
from tcsched.support.writing import reported

_MAX_BYTES = 1 << 24


def read_bytes(path: str) -> bytes:
    with reported("read", path), open(path, "rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise ArgumentError(f"cannot read {path!r}: it is over {_MAX_BYTES >> 20} MiB")
    return content


def read_text(path: str) -> str:
    """Bytes that are not UTF-8 do no harm in a comment, and elsewhere the parser points at them."""
    return read_bytes(path).decode("utf-8-sig", errors="replace")


def is_same(a: str, b: str) -> bool:
    if os.path.exists(a) and os.path.exists(b):
        return os.path.samefile(a, b)
    return os.path.realpath(a) == os.path.realpath(b)


def refuse_to_replace(paths: Iterable[str], precious: Iterable[str], *, all_new: bool) -> None:
    """No output may be one of the `precious` files, or with `all_new` any file."""
    kept = [path for path in precious if os.path.isfile(path)]
    for path in paths:
        if any(is_same(path, other) for other in kept):
            raise ArgumentError(f"the output {path!r} is also an input; --force replaces it")
        if all_new and os.path.lexists(path):
            raise ArgumentError(f"{path!r} exists; give another name with -o, or add --force")
