"""How the runtime calls a kernel, and what a kernel may call.

A kernel is `i32 @kernel(ptr %arguments)`. The arguments are 64-bit words: the address of element
(0, ..., 0) of each input and each output, then the value of each of `Module.variables`.

Besides the C library, a kernel calls only the thread pool:

    void @tcsched_parallel(ptr %task, ptr %context, i64 %count)
    i1   @tcsched_claim(ptr %worker, ptr %range)

`tcsched_parallel` runs `void task(ptr context, ptr worker)` on the calling thread and at most once
on each other thread, and returns when all of those calls have. A task calls `tcsched_claim` until
it gives false; each true fills `range` with two i64, begin < end. Together the ranges cover
0..count once. A task that fails returns early, and the rest of the work may then be left undone.
"""

from __future__ import annotations

from dataclasses import dataclass

ENTRY = "kernel"
PARALLEL, CLAIM = "tcsched_parallel", "tcsched_claim"

# What a kernel returns. BAD_SUBSCRIPT + n names `Module.checked[n]`.
OK, OUT_OF_MEMORY, BAD_SUBSCRIPT = 0, 1, 2


@dataclass(frozen=True)
class Module:
    """A kernel as LLVM IR, with no target triple or data layout of its own."""

    text: str
    variables: tuple[str, ...]
    checked: tuple[str, ...]
