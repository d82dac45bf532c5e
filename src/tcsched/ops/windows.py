"""A window that slides over an image: its sizes, and its subscripts as TC text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tcsched.errors import ArgumentError
from tcsched.ops.arguments import shown

# By dimension: the image's size, the window's size, the result's index and the window's index.
_NAMES = (("D", "T", "z", "t"), ("H", "R", "y", "r"), ("W", "S", "x", "s"))


@dataclass(frozen=True)
class WindowAxis:
    """One dimension. The image is upsampled first, and then padded."""

    image: str
    window: str
    index: str
    offset: str
    stride: int
    before: int
    after: int
    dilation: int
    upsample: int

    @property
    def position(self) -> str:
        """In the upsampled image, without the padding."""
        total = f"{scaled(self.stride, self.index)} + {scaled(self.dilation, self.offset)}"
        return shifted(total, -self.before)

    @property
    def subscript(self) -> str:
        return self.position if self.upsample == 1 else f"({self.position}) / {self.upsample}"

    @property
    def conditions(self) -> list[str]:
        """That the position is in the image."""
        low, high = f"{self.position} >= 0", f"{self.position} < {self._length}"
        return [low] * (self.before > 0) + [high] * (self.after > 0)

    @property
    def range(self) -> str:
        """The clause that gives the result's index its range."""
        room = f"{self._length} - {scaled(self.dilation, self.window)}"
        spare = self.before + self.after + self.dilation - 1 + self.stride
        stop = shifted(room, spare)
        return f"{self.index} in 0:{stop if self.stride == 1 else f'({stop}) / {self.stride}'}"

    @property
    def _length(self) -> str:
        return scaled(self.upsample, self.image)


def window_axes(
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    upsample: Sequence[int],
) -> list[WindowAxis]:
    rows = zip(_NAMES[-len(stride) :], stride, padding, dilation, upsample, strict=True)
    return [WindowAxis(*names, step, *pads, gap, up) for names, step, pads, gap, up in rows]


def result_extents(
    dims: Sequence[WindowAxis], image: Sequence[int], window: Sequence[int], noun: str
) -> tuple[int, ...]:
    if 0 in image or 0 in window:
        raise ArgumentError(f"the image is {shown(image)} and the {noun} {shown(window)}: empty")
    padded = [d.upsample * n + d.before + d.after for d, n in zip(dims, image, strict=True)]
    spans = [d.dilation * (n - 1) + 1 for d, n in zip(dims, window, strict=True)]
    if any(span > length for span, length in zip(spans, padded, strict=True)):
        dilated = " when dilated" * (spans != list(window))
        grown = " with its padding and upsampling" if any(d.upsample > 1 for d in dims) else ""
        grown = grown or " with its padding" * (padded != list(image))
        raise ArgumentError(
            f"the {noun}, {shown(spans)}{dilated}, is larger than the image, {shown(padded)}{grown}"
        )
    return tuple((n - span) // d.stride + 1 for d, n, span in zip(dims, padded, spans, strict=True))


def read(dims: Sequence[WindowAxis], channel: str, fill: str) -> str:
    """An element of the image X, or `fill` in its padding."""
    element = f"X(n, {channel}, {', '.join(d.subscript for d in dims)})"
    inside = " && ".join(condition for d in dims for condition in d.conditions)
    return f"({inside}\n        ? {element} : {fill})" if inside else element


def where(*clauses: str) -> str:
    return f"\n        where {', '.join(clauses)}"


def scaled(factor: int, name: str) -> str:
    return name if factor == 1 else f"{factor} * {name}"


def shifted(text: str, amount: int) -> str:
    return f"{text} {'+' if amount > 0 else '-'} {abs(amount)}" if amount else text
