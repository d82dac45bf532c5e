"""Calls machine code on arrays, through the builtin that is written in entry.ll."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from string import Template
from typing import Any, NamedTuple, Protocol

from tcsched.codegen.faults import Fault
from tcsched.codegen.llvm import abi
from tcsched.runtime import jit, pool
from tcsched.runtime.arrays import DATA_OFFSET, Arrays, span_of
from tcsched.runtime.lock import COMPILING
from tcsched.runtime.machine import host

Arguments = tuple[Any, ...]
_Enter = Callable[[bytes, Arguments, Arguments, bytes], bool | tuple[int, int, int]]


class Run(Protocol):
    def __call__(self, inputs: Arguments, outputs: Arguments, spans: bytes = b"", /) -> bool:
        """False if nothing ran, as an address is null or an output meets another of `spans`."""


def spans_of(arrays: Arrays) -> bytes:
    """The `span_of` each array, as a `Run` takes them."""
    ends = [end for array in arrays for end in span_of(array.shape, array.strides, array.itemsize)]
    return struct.pack(f"{len(ends)}q", *ends)


def source() -> str:
    text = Path(__file__).with_name("entry.ll").read_text()
    # An object's type is the last word of its header.
    offsets = {"data_offset": DATA_OFFSET, "type_offset": DATA_OFFSET - 8}
    return Template(text).substitute(offsets, report=abi.REPORT)


@cache
def _builtin() -> _Enter:
    library = jit.load(source(), ["tcsched_method"])
    library.detach()
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    create = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    builtin: _Enter = create(library["tcsched_method"], None, None)
    return builtin


class Object(NamedTuple):
    """A module compiled for this computer, with what a call needs to know of it."""

    code: bytes
    variables: Sequence[str]
    checked: Sequence[Sequence[str]]  # the fields of each `Fault`
    uses_pool: bool

    @staticmethod
    def of(module: abi.Module) -> Object:
        code = jit.object_code(module.text, host().target)
        return Object(code, module.variables, module.checked, f"@{abi.PARALLEL}" in module.text)


class NativeCode:
    """A loaded kernel. It stays mapped while this object or a result of `bind` is alive."""

    def __init__(self, kernel: abi.Module | Object) -> None:
        with COMPILING:
            self.object = kernel if isinstance(kernel, Object) else Object.of(kernel)
            self._enter = _builtin()
            imports = pool.symbols() if self.object.uses_pool else {}
            self._library = jit.link(self.object.code, [abi.ENTRY], imports)

    def bind(self, values: Mapping[str, int]) -> Run:
        """The kernel with its variables set, as a function of tuples of inputs and outputs.

        That function checks nothing: each item must be an ndarray with the expected layout, or the
        address of such memory as an int.
        """
        variables = [values[name] for name in self.object.variables]
        words = struct.pack(f"Q{len(variables)}q", self._library[abi.ENTRY], *variables)
        enter = self._enter

        def run(inputs: Arguments, outputs: Arguments, spans: bytes = b"") -> bool:
            outcome = enter(words, inputs, outputs, spans)
            if outcome is True or outcome is False:
                return outcome
            raise self._failure(*outcome)

        return run

    def _failure(self, status: int, value: int, extent: int) -> Exception:
        if status == abi.OUT_OF_MEMORY:
            return MemoryError("there is not enough memory for the kernel's temporaries")
        return Fault(*self.object.checked[status - abi.FAILED_CHECK]).error(value, extent)
