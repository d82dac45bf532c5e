"""Writes a kernel as files for a C or C++ program that has neither Python nor tcsched."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from tcsched.autoschedule.default import apply_default
from tcsched.errors import ArgumentError, ScheduleError
from tcsched.hardware.gpu import Gpu
from tcsched.hardware.host import Machine
from tcsched.loopnest.state import ScheduledProgram
from tcsched.support.lock import COMPILING
from tcsched.support.writing import write_whole
from tcsched.targets.export.cpu import object_file
from tcsched.targets.export.cuda import source_file
from tcsched.targets.export.header import header_file
from tcsched.targets.export.interface import interface_of
from tcsched.targets.export.names import checked_name

_SUFFIXES = (".h", ".o", ".cu")


def export(
    state: ScheduledProgram, machine: Machine | Gpu, path: Any, name: Any
) -> tuple[Path, Path]:
    """The paths of the header and of the code."""
    hardware = machine if isinstance(machine, Gpu) else machine.target
    stem = _stem(path)
    name = checked_name(stem.name if name is None else name)
    with COMPILING:
        _require_proof(state, machine)
        interface = interface_of(state, name)
        if isinstance(hardware, Gpu):
            suffix, code = ".cu", source_file(interface, state.tree, hardware).encode()
        else:
            suffix, code = ".o", object_file(interface, state.lower_for_cpu(), hardware)
        header = header_file(interface, hardware).encode()
    paths = Path(f"{stem}.h"), Path(f"{stem}{suffix}")
    write_whole(dict(zip(paths, (header, code), strict=True)))
    return paths


def _require_proof(state: ScheduledProgram, machine: Machine | Gpu) -> None:
    """Python finishes some proofs at each call's sizes, which C cannot. The default schedule does
    not depend on them: it fuses only loops whose iterations it knows to be independent."""
    if not (sizes := state.unproved_sizes()):
        return
    if state.schedule != apply_default(ScheduledProgram.of(state.program), machine).schedule:
        raise ScheduleError(
            f"this schedule can be proved only for given values of {', '.join(map(str, sizes))}, "
            "so it cannot be exported; fuse no loop of symbolic extent into an outer one, or "
            "export at fixed sizes, or use the default schedule (cache=False passes over a "
            "tuned one)"
        )


def _stem(path: Any) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str):
        raise ArgumentError(f"export takes a path, not {type(path).__name__}")
    if os.path.basename(text) in ("", ".", "..") or "\0" in text:
        raise ArgumentError(f"export takes a path such as 'build/matmul', not {text!r}")
    given = Path(text)
    return given.with_suffix("") if given.suffix in _SUFFIXES else given
