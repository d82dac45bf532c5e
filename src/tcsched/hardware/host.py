"""What the scheduler and the thread pool need to know of the computer."""

from __future__ import annotations

import ctypes
import itertools
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tcsched.errors import BackendError
from tcsched.hardware.cpu import Processor
from tcsched.support.lock import COMPILING

MAX_THREADS = 4096
# Where an Arm feature is reported: getauxval's key and bit on Linux, and sysctl's name on macOS.
ARM_FEATURES = {
    "dotprod": (16, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": (26, 13, "hw.optional.arm.FEAT_I8MM"),
}
_TYPICAL_CACHES = {"l1": 32 << 10, "l2": 512 << 10, "l3": 8 << 20, "line": 64}


@dataclass(frozen=True)
class Machine:
    """A processor, its threads, and its data caches in bytes. `l1` and `l2` are per core."""

    target: Processor
    threads: int
    l1: int
    l2: int
    l3: int
    line: int


@cache
def host() -> Machine:
    """This computer, as it was at the first call."""
    caches = _darwin_caches() if sys.platform == "darwin" else linux_caches(allowed_cpus()[0])
    known = {name: size for name, size in caches.items() if size > 0}
    return Machine(_host_target(), thread_count(), **(_TYPICAL_CACHES | known))


def _host_target() -> Processor:
    with COMPILING:
        import llvmlite.binding as llvm

        triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
        if triple.startswith(("aarch64", "arm64")):  # where LLVM's list has only some features
            features.update({"neon": True, **{name: _arm_has(name) for name in ARM_FEATURES}})
        return Processor(triple, llvm.get_host_cpu_name(), features.flatten())


def _arm_has(feature: str) -> bool:
    key, bit, name = ARM_FEATURES[feature]
    if sys.platform == "darwin":
        return bool(_sysctl(name))
    return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(key)) >> bit & 1)


def thread_count() -> int:
    # OpenMP's variable has a count for each level of nesting. A bad one is OpenMP's to report.
    most = _count(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]) or MAX_THREADS
    return threads_up_to(most)


def threads_up_to(most: int) -> int:
    """The threads that the CPUs and the quota allow. TCSCHED_NUM_THREADS overrides all three."""
    return threads_asked() or math.ceil(min(len(allowed_cpus()), cpu_quota(), most))


def _count(text: str) -> int | None:
    text = text.strip()
    is_sane = text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_THREADS
    return int(text) if is_sane else None


def threads_asked() -> int | None:
    text = os.environ.get("TCSCHED_NUM_THREADS", "").strip()
    if text and not _count(text):
        raise BackendError(
            f"TCSCHED_NUM_THREADS must be a whole number from 1 to {MAX_THREADS}, not {text!r}"
        )
    return _count(text)


def allowed_cpus() -> list[int]:
    """The main thread's, or all of OpenMP's places if that has pinned it, as openmp.ll explains."""
    if sys.platform != "linux":
        return list(range(os.cpu_count() or 1))
    mask = os.sched_getaffinity(os.getpid())  # the calling thread may be pinned
    if mask == set(range(os.cpu_count() or 0)):
        return sorted(mask)  # no place could add to it, and finding OpenMP is slow
    lists = [places for places in _openmp_places() if places[:1] == [mask]]
    return sorted(mask.union(*itertools.chain(*lists)))


def _openmp_places() -> Iterator[list[set[int]]]:
    """Those of each copy of GNU OpenMP that is loaded."""
    lines = _read(Path("/proc/self/maps")).split("\n")
    for path in {line.split(None, 5)[-1] for line in lines if "libgomp" in line}:
        with suppress(OSError, AttributeError):  # it is no library, or is older than places
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            if not hasattr(library, "__kmpc_fork_call"):
                yield [_place(library, number) for number in range(library.omp_get_num_places())]


def _place(library: ctypes.CDLL, number: int) -> set[int]:
    cpus = (ctypes.c_int * library.omp_get_place_num_procs(number))()
    library.omp_get_place_proc_ids(number, cpus)
    return set(cpus)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def cpu_quota(root: Path = Path("/")) -> float:
    """How many CPUs' worth of time the cgroups (v1 or v2) around this process allow."""
    least = math.inf
    for line in filter(None, _read(root / "proc/self/cgroup").split("\n")):
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Some systems mount "cpuacct,cpu" as "cpu,cpuacct", and link "cpu" to that.
        mounts = {controllers, "cpu"} if controllers else {""}
        group = Path(name.lstrip("/"))
        # Every ancestor limits too, and a container may see its own group as the top one.
        for mount, level in itertools.product(mounts, (group, *group.parents)):
            folder = root / "sys/fs/cgroup" / mount / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(folder / file) for file in files).split():
                case [quota, period] if quota.isdecimal():
                    least = min(least, int(quota) / int(period))
    return least


def _count_cpus(listed: str) -> int:
    """The length of a list such as "0-3,8"."""
    spans = [part.split("-") for part in listed.split(",") if part]
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans) or 1


def linux_caches(cpu: int, root: Path = Path("/")) -> dict[str, int]:
    folder = root / f"sys/devices/system/cpu/cpu{cpu}"
    siblings = _count_cpus(_read(folder / "topology/thread_siblings_list"))
    found = {}
    for index in folder.glob("cache/index*"):
        level, size = _read(index / "level"), _read(index / "size").removesuffix("K")
        if _read(index / "type") == "Instruction" or level not in ("1", "2", "3") or not size:
            continue
        cores = max(1, _count_cpus(_read(index / "shared_cpu_list")) // siblings)
        found[f"l{level}"] = (int(size) << 10) // (1 if level == "3" else cores)
        if level == "1":
            found["line"] = int(_read(index / "coherency_line_size") or 0)
    return found


def _sysctl(name: str) -> int:
    """An integer of up to 64 bits, or 0 if macOS does not know the name."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return value.value


def _darwin_caches() -> dict[str, int]:
    # On Apple silicon, level 0 is the fast cores, whose shared L2 is the last level.
    shared = _sysctl("hw.perflevel0.l2cachesize")
    per_core = shared // max(1, _sysctl("hw.perflevel0.cpusperl2"))
    l3 = _sysctl("hw.l3cachesize")
    return {
        "l1": _sysctl("hw.perflevel0.l1dcachesize") or _sysctl("hw.l1dcachesize"),
        "l2": _sysctl("hw.l2cachesize") if l3 else per_core,
        "l3": l3 or shared,
        "line": _sysctl("hw.cachelinesize"),
    }
