"""The kernel's entry, which runs its body in the default floating-point mode.

LLVM assumes that mode, and the pool's workers have it. A caller that flushes subnormals to zero,
rounds another way or traps would otherwise change just the share of the work that it does itself.
"""

from __future__ import annotations

from tcsched.codegen.llvm import abi
from tcsched.codegen.llvm.ir import I32, I64, VOID, Value, Writer
from tcsched.hardware.cpu import Processor

BODY = "body"
_MXCSR_FLAGS, _MXCSR_DEFAULT = 0x3F, 0x1F80


def read_control(writer: Writer, target: Processor) -> Value:
    """x86's MXCSR, which also has the status flags, or Arm's FPCR."""
    if not target.is_x86:
        return writer.effect(I64, writer.call_text("llvm.aarch64.get.fpcr", I64))
    word = writer.slot(I32)
    writer.line(writer.call_text("llvm.x86.sse.stmxcsr", VOID, word))
    return writer.effect(I32, f"load i32, {word}")


def write_control(state: Value, target: Processor) -> None:
    writer = state.writer
    if not target.is_x86:
        writer.line(writer.call_text("llvm.aarch64.set.fpcr", VOID, state))
        return
    word = writer.slot(I32)
    writer.line(f"store {state}, {word}")
    writer.line(writer.call_text("llvm.x86.sse.ldmxcsr", VOID, word))


def entry(declarations: dict[str, str], target: Processor) -> str:
    """A function of its own, since LLVM may move arithmetic across a change of mode in one."""
    writer = Writer(declarations)
    call = f"call i32 @{BODY}({abi.PARAMETERS})"
    state = read_control(writer, target)
    default = state & _MXCSR_FLAGS | _MXCSR_DEFAULT if target.is_x86 else state.like(0)
    with writer.when(state.compare("!=", default)):
        write_control(default, target)
        status = writer.effect(I32, call)
        write_control(state, target)
        writer.line(f"ret {status}")
        writer.label(writer.fresh("never"))
    writer.line(f"ret {writer.effect(I32, call)}")
    return writer.finish(f"i32 @{abi.ENTRY}({abi.PARAMETERS}) nounwind")
