"""What kernels are compiled for, and which target a call takes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tcsched.errors import ArgumentError
from tcsched.runtime.arrays.foreign import device_name, host_view
from tcsched.targets.base import Target
from tcsched.targets.cpu import Cpu
from tcsched.targets.cuda import Cuda, SimulatedCuda, name_for
from tcsched.targets.reference import Reference

__all__ = ["TARGETS", "Target", "target_for", "target_named"]

TARGETS: dict[str, type[Target]] = {
    "cpu": Cpu,
    "reference": Reference,
    "cuda": Cuda,
    "cuda-sim": SimulatedCuda,
}


def target_named(name: Any, device: int | None = None) -> Target:
    """The target for `target=`. A name that is not one is an ArgumentError."""
    if not isinstance(name, str):
        raise ArgumentError(f"target must be a string, not {type(name).__name__}; {_known()}")
    family, colon, _ = name.partition(":")
    if (kind := TARGETS.get(family)) is None or (colon and not kind.name_pattern):
        raise ArgumentError(f"{name!r} is not a target; {_known()}")
    return _made(kind, name, device)


@lru_cache(maxsize=64)
def _made(kind: type[Target], name: str, device: int | None) -> Target:
    target = kind(name, device)
    return target if target.is_present else target.on(target.hardware)  # which checks the name


def _known() -> str:
    names = [*TARGETS, *[kind.name_pattern for kind in TARGETS.values() if kind.name_pattern]]
    return f"the targets are {', '.join(map(repr, names[:-1]))} and {names[-1]!r}"


def target_for(
    values: Sequence[Any], subjects: Sequence[str], name: Any, default: str = "cpu"
) -> Target:
    """The target that is named, or else the one where the arrays of a call live.

    `subjects` say what each value is, for errors. Arrays on the host take the `default`.
    """
    named = None if name is None else target_named(name)
    devices = list(map(device_name, values))
    away = next((n for n, device in enumerate(devices) if device != "cpu"), None)
    if away is None:
        return named or target_named(default)
    where = f"{subjects[away]} is on {devices[away]}"
    for value, subject, device in zip(values, subjects, devices, strict=True):
        # The CUDA array interface does not say which GPU, so `device_of` compares those.
        is_beside = device == devices[away] or {device[:4], devices[away][:4]} == {"cuda"}
        if not is_beside and (device != "cpu" or _is_host_array(value, subject)):
            raise ArgumentError(f"{where} but {subject} is on {device}; move them to one device")
    if not devices[away].startswith("cuda"):
        raise ArgumentError(f"{where}, and tcsched runs only on the CPU and on CUDA devices")
    if named and not named.is_gpu:
        raise ArgumentError(f"{where}, but target={name!r} runs on the CPU")
    from tcsched.runtime.cuda.arrays import device_of

    number = device_of([x for x, device in zip(values, devices, strict=True) if device != "cpu"])
    return target_named(name or name_for(number), number)


def _is_host_array(value: Any, subject: str) -> bool:
    """A scalar or a shape may go with any device, and what is no array is refused as such later."""
    view = host_view(value, subject)
    return isinstance(value, list) if view is None else view.ndim > 0
