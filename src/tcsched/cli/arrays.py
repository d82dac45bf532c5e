"""Reads NumPy's files: one array from a .npy, or several by name from an .npz."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import IO

import numpy as np
from numpy.lib.format import read_array

from tcsched.errors import ArgumentError, suggestion
from tcsched.runtime.arrays.arguments import Array
from tcsched.support.writing import reported

_ZIP = b"PK"  # how an .npz starts, whatever its name


def read_arrays(path: str, name: str | None) -> list[tuple[str | None, Array]]:
    """The arrays of a file with their names. For an input's `name`, only that one."""
    with reported("read", path), open(path, "rb") as file:
        if not file.peek(len(_ZIP)).startswith(_ZIP):
            return [(name, _array(file.read, repr(path)))]
        try:
            return _members(file if file.seekable() else io.BytesIO(file.read()), path, name)
        except (ArgumentError, MemoryError):
            raise
        except Exception as error:  # a spoilt archive can raise nearly anything
            raise ArgumentError(f"cannot read {path!r} as an .npz file: {error}") from None


def _members(file: IO[bytes], path: str, name: str | None) -> list[tuple[str | None, Array]]:
    with zipfile.ZipFile(file) as archive:
        members = [(x.filename.removesuffix(".npy"), x) for x in archive.infolist()]
        if not (names := [own for own, _ in members]):
            raise ArgumentError(f"{path!r} holds no arrays")
        if name is not None:
            if name not in names:
                raise ArgumentError(
                    f"{path!r} has no array {name!r}, only {', '.join(map(repr, names))}"
                    f"{suggestion(name, names)}"
                )
            members = [(own, member) for own, member in members if own == name]
        # numpy.savez numbers the arrays that it was given without names.
        in_order = names == [f"arr_{number}" for number in range(len(names))] and name is None
        found: list[tuple[str | None, Array]] = []
        for own, member in members:
            with archive.open(member) as content:
                found.append(
                    (None if in_order else own, _array(content.read, f"{own!r} in {path!r}"))
                )
        return found


def _array(read: Callable[[int], bytes], label: str) -> Array:
    try:
        # Given only `read`, NumPy does not seek, so a pipe works too.
        array = read_array(SimpleNamespace(read=read), allow_pickle=False)
    except Exception as error:  # a spoilt header can raise nearly anything
        cause = "numpy.save did not write it" if "magic string" in str(error) else error
        raise ArgumentError(f"cannot read {label} as a .npy file: {cause}") from None
    if array.dtype.kind not in "biuf":
        raise ArgumentError(f"{label} holds {array.dtype}, not real numbers")
    # Schedules are stored for row-major arrays.
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")
