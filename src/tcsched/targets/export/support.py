"""The test with which exported code declines a processor that lacks its instructions."""

from __future__ import annotations

from collections import Counter

from tcsched.hardware.cpu import Processor
from tcsched.hardware.host import ARM_FEATURES
from tcsched.hardware.processors import CPUID_BITS

SUPPORTED = "tcsched_supported"

_OSXSAVE = 1, 0, "ecx", 27
_REGISTERS = ("eax", "ebx", "ecx", "edx")

# LLVM has no intrinsic for CPUID, and llvmlite loads an assembler only for the host, which may be
# an Arm. So this is the machine code of `void cpuid(int leaf, int subleaf, int out[4])`.
_CPUID = bytes.fromhex(
    "53"  # push rbx
    "49 89 d0"  # mov r8, rdx
    "89 f8"  # mov eax, edi
    "89 f1"  # mov ecx, esi
    "0f a2"  # cpuid
    "41 89 00"  # mov [r8], eax
    "41 89 58 04"  # mov [r8 + 4], ebx
    "41 89 48 08"  # mov [r8 + 8], ecx
    "41 89 50 0c"  # mov [r8 + 12], edx
    "5b"  # pop rbx
    "c3"  # ret
)
_XGETBV = bytes.fromhex("89 f9  0f 01 d0  c3")  # mov ecx, edi; xgetbv; ret


# Definitions; then lines of IR that set %word{n}, each with the bits that it must have.
_Tests = tuple[list[str], list[tuple[str, int]]]


def support_test(target: Processor) -> str:
    """A module with `i1 @SUPPORTED()`. It remembers a yes, as asking can take microseconds."""
    definitions, tests = _x86(target) if target.is_x86 else _arm(target)
    lines = [
        *definitions,
        "@is_supported = internal global i8 0",
        f"define i1 @{SUPPORTED}() nounwind {{",
        "%out = alloca [4 x i32], align 8",
        "%known = load atomic i8, ptr @is_supported monotonic, align 1",
        "%is.known = icmp ne i8 %known, 0",
        "br i1 %is.known, label %yes, label %test0",
    ]
    for n, (reading, mask) in enumerate(tests):
        lines += [f"test{n}:", reading.format(n=n), f"%found{n} = and i32 %word{n}, u0x{mask:x}"]
        lines.append(f"%has{n} = icmp eq i32 %found{n}, u0x{mask:x}")
        lines.append(f"br i1 %has{n}, label %test{n + 1}, label %no")
    lines += [f"test{len(tests)}:", "store atomic i8 1, ptr @is_supported monotonic, align 1"]
    return "\n".join([*lines, "br label %yes", "yes:", "ret i1 true", "no:", "ret i1 false", "}"])


def _x86(target: Processor) -> _Tests:
    # Besides the processor, the operating system must keep the wide registers.
    state = 0xE6 if target.has("avx512f") else 0x6 if target.has("avx") else 0
    places = [CPUID_BITS[feature] for feature in target.enabled] + [_OSXSAVE] * bool(state)
    masks = Counter[tuple[int, int, str]]()
    for leaf, subleaf, register, bit in places:
        masks[leaf, subleaf, register] |= 1 << bit
    tests = []
    for (leaf, subleaf, register), mask in sorted(masks.items()):
        reading = (
            f"call void @cpuid(i32 u0x{leaf:x}, i32 {subleaf}, ptr %out)\n"
            f"%at{{n}} = getelementptr i32, ptr %out, i64 {_REGISTERS.index(register)}\n"
            "%word{n} = load i32, ptr %at{n}"
        )
        tests.append((reading, mask))
    tests += [("%word{n} = call i32 @xgetbv(i32 0)", state)] * bool(state)
    definitions = [
        _machine_code("void @cpuid(i32, i32, ptr)", _CPUID),
        _machine_code("i32 @xgetbv(i32)", _XGETBV),
    ]
    return definitions, tests


def _arm(target: Processor) -> _Tests:
    places = [place for feature, place in ARM_FEATURES.items() if target.has(feature)]
    if "apple" not in target.triple:
        reading = "%all{{n}} = call i64 @getauxval(i64 {})\n%word{{n}} = trunc i64 %all{{n}} to i32"
        return ["declare i64 @getauxval(i64)"], [(reading.format(k), 1 << b) for k, b, _ in places]
    names = [
        f'@name{n} = private constant [{len(name) + 1} x i8] c"{name}\\00"'
        for n, (_, _, name) in enumerate(places)
    ]
    reading = (
        "%size{n} = getelementptr i64, ptr %out, i64 1\n"
        "store i32 0, ptr %out\n"
        "store i64 4, ptr %size{n}\n"
        "call i32 @sysctlbyname(ptr @name{n}, ptr %out, ptr %size{n}, ptr null, i64 0)\n"
        "%word{n} = load i32, ptr %out"
    )
    declaration = "declare i32 @sysctlbyname(ptr, ptr, ptr, ptr, i64)"
    return [declaration, *names], [(reading, 1)] * len(places)


def _machine_code(signature: str, code: bytes) -> str:
    data = "".join(f"\\{byte:02X}" for byte in code)
    return (
        f"define internal {signature} naked noinline nounwind "
        f'prologue [{len(code)} x i8] c"{data}" {{\nunreachable\n}}'
    )
