"""Checks a candidate's results, at full size, against those of the default schedule."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tcsched.expr.nodes import Expr, Load, Var
from tcsched.expr.sizes import shape_of
from tcsched.expr.stage import Program
from tcsched.expr.traverse import walk
from tcsched.runtime.arrays.arguments import Array

# By the least precise float in the program. A reordered sum stays well within these.
_TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 1e-4, "float64": 1e-11}
_CHUNK = 1 << 16
_BYTES_A_SECOND = 3e8


class ExpectedOutputs:
    def __init__(self, program: Program, outputs: Sequence[Array]) -> None:
        self._program, self.outputs = program, outputs
        # Reading a 16-bit input rounds nothing.
        values = [x for x in walk(program) if isinstance(x, Expr) and not isinstance(x, Load)]
        computed = {value.dtype.label for value in values}
        computed |= {stage.target.dtype.label for stage in program.stages}
        self.tolerance = max([_TOLERANCES.get(label, 0.0) for label in computed], default=0.0)
        self.seconds = sum(array.nbytes for array in outputs) / _BYTES_A_SECOND  # for one check
        summaries = [_summary(array) for array in outputs]
        self.finite = sum(count for count, _ in summaries)
        self.is_finite = self.finite == sum(array.size for array in outputs)
        self._scales = [scale for _, scale in summaries]

    def poison(self) -> list[Array]:
        """Outputs in which every element is wrong, so that one that is not written shows."""
        arrays, neutral = [], self._program.neutral
        for buffer, right in zip(self._program.outputs, self.outputs, strict=True):
            if buffer.name in neutral:
                arrays.append(np.full_like(right, neutral[buffer.name]))
            elif buffer.dtype.is_float:
                arrays.append(np.full_like(right, math.nan))
                arrays[-1][right != right] = 0
            else:
                arrays.append(np.asarray(~right))
        return arrays

    def fault(self, outputs: Sequence[Array]) -> str:
        for buffer, error in zip(self._program.outputs, self.errors(outputs), strict=True):
            if error > self.tolerance * buffer.dtype.is_float:
                return f"gave a wrong result for {buffer.name!r}"
        return ""

    def errors(self, outputs: Sequence[Array]) -> Array:
        """For each output the greatest relative error, and at most 1.

        Terms can cancel, so an error is relative to its element plus a typical one.
        """
        found = np.zeros(len(outputs))
        for n, (right, got) in enumerate(zip(self.outputs, outputs, strict=True)):
            for a, b in zip(chunks(got), chunks(right), strict=True):
                if np.array_equal(a, b):
                    continue
                differs = (a != b) & ((a == a) | (b == b))
                a, b = a[differs].astype(float), b[differs].astype(float)
                with np.errstate(all="ignore"):
                    error = np.fmin(np.abs(a - b) / (np.abs(b) + self._scales[n]), 1)
                # Large integers can differ and yet be one float.
                found[n] = np.maximum(error, np.finfo(float).tiny).max(initial=found[n])
        return found


def blank_outputs(program: Program, sizes: Mapping[Var, int]) -> list[Array]:
    neutral = program.neutral
    return [
        np.full(shape_of(b, sizes), neutral.get(b.name, 0), b.dtype.numpy) for b in program.outputs
    ]


def chunks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _summary(array: Array) -> tuple[int, float]:
    """How many elements are finite, and a typical size, which a few huge ones do not sway."""
    count = sum(int(np.isfinite(chunk).sum()) for chunk in chunks(array))
    sample = np.abs(array.reshape(-1)[:: array.size // 4099 | 1].astype(float))
    sample = sample[np.isfinite(sample) & (sample > 0)]
    return count, float(np.median(sample)) if sample.size else 0.0
