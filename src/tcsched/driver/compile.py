"""From a loop nest to a kernel: which target, which schedule, and which kind of kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tcsched.compat.options import ANSWERS, Options
from tcsched.driver.kernel import Kernel
from tcsched.driver.targets import is_cuda
from tcsched.errors import ArgumentError
from tcsched.hardware.host import Machine
from tcsched.hardware.processors import machine_for
from tcsched.loopnest.schedule import Schedule
from tcsched.runtime.arrays.foreign import device_name, host_view
from tcsched.support.lock import COMPILING

if TYPE_CHECKING:
    from tcsched.loopnest.nest import LoopNest
    from tcsched.tune.db.identity import Hardware

Choice = Schedule | Options | None


def build(
    nest: LoopNest,
    target: str = "cpu",
    schedule: Schedule | None = None,
    *,
    options: Choice = None,
    cache: Any = True,
) -> Kernel:
    """Compiles a nest as it is scheduled, or with `schedule` applied to a copy of it.

    A nest with no steps gets the schedule that the tuner stored in `cache`, or else the default
    one, which starts from the preset in `options`.
    """
    with COMPILING:
        from tcsched.loopnest.nest import LoopNest

    if not isinstance(nest, LoopNest):
        raise ArgumentError(f"build takes a LoopNest, not {type(nest).__name__}")
    return build_for(nest, target, chosen(schedule, options), cache)


def build_for(
    nest: LoopNest, target: str, choice: Choice, cache: Any, device: int | None = None
) -> Kernel:
    with COMPILING:
        nest = scheduled(nest, choice, target, cache, device)
        if not is_cuda(target):
            return Kernel(nest, target)
        from tcsched.driver.cuda_kernel import CudaKernel

        return CudaKernel(nest, target, device=device)


def chosen(schedule: Any, options: Any, side: int = 0) -> Choice:
    """What `schedule=` and `options=` ask for. Of a [forward, backward] pair, `side` picks one."""
    if schedule is not None and options is not None:
        raise ArgumentError("give schedule= or options=, not both")
    given = options if schedule is None else schedule
    pair = given if isinstance(given, list | tuple) and len(given) == 2 else [given, given]
    if schedule is None:
        pair = [Options(item) if isinstance(item, str) else item for item in pair]
    for item in pair:
        if not isinstance(item, Choice):
            takes = "options= takes an Options or" if schedule is None else "schedule= takes"
            hint = "; pass its .schedule" if hasattr(type(item), "schedule") else ""
            raise ArgumentError(f"{takes} a Schedule, not {type(item).__name__}{hint}")
    choice: Choice = pair[side]
    return choice


def scheduled(
    nest: LoopNest, choice: Choice, target: str, cache: Any = True, device: int | None = None
) -> LoopNest:
    """The loops that `build` compiles."""
    from tcsched.loopnest.nest import nest_of, state_of
    from tcsched.tune.db.lookup import look_up
    from tcsched.tune.replay import apply_found, apply_given

    state, simulated = state_of(nest), target == "cuda-sim"

    is_cuda(target)
    if not isinstance(choice, Schedule) and (nest.schedule.steps or target == "reference"):
        return nest
    hardware = None if target == "reference" else _hardware(target, device)
    if isinstance(choice, Schedule):
        return nest_of(apply_given(state, choice, hardware))
    assert hardware is not None
    if choice == Options("single_thread"):
        if not isinstance(hardware, Machine):
            return nest  # with no loop bound to a GPU axis, one thread does it all
        hardware = replace(hardware, threads=1)
    elif found := apply_found(
        state, hardware, look_up(state.program, hardware, cache, simulated=simulated)
    ):
        return nest_of(found)
    if choice is not None and ANSWERS[choice.preset]:
        from tcsched.autoschedule.preset import apply_preset

        return nest_of(apply_preset(state, hardware, ANSWERS[choice.preset]))
    from tcsched.autoschedule.default import apply_default

    return nest_of(apply_default(state, hardware))


def _hardware(target: str, device: int | None) -> Hardware:
    if not is_cuda(target):
        return machine_for(target)
    from tcsched.runtime.cuda.devices import gpu_for

    return gpu_for(target, device)


def placed(values: Sequence[Any], subjects: Sequence[str], target: Any) -> tuple[str, int | None]:
    """The target of a call, and the device that holds its arrays, if any does."""
    on_gpu = target is not None and is_cuda(target)
    devices = list(map(device_name, values))
    away = next((n for n, device in enumerate(devices) if device != "cpu"), None)
    if away is None:
        return target or "cpu", None
    where = f"{subjects[away]} is on {devices[away]}"
    for value, subject, device in zip(values, subjects, devices, strict=True):
        # The CUDA array interface does not say which GPU, so `device_of` compares those.
        is_beside = device == devices[away] or {device[:4], devices[away][:4]} == {"cuda"}
        if not is_beside and (device != "cpu" or _is_host_array(value, subject)):
            raise ArgumentError(f"{where} but {subject} is on {device}; move them to one device")
    if not devices[away].startswith("cuda"):
        raise ArgumentError(f"{where}, and tcsched runs only on the CPU and on CUDA devices")
    if target is not None and not on_gpu:
        raise ArgumentError(f"{where}, but target={target!r} runs on the CPU")
    from tcsched.runtime.cuda.arrays import device_of
    from tcsched.runtime.cuda.devices import SIMULATOR

    number = device_of([x for x, device in zip(values, devices, strict=True) if device != "cpu"])
    return target or ("cuda-sim" if number == SIMULATOR else "cuda"), number


def _is_host_array(value: Any, subject: str) -> bool:
    """A scalar or a shape may go with any device, and what is no array is refused as such later."""
    view = host_view(value, subject)
    return isinstance(value, list) if view is None else view.ndim > 0
