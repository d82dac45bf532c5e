"""Writes a user's files whole, or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from tcsched.errors import ArgumentError


@contextmanager
def reported(action: str, path: str | Path) -> Iterator[None]:
    """Names the user's own path, where the system would name a temporary file or none."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ArgumentError(f"cannot {action} {str(path)!r}: {error.strerror or error}") from None


@dataclass(frozen=True)
class Sink:
    path: str
    handle: int

    def write(self, content: bytes) -> None:
        rest = memoryview(content)
        with reported("write", self.path):
            while rest:
                rest = rest[os.write(self.handle, rest) :]


@contextmanager
def writing(paths: Sequence[str]) -> Iterator[list[Sink]]:
    """Open files that take the places of `paths` only when all of them are complete."""
    with ExitStack() as stack:
        sinks, moves = [], []
        for path in paths:
            with reported("write", path):
                temporary = final = path
                # A device or a pipe must not be replaced, and `open` refuses a folder.
                if os.path.isfile(path) or (os.path.basename(path) and not os.path.exists(path)):
                    final = os.path.realpath(path)
                    folder = TemporaryDirectory(prefix=".tcsched-", dir=os.path.dirname(final))
                    temporary = os.path.join(stack.enter_context(folder), "draft")
                sinks.append(Sink(path, stack.enter_context(open(temporary, "wb")).fileno()))
                if os.path.isfile(final):
                    os.close(os.open(final, os.O_WRONLY))  # a read-only file is not replaced
                    shutil.copymode(final, temporary)
                moves += [(sinks[-1], temporary, final)] * (temporary != final)
        yield sinks
        for sink, _, _ in moves:
            with reported("write", sink.path):
                os.fsync(sink.handle)  # a full disk may show only now
        for sink, temporary, final in moves:
            with reported("write", sink.path):
                os.replace(temporary, final)


def write_whole(files: Mapping[Path, bytes]) -> None:
    with writing([*map(str, files)]) as sinks:
        for sink, content in zip(sinks, files.values(), strict=True):
            sink.write(content)
