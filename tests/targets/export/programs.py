"""Builds and runs the C programs that link exported kernels."""

import ctypes
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

OK, BAD_SIZE, BAD_POINTER, BAD_SUBSCRIPT, NO_MEMORY, WRONG_PROCESSOR, CUDA_ERROR = range(7)
OVERFLOW = 7
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]

needs_gcc = pytest.mark.skipif(
    sys.platform != "linux" or not (shutil.which("gcc") and shutil.which("g++")),
    reason="needs gcc and g++ on Linux",
)


def run(folder, *command, threads=None, **variables):
    """The standard output of a command that succeeds and says nothing else."""
    env = {name: value for name, value in os.environ.items() if not name.endswith("NUM_THREADS")}
    env |= variables
    env |= {} if threads is None else {"TCSCHED_NUM_THREADS": str(threads)}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, timeout=200)
    assert not (done.returncode or done.stderr), f"{done.returncode}: {done.stderr.decode()}"
    return done.stdout


def build(folder, source, *arguments):
    """Compiles a C program, and gives the command that runs it."""
    (folder / "main.c").write_text(source)
    flags = ["-std=c99", "-D_GNU_SOURCE", "-Wall", "-Werror"]
    run(folder, "gcc", *flags, "main.c", *arguments, "-pthread", "-lm", "-o", "main")
    return "./main"


def loaded(kernel, folder, name="f"):
    """The exported function, linked against libc, libm and pthreads alone."""
    _, code = kernel.export(folder / name)
    only = ["-nodefaultlibs", "-Wl,--no-undefined", "-lm", "-lpthread", "-lc"]
    run(folder, "gcc", "-shared", code, *only, "-o", f"{name}.so")
    return caller(ctypes.CDLL(folder / f"{name}.so")[name])


def caller(function):
    """Passes arrays by address, and Python's integers as int64_t."""

    def word(value):
        if isinstance(value, np.ndarray):
            return ctypes.c_void_p(value.ctypes.data)
        return ctypes.c_int64(value) if isinstance(value, int) else value

    return lambda *values: function(*map(word, values))


def numbers(*shape):
    """Small integers, whose sums of products are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(np.float32)
