"""The test with which exported code declines a processor that lacks its instructions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from tcsched.codegen.llvm.ir import I32, I64, PTR, Type, Value, Writer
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


def support_test(target: Processor) -> str:
    """A module with `i1 @SUPPORTED()`. It remembers a yes, as asking can take microseconds."""
    writer = Writer({"is_supported": "@is_supported = internal global i8 0"})
    known = writer.effect(Type("i8"), "load atomic i8, ptr @is_supported monotonic, align 1")
    with writer.when(known.compare("==", 0)):
        for word, mask in _x86(writer, target) if target.is_x86 else _arm(writer, target):
            with writer.when((word & mask).compare("!=", mask)):
                writer.jump("no")
        writer.line("store atomic i8 1, ptr @is_supported monotonic, align 1")
    writer.line("ret i1 true")
    writer.label("no")
    writer.line("ret i1 false")
    return "\n".join([writer.finish(f"i1 @{SUPPORTED}() nounwind"), *writer.declarations.values()])


def _x86(writer: Writer, target: Processor) -> Iterator[tuple[Value, int]]:
    """Each word and the bits that it must have. A word is read only if those before it passed."""
    writer.declarations["cpuid"] = _machine_code("void @cpuid(i32, i32, ptr)", _CPUID)
    writer.declarations["xgetbv"] = _machine_code("i32 @xgetbv(i32)", _XGETBV)
    # Besides the processor, the operating system must keep the wide registers.
    state = 0xE6 if target.has("avx512f") else 0x6 if target.has("avx") else 0
    places = [CPUID_BITS[feature] for feature in target.enabled] + [_OSXSAVE] * bool(state)
    masks, out = Counter[tuple[int, int, str]](), writer.slot("[4 x i32]")
    for leaf, subleaf, register, bit in places:
        masks[leaf, subleaf, register] |= 1 << bit
    for (leaf, subleaf, register), mask in sorted(masks.items()):
        writer.line(f"call void @cpuid(i32 u0x{leaf:x}, i32 {subleaf}, {out})")
        place = writer.effect(PTR, f"getelementptr i32, {out}, i64 {_REGISTERS.index(register)}")
        yield writer.effect(I32, f"load i32, {place}"), mask
    if state:
        yield writer.effect(I32, "call i32 @xgetbv(i32 0)"), state


def _arm(writer: Writer, target: Processor) -> Iterator[tuple[Value, int]]:
    for key, bit, name in (place for feature, place in ARM_FEATURES.items() if target.has(feature)):
        if "apple" not in target.triple:
            yield writer.call("getauxval", I64, writer.const(key, I64)), 1 << bit
            continue
        text = f'[{len(name) + 1} x i8] c"{name}\\00"'
        writer.declarations[name] = f"@{name} = private constant {text}"
        word, size = writer.register(writer.const(0, I32)), writer.register(writer.const(4, I64))
        given = Value(writer, PTR, f"@{name}"), word.slot, size.slot, Value(writer, PTR, "null")
        writer.line(writer.call_text("sysctlbyname", I32, *given, writer.const(0, I64)))
        yield word.load(), 1


def _machine_code(signature: str, code: bytes) -> str:
    data = "".join(f"\\{byte:02X}" for byte in code)
    return (
        f"define internal {signature} naked noinline nounwind "
        f'prologue [{len(code)} x i8] c"{data}" {{\nunreachable\n}}'
    )
