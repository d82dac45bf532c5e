"""The driver of each CUDA device."""

from __future__ import annotations

import os
from collections.abc import Hashable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tcsched.errors import BackendError
from tcsched.runtime.arrays.foreign import SIMULATOR
from tcsched.runtime.cuda.driver import Driver
from tcsched.runtime.cuda.hardware import FORKED, NO_GPU
from tcsched.runtime.cuda.nvrtc import INSTALL, has_bindings
from tcsched.support.lock import COMPILING

_drivers: dict[Hashable, Any] = {}


def device_count() -> int:
    """How many GPUs are visible. Having none is a BackendError."""
    return int(_library().device_count())


def current_device() -> int:
    """The GPU on which a call runs if none of its arrays is on a device."""
    return int(_library().current_device())


def device_name(device: int | None) -> str:
    return {None: "the host", SIMULATOR: "the simulator"}.get(device, f"GPU {device}")


def driver_for(device: int) -> Driver:
    library = None if device == SIMULATOR else _library()
    if device not in _drivers:
        with COMPILING:
            if device not in _drivers:
                _drivers[device] = _new_driver(library, device)
    driver: Driver = _drivers[device]
    return driver


def _new_driver(library: Any, device: int) -> Any:
    if library is None:
        from tcsched.runtime.cuda.simulator import Simulator

        return Simulator()
    if not 0 <= device < (count := library.device_count()):
        raise BackendError(f"there is no GPU {device}: {count} can be seen, numbered from 0")
    return library.Bindings(device) if has_bindings() else library.PyCuda(device)


def pycuda_driver() -> Any:
    """The driver for pycuda's current context, which is where its arrays live."""
    _library()
    from tcsched.runtime.cuda.pycuda_driver import PyCuda, cu, current_device

    if (context := cu.Context.get_current()) is None:
        raise BackendError("pycuda has no context in this thread; push the one of the arrays")
    key = ("pycuda", hash(context))  # unlike a handle, not reused while the driver holds it
    if key not in _drivers:
        _drivers.setdefault(key, PyCuda(current_device(), context))
    return _drivers[key]


def device_at(address: int) -> int | None:
    """The device whose memory is at an address, if there is one."""
    if SIMULATOR in _drivers and _drivers[SIMULATOR].holds(address):
        return SIMULATOR
    driver: Any = driver_for(current_device())
    found: int | None = driver.device_at(address)
    return found


def _library() -> Any:
    library, process = _started()
    if process != os.getpid():
        raise BackendError(FORKED)
    return library


@cache
def _started() -> tuple[Any, int]:
    """The module of the driver that is installed, and the process in which it started CUDA."""
    if not has_bindings() and not find_spec("pycuda"):
        raise BackendError(f"running on a GPU needs cuda-bindings; {INSTALL}; {NO_GPU}")
    library = import_module(f"{__package__}.{'bindings' if has_bindings() else 'pycuda_driver'}")
    library.device_count()
    return library, os.getpid()
