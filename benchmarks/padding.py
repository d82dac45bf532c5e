"""Times padded operators beside unpadded ones with the same output size.

The unpadded operator is given an input that NumPy has padded beforehand, so it is also the truth
that the result is checked against. Usage: python benchmarks/padding.py [NAME ...]
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import tcsched as tc
from tcsched.support.timing import samples


@dataclass(frozen=True)
class Case:
    """`leading` has the input's other dimensions, and `window` the extents that are padded."""

    leading: tuple[int, ...]
    window: tuple[int, ...]
    taps: int = 3
    filters: int = 0  # 0: one filter for each channel
    stride: int = 1
    dilation: int = 1
    form: str = "read"  # or "product", "pool" or "nhwc"

    @property
    def pad(self) -> int:
        return self.dilation * (self.taps // 2)

    def source(self, *, padded: bool) -> str:
        outer, inner = "zyx"[-len(self.window) :], "qrs"[-len(self.window) :]
        places = [
            f"{self.stride}*{y} + {self.dilation}*{r}" for y, r in zip(outer, inner, strict=True)
        ]
        places = [f"{place} - {self.pad * padded}" for place in places]
        inside = " && ".join(
            f"{place} >= 0 && {place} < {size}"
            for place, size in zip(places, self.window, strict=True)
        )
        channel = "f" if self.filters else "c"
        left, read, weight = ["n", channel, *outer], ["n", "c", *places], ["c", *inner]
        weight = ["f", *weight] if self.filters else weight
        if self.form == "nhwc":
            left, read, weight = ["n", *outer, "f"], ["n", *places, "c"], [*inner, "c", "f"]
        y, x, k = (
            f"{name}({', '.join(at)})" for name, at in zip("YXK", (left, read, weight), strict=True)
        )
        if self.form == "pool":
            term = f"{inside} ? {x} : -1.0 / 0.0" if padded else x
        elif self.form == "product":
            term = f"{inside} ? {x} * {k} : 0" if padded else f"{x} * {k}"
        else:
            term = f"({inside} ? {x} : 0) * {k}" if padded else f"{x} * {k}"
        ranges = [
            f"{i} in 0:{-(-n // self.stride)}" for i, n in zip(outer, self.window, strict=True)
        ]
        ranges += [f"{i} in 0:{self.taps}" for i in inner]
        x_dims, k_dims = (
            ",".join(f"{s}{n}" for n in range(len(at))) for s, at in (("A", read), ("B", weight))
        )
        assign = "max=!" if self.form == "pool" else "+=!"
        body = f"{y} {assign} {term} where {', '.join(ranges)}"
        return f"def f(float({x_dims}) X, float({k_dims}) K) -> (Y) {{ {body} }}"

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The input, the same with its padding, and the weights."""
        rng = np.random.default_rng(0)
        x = rng.standard_normal(self.leading + self.window, np.float32)
        shape = (self.leading[1], *[self.taps] * len(self.window))
        k = rng.standard_normal((self.filters, *shape) if self.filters else shape, np.float32)
        widths = [(0, 0)] * 2 + [(self.pad, self.pad)] * len(self.window)
        wide = np.pad(x, widths, constant_values=-np.inf if self.form == "pool" else 0)
        if self.form == "nhwc":
            x, wide = (np.moveaxis(array, 1, -1).copy() for array in (x, wide))
            k = np.moveaxis(k, (0, 1), (-1, -2)).copy()
        return x, wide, k


CASES = {
    "conv1d": Case((8, 64), (2048,), taps=5, filters=64),
    "fir": Case((1, 1), (1_000_000,), taps=63),
    "conv2d": Case((8, 64), (56, 56), filters=64),
    "conv2d_product": Case((8, 64), (56, 56), filters=64, form="product"),
    "conv2d_nhwc": Case((4, 128), (28, 28), filters=128, form="nhwc"),
    "conv2d_7x7_maps": Case((4, 512), (7, 7), filters=512),
    "conv2d_stride2": Case((8, 64), (56, 56), filters=128, stride=2),
    "conv2d_stem": Case((4, 3), (224, 224), taps=7, filters=64, stride=2),
    "conv2d_dilated": Case((4, 64), (56, 56), filters=64, dilation=2),
    "conv3d": Case((2, 16), (16, 32, 32), filters=32),
    "depthwise": Case((8, 96), (56, 56)),
    "depthwise_5x5": Case((8, 240), (28, 28), taps=5),
    "depthwise_stride2": Case((8, 96), (112, 112), stride=2),
    "maxpool": Case((8, 64), (112, 112), stride=2, form="pool"),
}


def medians(*calls: Callable[[], object], seconds: float = 0.4) -> list[float]:
    """The calls take turns, so that a change in the machine's load touches them alike."""
    times: list[list[float]] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times) < 5:
        times.append([samples(call)[0] for call in calls])
    return list(np.median(times, axis=0))


def measure(case: Case) -> list[float]:
    x, wide, k = case.arrays()
    padded, plain = (tc.define(case.source(padded=flag)) for flag in (True, False))
    found, expected = padded(x, k), plain(wide, k)
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())
    return medians(lambda: padded(x, k, outputs=found), lambda: plain(wide, k, outputs=expected))


def main(names: list[str]) -> None:
    print("| Operator | Padded, ms | Unpadded, ms | Ratio |\n| --- | --- | --- | --- |")
    for name in names or CASES:
        padded, plain = measure(CASES[name])
        print(f"| `{name}` | {padded * 1e3:.2f} | {plain * 1e3:.2f} | {padded / plain:.2f} |")


if __name__ == "__main__":
    main(sys.argv[1:])
