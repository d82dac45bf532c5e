"""A GPU's limits, against what NVIDIA's compiler and headers say of them."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import tcsched as tc
from tcsched.autoschedule.gpu.timing import resident_blocks
from tcsched.hardware.gpu import named_gpu
from tcsched.loopnest.nest import state_of
from tcsched.runtime.cuda import nvrtc
from tcsched.targets import target_named
from tests.helpers import default_nest
from tests.tune.tuning import MATMUL

ARCHITECTURES = 75, 80, 86, 87, 88, 89, 90, 100, 101, 103, 110, 120, 121
MOST_SHARED = r"""
#include <cstdio>
#include <cuda_occupancy.h>
int main() {
  cudaOccDeviceProp device;
  for (int number; scanf("%d", &number) == 1;) {
    device.computeMajor = number / 10, device.computeMinor = number % 10;
    size_t most = 0, size = 1;
    while (!cudaOccAlignUpShmemSizeVoltaPlus(&size, &device)) most = size++;
    printf("%zu\n", most);
  }
}
"""


@pytest.mark.parametrize("number", ARCHITECTURES)
def test_hazard_46_threads_and_blocks_are_those_that_the_compiler_allows(number):
    pytest.importorskip("cuda.bindings")
    if number not in (compiler := nvrtc.cuda_compiler()).architectures:
        pytest.skip(f"{compiler.name} does not know sm_{number}")
    gpu, text = named_gpu(f"sm_{number}"), ""
    for threads in 32, 256:
        most = resident_blocks(gpu, threads, 8, 0)
        for name, blocks in ("fits", most), ("exceeds", most + 1):
            bounds = f"__launch_bounds__({threads}, {blocks})"
            text += f'extern "C" __global__ void {bounds} {name}{threads}() {{}}\n'
    log = compiler.compile(text, [f"--gpu-architecture=sm_{number}"])[0].decode()
    assert "exceeds32" in log and "exceeds256" in log and "fits" not in log


def test_hazard_46_shared_memory_is_that_of_the_occupancy_calculator(tmp_path):
    headers = sorted(Path("/usr/local").glob("cuda-13*/include/cuda_occupancy.h"))
    if not headers or not shutil.which("g++"):
        pytest.skip("needs g++ and the headers of CUDA 13")
    command = ["g++", "-xc++", "-", f"-I{headers[-1].parent}", "-o", tmp_path / "most"]
    subprocess.run(command, input=MOST_SHARED, text=True, check=True)
    numbers = " ".join(map(str, ARCHITECTURES))
    found = subprocess.check_output([tmp_path / "most"], input=numbers, text=True).split()
    for number, most in zip(ARCHITECTURES, map(int, found), strict=True):
        gpu, reserved = named_gpu(f"sm_{number}"), 1024 * (number >= 80)
        assert (gpu.shared_per_multiprocessor, gpu.shared_per_block) == (most, most - reserved)


def test_hazard_46_the_tuner_compiles_for_the_device_and_not_for_its_name():
    pytest.importorskip("cuda.bindings")
    device = replace(named_gpu("sm_100"), architecture=130, name="a later GPU")
    product = tc.define(MATMUL.replace("float", "half")).loop_nest((1024, 1024), (1024, 1024))
    nest = default_nest(product, device)
    with pytest.raises(tc.ScheduleError, match="shared memory"):
        tc.build(nest, "cuda:sm_130")
    target = target_named("cuda").on(device)
    target.precompile(artifact := target.compile(state_of(nest)))
    assert artifact.hardware == device
    assert tc.build(nest, "cuda:sm_103").source
