"""Compiles kernels, and the worker that runs them, with the host's GCC."""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tcsched.errors import BackendError
from tcsched.hardware.gpu import MAX_THREADS
from tcsched.runtime import cache as disk
from tcsched.runtime.cuda.driver import needing_the_system

SOURCE_NAME = "kernel.cu"
_HERE = Path(__file__).parent
_LOG_LINES = 30
_LANGUAGE = ("-std=gnu++17", "-fno-exceptions", "-fno-rtti", "-w", "-pipe", f"-iquote{_HERE}")
_CHECKED = (
    *("-Og", "-g1", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-fno-threadsafe-statics"),
    *("-fno-math-errno", "-fno-asynchronous-unwind-tables", "-fstack-clash-protection"),
    *("-fsanitize=thread,bounds", "--param=tsan-instrument-func-entry-exit=0"),
)

# Shared arrays become the only thread-local variables. None may be 64 KiB, so a gap follows each.
_SHARED = "thread_local __attribute__((aligned(65536), used))"
_DYNAMIC = re.compile(
    r"(?:extern\s+([^;(){}]*?)__shared__|__shared__\s+extern)\b([^;]*?)(\w+)\s*\[\s*\]\s*;"
)
_NESTED = r"(?:[^()]|\((?:[^()]|\([^()]*\))*\))*"
_BOUNDS = re.compile(rf"__launch_bounds__\s*\(({_NESTED})\)")
_KERNEL = re.compile(
    rf"__global__\b(?:\s|\bvoid\b|__\w+__\s*\({_NESTED}\)|#.*\n)*(\w+)\s*\(({_NESTED})\)"
)


@dataclass(frozen=True)
class HostLibrary:
    """A shared library, and the names of the parameters of each of its kernels."""

    library: bytes
    kernels: dict[str, list[str]]


def program(text: str) -> HostLibrary:
    def build() -> bytes:
        source = f'#include "device.h"\n#line 1 "{SOURCE_NAME}"\n{text}\n'
        expanded = _compile("-E", "-nostdinc", "-xc++", "-", source=source)
        translated, kernels = _translate(expanded)
        with tempfile.TemporaryDirectory() as folder:
            # Linking is apart, or the compiler would add the sanitizers' own libraries.
            part, library = f"{folder}/kernel.o", f"{folder}/kernel.so"
            flags = (*_CHECKED, *_poison_locals(), "-c", "-xc++-cpp-output")
            _compile(*flags, "-", "-o", part, source=translated)
            _compile("-shared", "-nostdlib", "-Wl,-Bsymbolic", part, "-lm", "-lgcc", "-o", library)
            return json.dumps(kernels).encode() + b"\n" + Path(library).read_bytes()

    heading, _, library = _cached(text, build).partition(b"\n")
    return HostLibrary(library, json.loads(heading))


def worker() -> bytes:
    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "worker")
            flags = ("-O2", "-fcf-protection=none", "-rdynamic", "-Wl,--as-needed")
            _compile(*flags, str(_HERE / "worker.cpp"), "-ldl", "-o", str(path))
            return path.read_bytes()

    return _cached("\0worker", build)


def _translate(text: str) -> tuple[str, dict[str, list[str]]]:
    """Preprocessed CUDA as C++, with a `sim::Kernel` for each kernel. Lines keep their numbers."""
    kernels, entries = {}, {}
    for match in _KERNEL.finditer(text):
        start = max(text.rfind(mark, 0, match.start()) for mark in ";{}")
        declaration, name = text[start : match.start(1)], match[1]
        if re.search(r"\btemplate\b", declaration):
            continue
        bounds = _BOUNDS.search(declaration)
        threads = bounds[1].split(",")[0] if bounds else MAX_THREADS
        kernels[name] = re.findall(r"(\w+)[\s\[\]]*(?:,|$)", match[2])
        entry = f"sim::Entry<{name}>"
        entries[name] = (
            f'extern "C" const sim::Kernel sim_kernel_{name} = '
            f"{{{entry}::parameters, int({threads}), {entry}::run}};\n"
        )

    def keeping_lines(match: re.Match[str], replacement: str) -> str:
        return replacement + "\n" * (match[0].count("\n") - replacement.count("\n"))

    text = _DYNAMIC.sub(
        lambda m: keeping_lines(m, f"{m[1] or ''}{m[2]} *const {m[3]} = sim::DynamicShared();"),
        text,
    )
    text = _BOUNDS.sub(lambda match: keeping_lines(match, ""), text)
    text = re.sub(r"\b__shared__\b", _SHARED, re.sub(r"\b__global__\b", "", text))
    return text + "".join(entries.values()), kernels


def _cached(text: str, build: Callable[[], bytes]) -> bytes:
    with needing_the_system("compile for the simulator"):
        key = disk.key("cuda-sim", _fingerprint(), _version(_compiler()), text)
        if (content := disk.read(key)) is None:
            content = build()
            disk.write(key, content)
    return content


@cache
def _fingerprint() -> str:
    sources = [*sorted(_HERE.glob("*.h")), _HERE / "worker.cpp", _HERE / "build.py"]
    system = (platform.machine(), *platform.libc_ver())
    return disk.key(*system, *(path.read_text() for path in sources))


def _compiler() -> str:
    if (path := shutil.which("g++")) is None:
        raise BackendError(
            "target 'cuda-sim' compiles with GCC, and there is no g++ on PATH; "
            "install it (on Debian or Ubuntu: apt install g++)"
        )
    return path


@cache
def _version(compiler: str) -> str:
    return subprocess.run([compiler, "-dumpfullversion"], capture_output=True, text=True).stdout


def _poison_locals() -> tuple[str, ...]:
    major = re.match(r"\d+", _version(_compiler()))
    return ("-ftrivial-auto-var-init=pattern",) if major and int(major[0]) >= 12 else ()


def _compile(*arguments: str, source: str = "") -> str:
    result = subprocess.run(
        [_compiler(), *_LANGUAGE, *arguments],
        input=source,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"LC_ALL": "C"},
    )
    if result.returncode:
        log = "\n".join(result.stderr.splitlines()[:_LOG_LINES])
        if "Assembler messages" in log or "in 'asm'" in log:
            log += "\nThe simulator cannot run inline PTX; put it under #ifndef TC_SIMULATOR."
        raise BackendError(f"the CUDA code does not compile for the simulator:\n{log}")
    return result.stdout
