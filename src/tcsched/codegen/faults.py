"""The errors that a failed check raises, which are the same on every target."""

from __future__ import annotations

from typing import NamedTuple

# What a kernel raises for data that it refuses.
BAD_DATA = (IndexError, OverflowError)
# With one of these, a call has changed none of the caller's arrays.
REFUSALS = (*BAD_DATA, MemoryError)


class Fault(NamedTuple):
    """What a `Checked` says when it fails. Generated code knows it only by a number."""

    tensor: str
    overflow: str = ""

    def error(self, value: int, extent: int) -> Exception:
        if self.overflow:
            return OverflowError(self.overflow)
        return IndexError(
            f"a subscript of {self.tensor!r} is out of range for extent {extent}: it is {value}"
        )
