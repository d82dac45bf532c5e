"""`tcsched doctor`: the hardware that is found, and what can be used, by trying it."""

from __future__ import annotations

import math
import os
import platform
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version

from tcsched.cli.cache import compiled_kernels
from tcsched.cli.devices import reason
from tcsched.errors import BackendError, Error, counted
from tcsched.hardware.host import allowed_cpus, cpu_quota, host
from tcsched.op import define
from tcsched.tune.db.database import Database
from tcsched.tune.db.identity import hardware_key

_PROBE = "def probe(float(N) X) -> (Y) { Y(i) = 2 * X(i) + 1 }"
_EXTRAS = {
    "torch": ("torch", "tensors, gradients, and bench's rivals"),
    "plot": ("matplotlib", "charts"),
    "cluster": ("distributed", "tuning on a cluster"),
}


def doctor(flags: Namespace) -> int:
    """The status is 1 if the CPU back end does not work. All else is optional."""
    print(
        f"tcsched {version('tcsched')}, Python {platform.python_version()}, {platform.platform()}"
    )
    print("\nhardware")
    _row("CPU", lambda: hardware_key(host()))
    _row("threads", _threads)
    _row("GPU", _gpus, "none")
    print("\nback ends")
    works = _row("cpu", _cpu)
    _row("cuda", partial(_runs, "cuda"))
    _row("sm_NN", _cuda_compiler)
    _row("cuda-sim", partial(_runs, "cuda-sim"))
    print("\nextras")
    for extra in _EXTRAS:
        _row(extra, partial(_installed, extra), "not installed")
    print("\nstorage")
    _row("cache", _cache_folder)
    _row("tuning", _database)
    return int(not works)


def _row(name: str, check: Callable[[], str], failure: str = "not usable") -> bool:
    try:
        text, works = check(), True
    except (Error, OSError) as error:
        text, works = f"{failure}: {' '.join(reason(error).split())}", False
    print(f"  {name:9} {text}", flush=True)
    return works


def _threads() -> str:
    """With what decides their number."""
    causes = [f"{counted(len(allowed_cpus()), 'CPU')} allowed"]
    causes += [f"a quota of {quota:g}"] if (quota := cpu_quota()) < math.inf else []
    names = ("TCSCHED_NUM_THREADS", "OMP_NUM_THREADS")
    causes += [f"{name}={os.environ[name]!r}" for name in names if os.environ.get(name)]
    return f"{host().threads}, with {', '.join(causes)}"


def _gpus() -> str:
    from tcsched.runtime.cuda.devices import device_count, driver_for

    found = [f"{n}: {hardware_key(driver_for(n).gpu)}" for n in range(device_count())]
    return f"\n{'':12}".join(found)


def _runs(target: str) -> str:
    result = define(_PROBE)([1.0, 2.0, 3.0], target=target, cache=False)
    if list(result) != [3, 5, 7]:
        raise BackendError(f"a test kernel gave {list(result)}, not [3, 5, 7]")
    return "usable: a test kernel ran"


def _cpu() -> str:
    from llvmlite.binding import llvm_version_info

    return f"{_runs('cpu')}, with LLVM {'.'.join(map(str, llvm_version_info))}"


def _cuda_compiler() -> str:
    from tcsched.runtime.cuda.nvrtc import cuda_compiler

    compiler = cuda_compiler()
    names = ", ".join(f"sm_{number}" for number in compiler.architectures)
    return f"usable with no GPU: {compiler.name} compiles for {names}"


def _installed(extra: str) -> str:
    package, use = _EXTRAS[extra]
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        raise BackendError(f"for {use}, run: pip install {package}") from None


def _cache_folder() -> str:
    folder = Database().path.parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise BackendError(f"cannot write to {folder}, so no kernel is kept; set TCSCHED_CACHE_DIR")
    return compiled_kernels()


def _database() -> str:
    database = Database()
    return f"{len(database.entries())} tuned, in {database.path}"
