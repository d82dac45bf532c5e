"""Runs a job in one process with an empty kernel cache, and in another with what that left."""

import textwrap

from tests.runtime.cpu.modules import run_script

COMPILER = {
    "parse": "lark",
    "differentiate": "tcsched.autodiff",
    "schedule": "tcsched.autoschedule",
    "prove": "islpy",
    "emit LLVM": "tcsched.codegen.llvm.emit",
    "emit CUDA": "tcsched.codegen.cuda.emit",
}


def cold_and_warm(job, folder, imports=""):
    """The parts of the compiler that each process loads. They share the time of `imports`."""
    script = f"""
import os, sys
import numpy as np
from numpy.testing import assert_array_equal
{imports}
for _ in range(2):
    if not os.fork():
        break
    assert os.wait()[1] == 0
else:
    os._exit(0)
import tcsched as tc
from tcsched.driver import cache
cache.is_unedited = lambda: True
{textwrap.dedent(job)}
loaded = [part for part, module in {COMPILER}.items() if module in sys.modules]
print(*loaded, ".", sep=",", flush=True)
os._exit(0)
"""
    lines = run_script(script, TCSCHED_CACHE_DIR=str(folder)).splitlines()
    return [set(line.split(",")[:-1]) for line in lines]
