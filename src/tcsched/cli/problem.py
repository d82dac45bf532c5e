"""An operator at fixed sizes: what every command works on."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tcsched.errors import ArgumentError, counted
from tcsched.expr.nodes import Binary, Call, Compare, Node, Unary
from tcsched.expr.sizes import shape_of
from tcsched.expr.traverse import walk
from tcsched.expr.types import BOOL, INDEX
from tcsched.loopnest.nest import state_of
from tcsched.op import Op
from tcsched.runtime.arrays.arguments import Array
from tcsched.runtime.arrays.layout import allocator
from tcsched.runtime.call import as_tuple
from tcsched.tune.measure.expected import chunks
from tcsched.tune.measure.inputs import count_points

Arrays = Sequence[tuple[str | None, Any]]  # inputs, each with its name or None

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Vendor(NamedTuple):
    """`call` takes a problem's inputs, as arrays of `library`: "NumPy" or "PyTorch"."""

    library: str
    call: Callable[..., Any]


@dataclass(eq=False)
class Problem(ABC):
    """Nothing is allocated until `inputs` is called, so a problem may be of any size.

    `shapes` stands for the inputs in `op.compile` and `op.autotune`. `given` has the inputs that
    the user supplied, by name. `name` is the one that the user chose for the kernel's code.
    `note` is for whoever will call the kernel from elsewhere.
    """

    op: Op
    shapes: tuple[Any, ...]
    name: str | None
    label: str
    given: dict[str, Any]
    note = ""

    def __post_init__(self) -> None:
        self.unscheduled = state_of(self.op.loop_nest(*self.shapes))
        self.program = self.unscheduled.program

    @cached_property
    def flops(self) -> int:
        """The operations on data. A multiply-add is two, and a builtin or a comparison is one."""
        return sum(
            count_points(stage.axes, {})
            * (sum(map(_operations, set(walk(stage.value)))) + (stage.reducer is not None))
            for stage in self.program.stages
        )

    @cached_property
    def bytes(self) -> int:
        """Those of the inputs and the results."""
        buffers = (*self.program.inputs, *self.program.outputs)
        return sum(math.prod(shape_of(buffer, {})) * buffer.dtype.size for buffer in buffers)

    def require_memory(self, copies: float = 1) -> None:
        """Refuses a problem whose arrays do not fit in memory that many times."""
        if (needed := self.bytes * copies) > (installed := _memory()):
            raise ArgumentError(
                f"{self.label} is too large: it needs {needed / 2**30:,.1f} GiB of memory, "
                f"and this machine has {installed / 2**30:,.1f} GiB"
            )

    def inputs(self, seed: int = 0) -> tuple[Any, ...]:
        """The inputs that were given, and random ones for the rest."""
        self.require_memory()
        names = [buffer.name for buffer in self.program.inputs]
        if self.given.keys() >= set(names):
            return tuple(self.given[name] for name in names)
        return self._drawn(seed)

    def fault(self, inputs: Sequence[Any], outputs: Any) -> str:
        """What is wrong with these results, or nothing."""
        results = [np.asarray(x) for x in as_tuple(outputs)]
        for buffer, result in zip(self.program.outputs, results, strict=True):
            shape, dtype = shape_of(buffer, {}), buffer.dtype.numpy
            if (result.shape, result.dtype) != (shape, dtype):
                return f"gave {result.dtype} {result.shape}, not {dtype} {shape}"
        return self._fault(inputs, results)

    def vendor(self, on_gpu: bool) -> Vendor | None:
        """The same computation in a vendor's library, which need not be installed."""
        return None

    @abstractmethod
    def _fault(self, inputs: Sequence[Any], results: list[Array]) -> str: ...

    def _drawn(self, seed: int) -> tuple[Any, ...]:
        """Values of full precision, drawn a piece at a time so that they need no second copy."""
        rng, arrays = np.random.default_rng(seed), []
        for buffer in self.program.inputs:
            arrays.append(allocator(buffer.name, shape_of(buffer, {}), buffer.dtype.numpy)())
            for piece in chunks(arrays[-1]):
                if buffer.dtype.is_float:
                    piece[...] = rng.uniform(-1, 1, piece.size)
                else:
                    piece[...] = rng.integers(-128, 128, piece.size, np.int8)
        return tuple(arrays)


def _operations(item: Node) -> int:
    match item:
        case Call():
            return 2 if item.name == "fma" else 1
        case Compare():
            return item.left.dtype is not INDEX
        case Binary() | Unary():
            return item.dtype not in (INDEX, BOOL)
    return 0


def _memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # the file is absent, or says "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def by_name(subject: str, names: Sequence[str], arrays: Arrays) -> dict[str, Any]:
    """Values with no name go, in order, to the inputs that no other value names."""
    given: dict[str, Any] = {}
    for name, value in arrays:
        if name in given:
            raise ArgumentError(f"the input {name!r} is given twice")
        if name is not None and name not in names:
            raise ArgumentError(f"{subject} has no input {name!r}, only {', '.join(names)}")
        if name is not None:
            given[name] = value
    if len(arrays) != len(names):
        missing = [name for name in names if name not in given]
        raise ArgumentError(
            f"{subject} takes {counted(len(names), 'input')} ({', '.join(names)}), "
            f"got {len(arrays)}"
            + (f", and none for {', '.join(missing)}" if 0 < len(given) == len(arrays) else "")
        )
    rest = [name for name in names if name not in given]
    return given | dict(zip(rest, [value for name, value in arrays if name is None], strict=True))
