"""The names of the `tensor_comprehensions` package, so that its programs need only a new import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tcsched.compat.options import Options
from tcsched.errors import ArgumentError, warn_user

__all__ = [
    "GlobalDebugInit",
    "Options",
    "autotuner_default_options",
    "small_size_autotuner_options",
]

# Settings for `op.autotune(*inputs, **settings)`.
autotuner_default_options: dict[str, Any] = {"generations": 5, "pop_size": 16}
small_size_autotuner_options: dict[str, Any] = {"generations": 1, "pop_size": 5}

_SWITCH = {"": True, "true": True, "1": True, "false": False, "0": False}


def GlobalDebugInit(flags: Sequence[str]) -> bool:
    """Takes a command line such as `["tc", "--dump_cuda=true"]`. Any other flag gives a warning.

    `--dump_cuda` prints each CUDA kernel when it is generated.
    """
    if not isinstance(flags, list | tuple) or not all(isinstance(flag, str) for flag in flags):
        raise ArgumentError("GlobalDebugInit takes a list such as ['tc', '--dump_cuda=true']")
    for position, flag in enumerate(flags):
        name, _, value = flag.partition("=")
        if name in ("--dump_cuda", "-dump_cuda"):
            if value.lower() not in _SWITCH:
                raise ArgumentError(f"--dump_cuda takes true or false, not {value!r}")
            from tcsched.runtime.cuda import debug

            debug.dump_source = _SWITCH[value.lower()]
        elif position or flag.startswith("-"):  # the first item is a program's name
            warn_user(f"the flag {flag!r} is ignored; the only one is --dump_cuda")
    return True
