"""The processors that a target such as "cpu:znver4" can name."""

from __future__ import annotations

from tcsched.errors import ArgumentError, BackendError, suggestion
from tcsched.hardware.cpu import Processor
from tcsched.hardware.host import ARM_FEATURES, Machine, host

_X86, _ARM, _APPLE = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "arm64-apple-macos12"

# Code for a named processor uses these features and no others, so it is known where it can run.
_V1 = "sse2"
_V2 = f"{_V1} sse3 ssse3 sse4.1 sse4.2 popcnt"
_V3 = f"{_V2} avx avx2 bmi bmi2 f16c fma lzcnt movbe"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"
_ICELAKE = f"{_V4} avx512vnni avx512vbmi"
_NEON = "neon"
_DOT = f"{_NEON} dotprod"
_I8MM = f"{_DOT} i8mm"

# LLVM's name, then a typical chip's threads, and its L1 and L2 for a core and its L3 in KiB.
_PROCESSORS = {
    "x86-64": (_X86, _V1, 8, 32, 256, 8192),
    "x86-64-v2": (_X86, _V2, 8, 32, 256, 8192),
    "x86-64-v3": (_X86, _V3, 8, 32, 256, 8192),
    "x86-64-v4": (_X86, _V4, 16, 32, 1024, 16384),
    "haswell": (_X86, _V3, 8, 32, 256, 8192),
    "broadwell": (_X86, _V3, 8, 32, 256, 8192),
    "skylake": (_X86, _V3, 8, 32, 256, 8192),
    "alderlake": (_X86, f"{_V3} avxvnni", 16, 48, 1280, 24576),
    "skylake-avx512": (_X86, _V4, 16, 32, 1024, 22528),
    "cascadelake": (_X86, f"{_V4} avx512vnni", 16, 32, 1024, 22528),
    "icelake-server": (_X86, _ICELAKE, 16, 48, 1280, 24576),
    "sapphirerapids": (_X86, f"{_ICELAKE} avxvnni", 16, 48, 2048, 30720),
    "emeraldrapids": (_X86, f"{_ICELAKE} avxvnni", 16, 48, 2048, 30720),
    "graniterapids": (_X86, f"{_ICELAKE} avxvnni", 16, 48, 2048, 73728),
    "znver1": (_X86, _V3, 16, 32, 512, 8192),
    "znver2": (_X86, _V3, 16, 32, 512, 16384),
    "znver3": (_X86, _V3, 16, 32, 512, 32768),
    "znver4": (_X86, _ICELAKE, 16, 32, 1024, 32768),
    "znver5": (_X86, f"{_ICELAKE} avxvnni", 16, 48, 1024, 32768),
    "cortex-a53": (_ARM, _NEON, 4, 32, 128, 512),
    "cortex-a72": (_ARM, _NEON, 4, 32, 256, 1024),
    "cortex-a76": (_ARM, _DOT, 4, 64, 512, 2048),
    "neoverse-n1": (_ARM, _DOT, 16, 64, 1024, 32768),
    "neoverse-n2": (_ARM, _I8MM, 16, 64, 1024, 32768),
    "neoverse-v1": (_ARM, _I8MM, 16, 64, 1024, 32768),
    "neoverse-v2": (_ARM, _I8MM, 16, 64, 1024, 32768),
    "apple-m1": (_APPLE, _DOT, 8, 128, 3072, 12288),
    "apple-m2": (_APPLE, _I8MM, 8, 128, 4096, 16384),
    "apple-m3": (_APPLE, _I8MM, 8, 128, 4096, 16384),
    "apple-m4": (_APPLE, _I8MM, 10, 128, 4096, 16384),
}
NAMES = tuple(_PROCESSORS)

# Where CPUID reports each x86 feature: leaf, subleaf, register and bit.
CPUID_BITS = {
    feature: (*place, bit)
    for place, bits in {
        (1, 0, "edx"): {"sse2": 26},
        (1, 0, "ecx"): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20}
        | {"movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29},
        (7, 0, "ebx"): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17}
        | {"avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
        (7, 0, "ecx"): {"avx512vbmi": 1, "avx512vnni": 11},
        (7, 1, "eax"): {"avxvnni": 4},
        (0x80000001, 0, "ecx"): {"lzcnt": 5},
    }.items()
    for feature, bit in bits.items()
}


def named_machine(name: str) -> Machine:
    """A typical computer with the processor of that name."""
    if name not in _PROCESSORS:
        raise ArgumentError(
            f"{name!r} is not a known processor; those are {', '.join(NAMES)}"
            f"{suggestion(name, NAMES)}"
        )
    triple, features, threads, l1, l2, l3 = _PROCESSORS[name]
    processor = _target(triple, name, features.split())
    return Machine(
        processor, threads, l1 << 10, l2 << 10, l3 << 10, 128 if triple == _APPLE else 64
    )


def _target(triple: str, cpu: str, features: list[str]) -> Processor:
    return Processor(triple, cpu, ",".join(f"+{feature}" for feature in features))


def baseline(target: Processor) -> Processor:
    """With only what every processor of its architecture has."""
    return _target(target.triple, target.cpu, [_V1 if target.is_x86 else _NEON])


def portable(target: Processor) -> Processor:
    """With only the features that exported code can test for."""
    known = CPUID_BITS if target.is_x86 else [_NEON, *ARM_FEATURES]
    return _target(target.triple, target.cpu, list(filter(target.has, known)))


def check_runs_here(target: Processor) -> None:
    here = host().target
    if target.is_x86 != here.is_x86:
        reason = "has another instruction set"
    elif lacking := sorted(target.enabled - here.enabled):
        reason = f"lacks {', '.join(lacking)}"
    else:
        return
    raise BackendError(
        f"this kernel is for 'cpu:{target.cpu}', and this computer {reason}; "
        "export it, or use target='cpu'"
    )
