"""Calls machine code on arrays, through the builtin that is written in entry.ll."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from tcsched.codegen.faults import Fault
from tcsched.codegen.llvm import abi
from tcsched.expr.nodes import Var
from tcsched.hardware.host import host
from tcsched.runtime.arrays.layout import DATA_OFFSET
from tcsched.runtime.call import Run, Values
from tcsched.runtime.cpu import jit, pool
from tcsched.support.lock import COMPILING

_Enter = Callable[[bytes, Values, Values, bytes], bool | tuple[int, int, int]]

# Between two looks for signals. Each takes the GIL, which a busy thread gives up only after 5 ms.
_PATIENCE_NS = 250_000_000

_MAIN_ON_LINUX = """
declare i32 @getpid()
declare i64 @PyThread_get_thread_native_id()
define internal i1 @is_main_thread() nounwind {
  %process = call i32 @getpid()
  %thread = call i64 @PyThread_get_thread_native_id()
  %first = zext i32 %process to i64
  %is.main = icmp eq i64 %thread, %first
  ret i1 %is.main
}
"""
_MAIN_ON_DARWIN = """
declare i32 @pthread_main_np()
define internal i1 @is_main_thread() nounwind {
  %answer = call i32 @pthread_main_np()
  %is.main = icmp ne i32 %answer, 0
  ret i1 %is.main
}
"""


def source() -> str:
    # An object's type is the last word of its header.
    values = {"data_offset": DATA_OFFSET, "type_offset": DATA_OFFSET - 8}
    values |= {"patience_ns": _PATIENCE_NS, "interrupted": abi.INTERRUPTED}
    is_darwin = sys.platform == "darwin"
    text = pool.ir_of(["signals.ll", "entry.ll", "clock.ll"], is_darwin, values)
    return text + (_MAIN_ON_DARWIN if is_darwin else _MAIN_ON_LINUX)


@cache
def _builtin() -> _Enter:
    library = jit.load(source(), ["tcsched_method"])
    library.detach()
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    create = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    builtin: _Enter = create(library["tcsched_method"], None, None)
    return builtin


class ObjectFile(NamedTuple):
    """A module compiled for this computer, with what a call needs to know of it."""

    code: bytes
    variables: Sequence[str]
    checked: Sequence[Fault]
    uses_pool: bool
    unpolled: Sequence[Sequence[abi.Term]]

    @staticmethod
    def of(module: abi.LlvmModule) -> ObjectFile:
        code = jit.object_code(module.text, host().target)
        uses_pool = f"@{abi.PARALLEL}" in module.text
        return ObjectFile(code, module.variables, module.checked, uses_pool, module.unpolled)

    def polls_enough(self, values: Mapping[str, int]) -> bool:
        """Whether it can be interrupted in good time, with these values of its variables."""
        sizes = {Var(name): values[name] for name in self.variables}
        return all(abi.operations(work, sizes) <= abi.MAX_UNPOLLED for work in self.unpolled)


class NativeCode:
    """A loaded kernel. It stays mapped while this object or a result of `bind` is alive."""

    def __init__(self, kernel: abi.LlvmModule | ObjectFile) -> None:
        with COMPILING:
            self.object = kernel if isinstance(kernel, ObjectFile) else ObjectFile.of(kernel)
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

        def run(inputs: Values, outputs: Values, spans: bytes = b"") -> bool:
            outcome = enter(words, inputs, outputs, spans)
            if outcome is True or outcome is False:
                return outcome
            raise self._failure(*outcome)

        return run

    def _failure(self, status: int, value: int, extent: int) -> Exception:
        if status == abi.OUT_OF_MEMORY:
            return MemoryError("there is not enough memory for the kernel's temporaries")
        return self.object.checked[status - abi.FAILED_CHECK].error(value, extent)
