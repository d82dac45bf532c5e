"""CUDA C++ to a cubin. This needs no GPU, no driver and no context."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tcsched.errors import BackendError
from tcsched.runtime import cache as disk
from tcsched.runtime.cuda.driver import needing_the_system

INSTALL = "install the extra 'cuda', or run: pip install cuda-bindings 'nvidia-cuda-nvrtc<14'"

# The defaults keep IEEE division, square roots and subnormals, and contract multiply-adds.
_OPTIONS = ("--std=c++17", "--ptxas-options=-v")


@dataclass(frozen=True)
class Usage:
    """What one kernel needs: registers of a thread, and the rest in bytes. `shared` is static."""

    name: str
    registers: int
    spill_stores: int
    spill_loads: int
    stack_frame: int
    shared: int


@dataclass(frozen=True)
class Compiled:
    """`image` is what a driver loads: a cubin, or PTX that ends in a zero byte."""

    image: bytes
    ptx: str
    report: tuple[Usage, ...]

    def parameters(self) -> dict[str, list[str]]:
        """The PTX type of each parameter of each kernel, such as "u64"."""
        entries = re.findall(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)", self.ptx)
        return {name: re.findall(r"\.param[^,]*?\.([a-z]\d+)\b", rest) for name, rest in entries}


def compile_cuda(text: str, architecture: int) -> Compiled:
    """Compiles for sm_`architecture`, or finds the result in the kernel cache.

    A GPU that the compiler does not know gets the PTX of an earlier one, which its driver compiles.
    """
    with needing_the_system("compile for a GPU"):
        compiler = cuda_compiler()
        nearest = _nearest(compiler, architecture)
        options = [f"--gpu-architecture=sm_{nearest}", *_OPTIONS]
        key = disk.key(compiler.name, compiler.build, *options, text)
        if (entry := disk.read(key)) is None:
            entry = b"\0".join(compiler.compile(text, options))
            disk.write(key, entry)
    log, ptx, cubin = entry.split(b"\0", 2)
    image = cubin if nearest == architecture else ptx + b"\0"
    return Compiled(image, ptx.decode(), _report(log.decode(errors="replace")))


def has_bindings() -> bool:
    return find_spec("cuda") is not None and find_spec("cuda.bindings") is not None


def _prefer_cuda_12() -> None:
    """With bindings for CUDA 12, loads that NVRTC, which they then find loaded.

    Left alone they would take the newest, and a driver for CUDA 12 cannot run the code of 13.
    """
    with suppress(metadata.PackageNotFoundError):
        if metadata.version("cuda-bindings").startswith("12."):
            for file in metadata.files("nvidia-cuda-nvrtc-cu12") or ():
                if file.name == "libnvrtc.so.12":
                    ctypes.CDLL(str(file.locate()))


class Nvrtc:
    """`build` is what else, besides `name`, can change the code that a compiler gives."""

    def __init__(self) -> None:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import load_nvidia_dynamic_lib

        self._api: Any = nvrtc
        try:
            _prefer_cuda_12()
            self._version = tuple(self._call("nvrtcVersion"))
        except (RuntimeError, OSError) as error:
            raise BackendError(f"the NVRTC library cannot be loaded; {INSTALL}") from error
        self.name = "NVRTC {}.{}".format(*self._version)
        # NVRTC does not tell its patch release. This is the library that cuda-bindings has loaded.
        path = load_nvidia_dynamic_lib("nvrtc").abs_path
        self.build = str(path and os.path.getsize(path))
        self.architectures: list[int] = list(self._call("nvrtcGetSupportedArchs")[0])

    def compile(self, text: str, options: list[str]) -> tuple[bytes, bytes, bytes]:
        """The log, the PTX and the cubin."""
        if self._version >= (12, 9):
            # NVRTC's own cache starts the driver, and a hit in it would lose the log.
            options = [*options, "--no-cache"]
        (program,) = self._call("nvrtcCreateProgram", text.encode(), b"kernel.cu", 0, [], [])
        try:
            encoded = [option.encode() for option in options]
            (status,) = self._api.nvrtcCompileProgram(program, len(encoded), encoded)
            self._check_memory(status)
            log = self._get(program, "ProgramLog").rstrip(b"\0")
            if status:
                raise _failure(log or status.name.encode())
            return log, self._get(program, "PTX").rstrip(b"\0"), self._get(program, "CUBIN")
        finally:
            self._api.nvrtcDestroyProgram(program)

    def _get(self, program: Any, part: str) -> bytes:
        content = bytearray(*self._call(f"nvrtcGet{part}Size", program))
        self._call(f"nvrtcGet{part}", program, content)
        return bytes(content)

    def _call(self, function: str, *arguments: Any) -> list[Any]:
        status, *results = getattr(self._api, function)(*arguments)
        self._check_memory(status)
        if status:
            raise BackendError(f"{function} failed with {status.name}")
        return list(results)

    def _check_memory(self, status: Any) -> None:
        if status == self._api.nvrtcResult.NVRTC_ERROR_OUT_OF_MEMORY:
            raise MemoryError("NVRTC has too little memory")


class Nvcc:
    """For an installation that has only pycuda, which is built with the CUDA toolkit."""

    def __init__(self) -> None:
        if shutil.which("nvcc") is None:
            raise BackendError(f"nvcc is not on the PATH; put it there, or {INSTALL}")
        version = re.search(rb"V([\d.]+)", self._run("--version"))
        self.name = f"nvcc {version[1].decode() if version else ''}"
        self.build = repr([os.environ.get(f"NVCC_{end}_FLAGS") for end in ("PREPEND", "APPEND")])
        codes = re.findall(rb"sm_(\d+)\b", self._run("--list-gpu-code"))
        self.architectures = sorted(map(int, codes))

    def compile(self, text: str, options: list[str]) -> tuple[bytes, bytes, bytes]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "kernel.cu").write_bytes(text.encode())
            log = self._run("--cubin", "--keep", *options, "kernel.cu", folder=folder)
            return log, (folder / "kernel.ptx").read_bytes(), (folder / "kernel.cubin").read_bytes()

    def _run(self, *arguments: str, folder: Path | None = None) -> bytes:
        done = subprocess.run(["nvcc", *arguments], cwd=folder, capture_output=True)
        if done.returncode:
            raise _failure(done.stdout + done.stderr)
        return done.stdout + done.stderr


@cache
def cuda_compiler() -> Nvrtc | Nvcc:
    if has_bindings():
        return Nvrtc()
    if find_spec("pycuda"):
        return Nvcc()
    raise BackendError(f"compiling for a GPU needs cuda-bindings and NVRTC; {INSTALL}")


def _failure(log: bytes) -> BackendError:
    return BackendError("the CUDA code does not compile:\n" + log.decode(errors="replace").strip())


def _nearest(compiler: Nvrtc | Nvcc, architecture: int) -> int:
    """The latest architecture that the compiler knows, of those up to this one."""
    if architecture < min(compiler.architectures):
        known = ", ".join(f"sm_{number}" for number in compiler.architectures)
        raise BackendError(
            f"{compiler.name} has dropped sm_{architecture}, and compiles for {known}; "
            "use one of those GPUs, or the CPU"
        )
    return max(number for number in compiler.architectures if number <= architecture)


def _report(log: str) -> tuple[Usage, ...]:
    """Reads what `ptxas -v` prints. It leaves out the shared memory of a kernel that has none."""
    report = []
    for part in log.split("Compiling entry function '")[1:]:
        units = ("registers", "bytes spill stores", "bytes spill loads", "bytes stack frame")
        found = [re.search(rf"(\d+) {unit}", part) for unit in (*units, "bytes smem")]
        report.append(Usage(part.partition("'")[0], *[int(f[1]) if f else 0 for f in found]))
    return tuple(report)
