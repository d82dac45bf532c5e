"""Runs a kernel for AArch64 Linux under QEMU, as a program that links its exported object."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tcsched.expr.sizes import shape_of
from tcsched.runtime.arrays.strides import restrided

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
IS_INSTALLED = bool(shutil.which(COMPILER) and shutil.which(EMULATOR))

# The arrays are files, which it maps, so the result needs no writing out.
MAIN = """
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#include "kernel.h"

static void *map(const char *name, long start) {
  int file = open(name, O_RDWR);
  long size = lseek(file, 0, SEEK_END);
  return (char *)mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) + start;
}

int main(void) { return entry(%s); }
"""


def emulated(kernel, program, inputs, sizes):
    """The one result. `sizes` has the value of each dynamic size, by name."""
    known = {var: sizes[var.name] for var in program.sizes}
    steps = [[stride // x.itemsize for stride in x.strides] for x in inputs]
    variables = {var.name: x for var, x in restrided(program.inputs, steps, known)[1].items()}
    (result,) = program.outputs
    output = np.ones(shape_of(result, known), result.dtype.numpy)
    with tempfile.TemporaryDirectory() as name:
        folder, arguments = Path(name), []
        header, code = kernel.export(folder / "kernel", "entry")
        for number, array in enumerate([*inputs, output]):
            low, high = np.lib.array_utils.byte_bounds(array)
            (folder / str(number)).write_bytes(ctypes.string_at(low, high - low))
            arguments.append(f'map("{number}", {array.ctypes.data - low})')
        named = re.findall(r"int64_t /\* (\S+) \*/", Path(header).read_text())
        arguments += [str(variables[name]) for name in named]
        (folder / "main.c").write_text(MAIN % ", ".join(arguments))
        build = [COMPILER, "-static", "main.c", code, "-pthread", "-lm", "-o", "main"]
        for command in build, [EMULATOR, "-cpu", "max", "./main"]:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert not done.returncode, f"{command[0]} gave {done.returncode}: {done.stderr}"
        return np.fromfile(folder / str(len(inputs)), output.dtype).reshape(output.shape)
