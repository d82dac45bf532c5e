"""What `--device` and `--target` name."""

from __future__ import annotations

import os
from argparse import Namespace

from tcsched.cli.parser import DEVICES, UsageError
from tcsched.errors import BackendError
from tcsched.hardware.gpu import Gpu
from tcsched.targets import Target, target_named

_OLDEST = 75  # the first architecture that every supported CUDA compiler has


def target_of(flags: Namespace, default: str = "cpu") -> Target:
    """The target with its hardware found, so that a missing device is reported at once."""
    if flags.target is not None:
        return _absent(flags.target)
    name, _, number = (flags.device or default).partition(":")
    target = target_named(name)
    if number:
        _show_only(int(number))
    try:
        return target.on(target.hardware)
    except BackendError as error:
        if not target.is_gpu:
            raise
        way_out = "dump and export take --target sm_75 and later with no GPU"
        which = f"GPU {number}" if number else "the simulator" if target.is_simulated else "a GPU"
        raise BackendError(f"cannot use {which}: {reason(error)}; {way_out}") from None


def reason(error: Exception) -> str:
    """The message, without its advice for Python."""
    from tcsched.runtime.cuda.hardware import NO_GPU

    return str(error).replace(f"; {NO_GPU}", "")


def _absent(name: str) -> Target:
    if name in DEVICES:
        raise UsageError(
            f"--target is an architecture such as sm_80 or x86-64-v3; did you mean --device {name}?"
        )
    name = name.removeprefix("cuda:")
    family = "cuda" if name.startswith("sm_") else "cpu"
    target = target_named(f"{family}:{name.removeprefix('cpu:')}")
    if isinstance(gpu := target.hardware, Gpu) and gpu.architecture < _OLDEST:
        from tcsched.runtime.cuda.nvrtc import compile_cuda

        compile_cuda("", gpu.architecture)  # says so, if this compiler has dropped it
    return target


def _show_only(number: int) -> None:
    """Hides the other GPUs before CUDA starts, from PyTorch and the tuner's workers as well."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names is None:
        name = str(number)
    elif not (name := "".join(names.split(",")[number : number + 1]).strip()):
        raise BackendError(f"there is no GPU {number}: CUDA_VISIBLE_DEVICES is {names!r}")
    os.environ["CUDA_VISIBLE_DEVICES"] = name
