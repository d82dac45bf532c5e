"""What `--device` and `--target` name."""

from __future__ import annotations

import os
from argparse import Namespace
from dataclasses import dataclass

from tcsched.cli.parser import UsageError
from tcsched.errors import BackendError
from tcsched.hardware.gpu import Gpu, named_gpu
from tcsched.hardware.host import Machine, host
from tcsched.hardware.processors import machine_for

_OLDEST = 75  # the first architecture that every supported CUDA compiler has


@dataclass(frozen=True)
class Device:
    """`target` is as in `tc.build`."""

    target: str
    hardware: Machine | Gpu


def device_of(flags: Namespace, default: str = "cpu") -> Device:
    if flags.target is not None:
        return _absent(flags.target)
    target, _, number = (flags.device or default).partition(":")
    if target == "cpu":
        return Device(target, host())
    from tcsched.runtime.cuda.devices import gpu_for

    if number:
        _show_only(int(number))
    try:
        return Device(target, gpu_for(target))
    except BackendError as error:
        way_out = "dump and export take --target sm_75 and later with no GPU"
        which = f"GPU {number}" if number else "a GPU" if target == "cuda" else "the simulator"
        raise BackendError(f"cannot use {which}: {reason(error)}; {way_out}") from None


def reason(error: Exception) -> str:
    """The message, without its advice for Python."""
    from tcsched.runtime.cuda.hardware import NO_GPU

    return str(error).replace(f"; {NO_GPU}", "")


def _absent(name: str) -> Device:
    if name in ("cpu", "cuda", "cuda-sim"):
        raise UsageError(
            f"--target is an architecture such as sm_80 or x86-64-v3; did you mean --device {name}?"
        )
    name = name.removeprefix("cuda:")
    if name.startswith("sm_"):
        if (gpu := named_gpu(name)).architecture < _OLDEST:
            from tcsched.runtime.cuda.nvrtc import compile_cuda

            compile_cuda("", gpu.architecture)  # says so, if this compiler has dropped it
        return Device(f"cuda:{name}", gpu)
    return Device(target := f"cpu:{name.removeprefix('cpu:')}", machine_for(target))


def _show_only(number: int) -> None:
    """Hides the other GPUs before CUDA starts, from PyTorch and the tuner's workers as well."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names is None:
        name = str(number)
    elif not (name := "".join(names.split(",")[number : number + 1]).strip()):
        raise BackendError(f"there is no GPU {number}: CUDA_VISIBLE_DEVICES is {names!r}")
    os.environ["CUDA_VISIBLE_DEVICES"] = name
