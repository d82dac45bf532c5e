"""`GlobalDebugInit`, and the printing of CUDA kernels that it turns on."""

from __future__ import annotations

from collections.abc import Sequence

from tcsched.errors import ArgumentError, warn_user
from tcsched.runtime.artifact import Artifact
from tcsched.targets import Target

_SWITCH = {"": True, "true": True, "1": True, "false": False, "0": False}
dump_cuda = False


def dump(target: Target, artifact: Artifact) -> None:
    if dump_cuda and target.is_gpu:
        print(target.source(artifact), flush=True)


def GlobalDebugInit(flags: Sequence[str]) -> bool:
    """Takes a command line such as `["tc", "--dump_cuda=true"]`. Any other flag gives a warning.

    `--dump_cuda` prints each CUDA kernel when it is generated or read from the cache.
    """
    global dump_cuda
    if not isinstance(flags, list | tuple) or not all(isinstance(flag, str) for flag in flags):
        raise ArgumentError("GlobalDebugInit takes a list such as ['tc', '--dump_cuda=true']")
    for position, flag in enumerate(flags):
        name, _, value = flag.partition("=")
        if name in ("--dump_cuda", "-dump_cuda"):
            if value.lower() not in _SWITCH:
                raise ArgumentError(f"--dump_cuda takes true or false, not {value!r}")
            dump_cuda = _SWITCH[value.lower()]
        elif position or flag.startswith("-"):  # the first item is a program's name
            warn_user(f"the flag {flag!r} is ignored; the only one is --dump_cuda")
    return True
