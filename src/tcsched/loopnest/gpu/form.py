"""The rules of form for loops that a GPU primitive has touched. Every step is held to them."""

from __future__ import annotations

from tcsched.expr.stmt import GPU_AXES, TENSOR_KINDS
from tcsched.expr.tree import Loop, Path
from tcsched.loopnest.gpu.axes import check_bound
from tcsched.loopnest.gpu.doubling import check_doubled
from tcsched.loopnest.gpu.tensorize import check_tensorized


def check_gpu_form(path: Path, loop: Loop) -> None:
    if loop.kind in GPU_AXES:
        check_bound(path, loop)
    if loop.kind in TENSOR_KINDS:
        check_tensorized(path, loop)
    if any(storage.doubled for storage in loop.storages):
        check_doubled(loop)
