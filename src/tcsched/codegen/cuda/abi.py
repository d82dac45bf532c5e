"""What the CUDA emitter hands to the runtime: source text, and the launches that run it."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tcsched.codegen.faults import Fault
from tcsched.expr.nodes import Buffer, Expr, Var

ALIGNMENT = 16  # bytes, of every array that the emitter was not told is unaligned
REPORT = struct.Struct("i4xq")  # the number of the check that failed first, and its value

Check = tuple[Fault, Expr]  # with the extent that it compares with


@dataclass(frozen=True)
class Launch:
    """One run of the `extern "C"` kernel `name`. It is skipped if the grid is empty.

    Its parameters are, in order: the address of element (0, ..., 0) of each of `buffers`; a
    `long long` for each of `scalars`; and, if `checks`, the address of the call's `REPORT`.
    """

    name: str
    grid: tuple[Expr, Expr, Expr]
    block: tuple[int, int, int]
    dynamic_shared: int  # bytes
    buffers: tuple[str, ...]  # names of inputs, outputs and temporaries
    scalars: tuple[Var, ...]  # sizes, strides, and the variables of the `Repeat`s around it
    checks: bool


@dataclass(frozen=True)
class Repeat:
    """A loop on the host, for start <= var < stop."""

    var: Var
    start: Expr
    stop: Expr
    body: tuple[Step, ...]


Step = Launch | Repeat


@dataclass(frozen=True)
class CudaModule:
    """`steps` run in order on one stream. `temporaries` are row-major and start with any contents.

    The report starts as zeros. `checked[n]` has the number n + 1, negated if it is for an overflow.
    An atomic update of a narrow element rewrites the aligned 4 bytes around it.
    """

    text: str
    steps: tuple[Step, ...]
    temporaries: tuple[Buffer, ...]
    checked: tuple[Check, ...]

    @property
    def launches(self) -> list[Launch]:
        """Each one once, those inside loops included."""
        return list(_launches(self.steps))


def _launches(steps: Sequence[Step]) -> Iterator[Launch]:
    for step in steps:
        yield from _launches(step.body) if isinstance(step, Repeat) else (step,)
