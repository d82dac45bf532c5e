"""Runs hand-written CUDA C++ through a driver."""

import numpy as np

from tcsched.codegen.cuda.library import prelude
from tcsched.runtime.cuda.devices import driver_for
from tests.devices import default_device


def kernel(parameters, body, before=""):
    """The text of the kernel `k`, in which `t` is the thread's number in its block."""
    return f"""{before}extern "C" __global__ void k({parameters}) {{
        int t = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
        {body}
    }}"""


def launch(target, text, *arguments, grid=1, block=1, shared=0, name="k"):
    """Runs a kernel once on copies of the arrays among `arguments`, and returns those copies."""
    driver = driver_for(default_device(target))
    copies, values = [], []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            array = argument.copy()
            memory = driver.allocate(array.nbytes + -array.nbytes % 4, 0)
            driver.upload(memory.address, array.ctypes.data, array.nbytes, 0)
            copies.append((array, memory))
            argument = memory.address
        values.append(argument)
    grid, block = ((*np.atleast_1d(extents).tolist(), 1, 1)[:3] for extents in (grid, block))
    text = text if "namespace tc" in text else prelude(text) + text
    driver.load(text).launcher(name, len(values), shared)(grid, block, 0, values)
    for array, memory in copies:
        driver.download(array.ctypes.data, memory.address, array.nbytes, 0)
    return [array for array, _ in copies]
