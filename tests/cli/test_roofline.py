import json
import re
from dataclasses import asdict, replace

import pytest

import tcsched as tc
from benchmarks.work import binding, limits_from
from tcsched.cli import roofline
from tcsched.cli.roofline import Limits, Work
from tcsched.hardware.cpu import Processor
from tcsched.hardware.host import host
from tcsched.runtime.cpu import jit

# The rate of 4,000 bytes was measured too low: a larger set cannot be faster.
LIMITS = Limits(
    {"float32": 100.0, "int8": 400.0},
    ((100, 80.0), (1000, 40.0), (4000, 5.0), (8000, 20.0), (100_000, 10.0)),
    {"L1": 200, "L2": 10_000},
)


@pytest.mark.parametrize(
    ("work", "seconds", "limit"),
    [
        (Work(1000, 40, "float32"), 10, "compute"),
        (Work(1000, 40, "int8"), 2.5, "compute"),
        (Work(0, 40, "float32"), 0.5, "L1"),
        (Work(1000, 2000, "float32"), 50, "L2"),
        (Work(1000, 5000, "float32"), 250, "L2"),
        (Work(1000, 50_000, "float32"), 2500, "L2"),
        (Work(1000, 500_000, "float32"), 50_000, "memory"),
    ],
)
def test_the_slower_limit_binds(work, seconds, limit):
    assert (LIMITS.seconds(work), binding(LIMITS, work)) == (seconds, limit)


def test_limits_survive_json():
    assert limits_from(json.loads(json.dumps(asdict(LIMITS)))) == LIMITS


def test_every_dtype_and_level_is_measured(monkeypatch):
    small = replace(host(), threads=3, l1=32 << 10, l2=256 << 10, l3=2 << 20)
    monkeypatch.setattr(roofline, "host", lambda: small)
    monkeypatch.setattr(roofline, "_SWEEPS", 1)
    limits = roofline.measure()
    sizes, rates = zip(*limits.bandwidths, strict=True)
    assert tuple(limits.peaks) == roofline.DTYPES
    assert min(*limits.peaks.values(), *rates) > 0
    assert sizes[0] < 3 * small.l1 and sizes[-1] > 2 * small.l3
    assert all(word in str(limits) for word in ("float64", "L1", "L3", "memory"))


@pytest.mark.parametrize(
    ("triple", "features", "instructions"),
    [
        ("x86_64-linux-gnu", "", ["mulps", "mulpd", "pmaddwd"]),
        ("x86_64-linux-gnu", "+avx,+sse2", ["vmulps", "vpmullw"]),
        ("x86_64-linux-gnu", "+avx,+avx2,+fma", ["vfmaddps", "vfmaddpd", "vpmaddwd"]),
        ("x86_64-linux-gnu", "+avx,+avx2,+fma,+avxvnni", ["vpdpbusd"]),
        ("x86_64-linux-gnu", "+avx512f,+avx512bw,+avx512vnni", ["vfmaddps", "vpdpbusd"]),
        ("aarch64-linux-gnu", "+neon", ["fmla", "mul"]),
        ("aarch64-linux-gnu", "+neon,+dotprod", ["fmla", "sdot"]),
    ],
)
def test_no_counted_instruction_is_optimized_away(triple, features, instructions):
    target = Processor(triple, "", features + ",+sse2" * triple.startswith("x86"))
    text = jit.assembly(roofline.probes(target)[0], target)
    words = re.sub(r"vfmadd\d+", "vfmadd", text).split()
    for instruction in instructions:
        assert words.count(instruction) >= target.vector_registers * 3 // 4, instruction


def test_a_library_gives_limits_too():
    pytest.importorskip("torch")
    limits = roofline.library_limits("cpu", lambda: None, cache=4096, side=32)
    assert tuple(limits.peaks) == roofline.DTYPES
    assert binding(limits, Work(0, 3000, "int8")) == "L2"
    assert limits.bandwidths[-1][0] == 8 * 4096


def test_an_unknown_device_is_refused():
    with pytest.raises(tc.BackendError, match="PyTorch"):
        roofline.measure("cuda-sim")
