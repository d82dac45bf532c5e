"""Loads the thread pool, which is written in pool.ll."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from string import Template

from tcsched.codegen.llvm import abi
from tcsched.hardware.cpu import Processor
from tcsched.hardware.host import host, threads_asked
from tcsched.runtime.cpu import jit
from tcsched.support.lock import COMPILING

# A longer spin takes cores from other libraries' threads; a shorter one sleeps between calls.
_SPIN_NS = 100_000
_YIELD_NS = 10_000
_STACK_BYTES = 8 << 20

_X86 = """
define internal void @relax() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}
define internal void @reset_float_mode() nounwind {
  %mode = alloca i32
  store i32 u0x1F80, ptr %mode
  call void @llvm.x86.sse.ldmxcsr(ptr %mode)
  ret void
}
"""
_AARCH64 = """
define internal void @relax() nounwind {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}
define internal void @reset_float_mode() nounwind {
  call void @llvm.aarch64.set.fpcr(i64 0)
  ret void
}
"""


def source(target: Processor, *additions: str) -> str:
    """The pool's IR for a processor and its operating system, with that of some more files."""
    numbers = {"spin_ns": _SPIN_NS, "yield_ns": _YIELD_NS, "stack_bytes": _STACK_BYTES}
    portable = ir_of(["pool.ll", *additions, "clock.ll"], "apple" in target.triple, numbers)
    return portable + (_X86 if target.is_x86 else _AARCH64)


def ir_of(files: Sequence[str], is_darwin: bool, values: Mapping[str, object]) -> str:
    """The runtime's files, joined, with the values of the names that start with a dollar."""
    texts = [Path(__file__).parent.joinpath(name).read_text() for name in files]
    return Template("".join(texts)).substitute(
        values,
        report=abi.REPORT,
        worker=abi.WORKER,
        clock=6 if is_darwin else 1,  # CLOCK_MONOTONIC
        set_mask=3 if is_darwin else 2,  # SIG_SETMASK
    )


def symbols() -> dict[str, int]:
    """The addresses of the functions that a kernel calls. No thread starts until it does."""
    with COMPILING:
        return _load()


@cache
def _load() -> dict[str, int]:
    threads = host().threads
    files, parallel, counts = ["stop.ll"], abi.PARALLEL, {"tcsched_threads": threads}
    if sys.platform == "linux":
        files, parallel = [*files, "affinity.ll", "openmp.ll"], "tcsched_parallel_within_mask"
        counts["tcsched_least_threads"] = threads if threads_asked() else 1
    stop, forget = "tcsched_stop_idle_workers", "tcsched_forget_workers"
    library = jit.load(source(host().target, *files), [parallel, abi.CLAIM, stop, forget, *counts])
    library.detach()  # workers are still inside it when the interpreter ends
    for name, count in counts.items():
        ctypes.c_int64.from_address(library[name]).value = count
    os.register_at_fork(before=ctypes.CFUNCTYPE(None)(library[stop]))
    # A server may fork in C, where Python's hooks do not run. glibc links pthread_atfork
    # statically, as a call of this with one more argument.
    at_fork = ctypes.CDLL(None)[
        "__register_atfork" if sys.platform == "linux" else "pthread_atfork"
    ]
    if at_fork(None, None, ctypes.c_void_p(library[forget]), None):
        raise MemoryError("there is not enough memory for the thread pool")
    return {abi.PARALLEL: library[parallel], abi.CLAIM: library[abi.CLAIM]}
