"""How the runtime calls a kernel, and what a kernel may call.

A kernel is `i32 @kernel(ptr %arguments, ptr %report)`. The arguments are 64-bit words: the address
of element (0, ..., 0) of each input and each output, then the value of each of its `variables`.
The threads of a call share the report, a `REPORT`. It has the status so far, the value and the
extent of the check that failed first, and a function `i1 poll(ptr report)`. Long loops call that
now and then, on any thread. If it gives true, it has set the status, and the kernel stops.

A kernel takes its memory before it writes anything, so OUT_OF_MEMORY leaves the outputs alone.

Besides the C library, a kernel calls only the thread pool:

    void @tcsched_parallel(ptr %task, ptr %context, i64 %count)
    i1   @tcsched_claim(ptr %worker, ptr %range)

`tcsched_parallel` runs `void task(ptr context, ptr worker)` on the calling thread and at most once
on each other thread, and returns when all of those calls have. A task calls `tcsched_claim` until
it gives false; each true fills `range` with two i64, begin < end. Together the ranges cover
0..count once. A task that fails returns early, and the rest of the work may then be left undone,
unless it had claimed nothing and is not on the calling thread.

A worker starts as a `WORKER`: the number of its thread, which is 0 for the caller, and a place for
the report. If the task fills that, the caller polls while it waits for the other threads.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tcsched.codegen.faults import Fault
from tcsched.expr.nodes import Expr, Var
from tcsched.expr.sizes import index_value

ENTRY, PARAMETERS = "kernel", "ptr %arguments, ptr %report"
PARALLEL, CLAIM = "tcsched_parallel", "tcsched_claim"
REPORT, WORKER = "{ i32, i64, i64, ptr }", "{ i64, ptr }"

# What a kernel returns. FAILED_CHECK + n stands for `LlvmModule.checked[n]`.
INTERRUPTED, OK, OUT_OF_MEMORY, FAILED_CHECK = -1, 0, 1, 2

# Operations between two polls. They take a few tenths of a second if every read misses the caches.
MAX_UNPOLLED = 1 << 26

Term = tuple[Sequence[Expr], float]  # loops' counts, and the operations of one iteration


def operations(work: Iterable[Term], sizes: Mapping[Var, int]) -> float:
    return sum(n * math.prod(max(index_value(x, sizes), 0) for x in counts) for counts, n in work)


class LlvmModule(NamedTuple):
    """A kernel as LLVM IR, with no target triple or data layout of its own.

    `unpolled` has the work of each loop that has no poll, but is long at some sizes.
    """

    text: str
    variables: tuple[str, ...]
    checked: tuple[Fault, ...]
    unpolled: tuple[Sequence[Term], ...] = ()
