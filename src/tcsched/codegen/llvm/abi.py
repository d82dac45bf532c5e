"""How the runtime calls a kernel, and what a kernel may call.

A kernel is `i32 @kernel(ptr %arguments, ptr %report)`. The arguments are 64-bit words: the address
of element (0, ..., 0) of each input and each output, then the value of each of `Module.variables`.
The threads of a call share the report, a `REPORT`. It has the status so far, and then the value and
the extent of the check that failed first.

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

from tcsched.codegen.faults import Fault

ENTRY, PARAMETERS = "kernel", "ptr %arguments, ptr %report"
PARALLEL, CLAIM = "tcsched_parallel", "tcsched_claim"
REPORT = "{ i32, i64, i64 }"

# What a kernel returns. FAILED_CHECK + n stands for `Module.checked[n]`.
OK, OUT_OF_MEMORY, FAILED_CHECK = 0, 1, 2


@dataclass(frozen=True)
class Module:
    """A kernel as LLVM IR, with no target triple or data layout of its own."""

    text: str
    variables: tuple[str, ...]
    checked: tuple[Fault, ...]
