"""x86's `min` and `max`, which may drop a NaN, and the status flag that they raise when they do.

Testing the flag after a long loop is cheaper than keeping NaN at every step.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tcsched.codegen.llvm.float_mode import read_control, write_control
from tcsched.codegen.llvm.ir import I32, Type, Value, Writer
from tcsched.hardware.cpu import Processor

_INVALID = 1  # its bit in MXCSR
_ROUNDING_AS_SET = 4  # an operand of the AVX-512 intrinsics; 8 would suppress the flag


def flagging(op: str, a: Value, b: Value, target: Processor) -> Value:
    """`min` or `max` of two vectors of 16 bytes or more. A NaN in either raises the flag.

    Only an intrinsic pins the instruction: a comparison and a selection may become quiet ones.
    """
    writer, size = a.writer, a.type.size
    if size > target.register_bytes:
        return writer.by_halves(lambda x, y: flagging(op, x, y, target), a, b)
    kind = f"{op}.ps" if a.type.scalar == "float" else f"{op}.pd"
    if size == 64:
        rounding = writer.const(_ROUNDING_AS_SET, I32)
        return writer.call(f"llvm.x86.avx512.{kind}.512", a.type, a, b, rounding)
    family = "sse" if a.type.scalar == "float" else "sse2"
    name = f"avx.{kind}.256" if size == 32 else f"{family}.{kind}"
    return writer.call(f"llvm.x86.{name}", a.type, a, b)


class InvalidFlag:
    """The flag, for one function."""

    def __init__(self, writer: Writer, target: Processor) -> None:
        self._writer, self._target = writer, target
        with writer.at_entry():
            # An emulator may keep no flags. There, every loop counts as having raised it.
            with self.watched() as state:
                nan = self._through_memory(writer.const(float("nan"), Type("float", 4)))
                self._broken = ~self.raised([flagging("min", nan, nan, target)])
            write_control(state, target)

    @contextmanager
    def watched(self) -> Iterator[Value]:
        """Lowers the flag, and afterwards leaves it raised if the caller had it so."""
        state = read_control(self._writer, self._target)
        was_raised = (state & _INVALID).compare("!=", 0)
        with self._writer.when(was_raised):
            write_control(state ^ _INVALID, self._target)
        yield state
        with self._writer.when(was_raised):
            write_control(read_control(self._writer, self._target) | _INVALID, self._target)

    def raised(self, results: list[Value]) -> Value:
        """Whether the flag is up once `results` exist. Only a store makes LLVM wait for them."""
        for value in results:
            self._writer.line(f"store volatile {value}, {self._writer.slot(value.type)}")
        return (read_control(self._writer, self._target) & _INVALID).compare("!=", 0)

    def may_have_dropped_nan(self, results: list[Value]) -> Value:
        return self.raised(results) | self._broken

    def _through_memory(self, value: Value) -> Value:
        slot = self._writer.slot(value.type)
        self._writer.line(f"store volatile {value}, {slot}")
        return self._writer.effect(value.type, f"load volatile {value.type}, {slot}")
