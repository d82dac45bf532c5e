"""Writes one LLVM function as text, which is much faster than building llvmlite's objects.

Pure instructions are numbered by value and placed outside every loop that they do not depend on,
because llvmlite exposes neither of those passes.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple


class Type(NamedTuple):
    """An LLVM scalar type, or with `lanes` a vector of it."""

    scalar: str
    lanes: int = 0

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.scalar}>" if self.lanes else self.scalar

    def of(self, scalar: str) -> Type:
        """The same number of lanes of another scalar type."""
        return Type(scalar, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.scalar in ("float", "double")

    @property
    def bits(self) -> int:
        return {"float": 32, "double": 64, "ptr": 64}.get(self.scalar) or int(self.scalar[1:])

    @property
    def size(self) -> int:
        return self.bits * (self.lanes or 1) // 8

    @property
    def suffix(self) -> str:
        """How the type is spelt in an intrinsic's name."""
        name = "p0" if self.scalar == "ptr" else f"f{self.bits}" if self.is_float else self.scalar
        return f"v{self.lanes}{name}" if self.lanes else name


I1, I32, I64, PTR, VOID = map(Type, ("i1", "i32", "i64", "ptr", "void"))

_OPCODES = {
    "+": ("add", "fadd"),
    "-": ("sub", "fsub"),
    "*": ("mul", "fmul"),
    "/": ("sdiv", "fdiv"),
    "&": ("and", ""),
    "|": ("or", ""),
    "^": ("xor", ""),
    "<<": ("shl", ""),
    ">>": ("ashr", ""),
}
_PREDICATES = {
    "<": ("slt", "olt"),
    "<=": ("sle", "ole"),
    ">": ("sgt", "ogt"),
    ">=": ("sge", "oge"),
    "==": ("eq", "oeq"),
    "!=": ("ne", "une"),
}


def _operator(op: str) -> Callable[[Value, Value | float], Value]:
    if op in _PREDICATES:
        return lambda a, b: a.compare(op, b)
    return lambda a, b: a.operate(op, b)


@dataclass(frozen=True, slots=True)
class Value:
    """An SSA value. Its operators emit strict IEEE or signed-integer instructions."""

    writer: Writer
    type: Type
    ref: str
    depth: int = 0  # of the region that defines it

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def like(self, other: Value | float) -> Value:
        """`other`, with a Python number made a constant of this type."""
        return other if isinstance(other, Value) else self.writer.const(other, self.type)

    def instruction(self, opcode: str, other: Value | float, result: Type | None = None) -> Value:
        right = self.like(other)
        assert right.type == self.type, f"{opcode} {self}, {right}"
        return self.writer.pure(result or self.type, f"{opcode} {self}, {right.ref}", self, right)

    def operate(self, op: str, other: Value | float) -> Value:
        return self.instruction(_OPCODES[op][self.type.is_float], other)

    def compare(self, op: str, other: Value | float) -> Value:
        """A comparison by its C symbol, or by an LLVM predicate such as "ult" or "uno"."""
        predicate = _PREDICATES[op][self.type.is_float] if op in _PREDICATES else op
        opcode = "fcmp" if self.type.is_float else "icmp"
        return self.instruction(f"{opcode} {predicate}", other, self.type.of("i1"))

    def convert(self, opcode: str, scalar: str) -> Value:
        """`sitofp`, `bitcast` and the like, to the same number of lanes of `scalar`."""
        result = self.type.of(scalar)
        return self.writer.pure(result, f"{opcode} {self} to {result}", self)

    def select(self, then: Value | float, otherwise: Value | float) -> Value:
        """`self ? then : otherwise`. At least one of the two is a Value."""
        model = then if isinstance(then, Value) else otherwise
        assert isinstance(model, Value)
        a, b = model.like(then), model.like(otherwise)
        return self.writer.pure(a.type, f"select {self}, {a}, {b}", self, a, b)

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """`llvm.<name>` where the operands and the result all have this type."""
        args = [self, *map(self.like, others)]
        return self.writer.call(f"llvm.{name}.{self.type.suffix}", self.type, *args)

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__, __truediv__ = _operator("-"), _operator("/")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return self.writer.pure(self.type, f"fneg {self}", self) if self.type.is_float else 0 - self


class Register(NamedTuple):
    """A stack slot for values of one type, which LLVM turns into a register."""

    slot: Value
    type: Type

    def load(self) -> Value:
        return self.slot.writer.effect(self.type, f"load {self.type}, {self.slot}")

    def store(self, value: Value) -> None:
        self.slot.writer.line(f"store {value}, {self.slot}")


def literal(number: float, scalar: str) -> str:
    if scalar == "float":
        number = struct.unpack("f", struct.pack("f", number))[0]
    if scalar in ("float", "double"):
        return f"0x{struct.unpack('Q', struct.pack('d', number))[0]:016X}"
    return str(int(number) & 1 if scalar == "i1" else int(number))


@dataclass(slots=True)
class _Section:
    """The text of a function's, a loop's or a branch's body, while it is being written."""

    is_loop: bool
    lines: list[str] = field(default_factory=list)
    known: dict[object, Value] = field(default_factory=dict)


class Writer:
    """The body of one function. `declarations` is shared by the functions of a module."""

    def __init__(self, declarations: dict[str, str]) -> None:
        self.declarations = declarations
        self.regions = [_Section(is_loop=False)]
        self._slots: list[str] = []
        self._count = 0
        self.pinned_bytes = 0  # the size of a vector register, if `in_step` is to have an effect

    @property
    def depth(self) -> int:
        return len(self.regions) - 1

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def const(self, number: float, type: Type) -> Value:
        text = literal(number, type.scalar)
        return Value(self, type, f"splat ({type.scalar} {text})" if type.lanes else text)

    def vector(self, numbers: Sequence[float], scalar: str) -> Value:
        items = ", ".join(f"{scalar} {literal(number, scalar)}" for number in numbers)
        return Value(self, Type(scalar, len(numbers)), f"<{items}>")

    def line(self, text: str) -> None:
        self.regions[-1].lines.append(f"  {text}")

    def label(self, name: str) -> None:
        self.regions[-1].lines.append(f"{name}:")

    def jump(self, label: str) -> None:
        """What is written after it, up to the end of the region, never runs."""
        self.line(f"br label %{label}")
        self.label(self.fresh("never"))

    def effect(self, type: Type, text: str) -> Value:
        """An instruction that stays where it is written."""
        value = Value(self, type, self.fresh("%v"), self.depth)
        self.line(f"{value.ref} = {text}")
        return value

    def pure(
        self, type: Type, text: str, *operands: Value, floor: int = 0, version: object = None
    ) -> Value:
        """An instruction that may be shared, and moved out of loops as far as region `floor`.

        Two with the same text are the same value only if they have the same `version`.
        """
        key = (text, version)
        for region in reversed(self.regions):
            if key in region.known:
                return region.known[key]
        needed = max([floor, *(operand.depth for operand in operands)])
        depth = self.depth
        while depth > needed and self.regions[depth].is_loop:
            depth -= 1
        value = Value(self, type, self.fresh("%v"), depth)
        self.regions[depth].lines.append(f"  {value.ref} = {text}")
        self.regions[depth].known[key] = value
        return value

    def shared(self, key: object, make: Callable[[], Value]) -> Value:
        """What `make` gave for this key at a place that always runs earlier, or else gives now."""
        for region in reversed(self.regions):
            if key in region.known:
                return region.known[key]
        value = self.regions[-1].known[key] = make()
        return value

    def call_text(self, name: str, result: Type, *args: Value) -> str:
        """Declares a function and spells a call of it."""
        parameters = ", ".join(str(arg.type) for arg in args)
        self.declarations.setdefault(name, f"declare {result} @{name}({parameters})")
        return f"call {result} @{name}({', '.join(map(str, args))})"

    def call(self, name: str, result: Type, *args: Value) -> Value:
        """A call of a function without side effects."""
        return self.pure(result, self.call_text(name, result, *args), *args)

    def slot(self, type: Type | str, align: int = 0) -> Value:
        """Stack memory for the whole function, by default aligned as a plain load assumes."""
        name = self.fresh("%s")
        self._slots.append(f"  {name} = alloca {type}" + f", align {align}" * bool(align))
        return Value(self, PTR, name)

    def register(self, start: Value) -> Register:
        register = Register(self.slot(start.type), start.type)
        register.store(start)
        return register

    def shuffle(self, a: Value, b: Value | None, order: Sequence[int]) -> Value:
        """The listed lanes of `a` followed by `b`. A negative number leaves a lane undefined."""
        b = b or Value(self, a.type, "poison")
        picks = ", ".join(f"i32 {lane}" if lane >= 0 else "i32 poison" for lane in order)
        text = f"shufflevector {a}, {b}, <{len(order)} x i32> <{picks}>"
        return self.pure(Type(a.type.scalar, len(order)), text, a, b)

    def in_step(self, value: Value) -> Value:
        """A vector of several registers, all of which are computed before anything that follows.

        To save registers, LLVM would finish one register's chain of operations before it starts
        the next, and the processor then waits on each link. Empty assembly keeps its place.
        """
        if not self.pinned_bytes or value.type.size < self.pinned_bytes:
            return value
        if value.type.size == self.pinned_bytes:
            text = f'call {value.type} asm sideeffect "", "=v,0"({value})'
            return self.pure(value.type, text, value)
        return self.by_halves(self.in_step, value)

    def by_halves(self, function: Callable[..., Value], *vectors: Value) -> Value:
        lanes = range(vectors[0].type.lanes)
        low, high = (
            function(*(self.shuffle(vector, None, half) for vector in vectors))
            for half in (lanes[: len(lanes) // 2], lanes[len(lanes) // 2 :])
        )
        return self.shuffle(low, high, lanes)

    def extract(self, vector: Value, lane: int) -> Value:
        return self.pure(Type(vector.type.scalar), f"extractelement {vector}, i32 {lane}", vector)

    def assemble(self, scalars: Sequence[Value], lanes: int) -> Value:
        """A vector that starts with the scalars; any further lanes are zero."""
        vector = Value(self, Type(scalars[0].type.scalar, lanes), "zeroinitializer")
        for lane, scalar in enumerate(scalars):
            text = f"insertelement {vector}, {scalar}, i32 {lane}"
            vector = self.pure(vector.type, text, vector, scalar)
        return vector

    def splat(self, value: Value, lanes: int) -> Value:
        """`value` in every lane. A vector, or any value when `lanes` is 0, stays as it is."""
        if value.type.lanes or not lanes:
            return value
        if not value.ref.startswith("%"):
            return Value(self, Type(value.type.scalar, lanes), f"splat ({value})")
        return self.shuffle(self.assemble([value], 1), None, [0] * lanes)

    @contextmanager
    def region(self, *, is_loop: bool) -> Iterator[None]:
        """Collects lines apart, so that the enclosing region can still grow in front of them."""
        self.regions.append(_Section(is_loop))
        yield
        lines = self.regions.pop().lines
        self.regions[-1].lines += lines

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Writes in front of all the loops and branches that are open."""
        opened, self.regions = self.regions, self.regions[:1]
        yield
        self.regions = opened

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        name = self.fresh("if")
        with self.region(is_loop=False):
            self.line(f"br {condition}, label %{name}, label %{name}.end")
            self.label(name)
            yield
            self.line(f"br label %{name}.end")
            self.label(f"{name}.end")

    @contextmanager
    def loop(self, start: Value, stop: Value) -> Iterator[Value]:
        """A counted loop. The caller makes sure that it runs at least once."""
        name = self.fresh("for")
        with self.region(is_loop=True):
            self.line(f"br label %{name}.start")
            self.label(f"{name}.start")
            self.line(f"br label %{name}")
            self.label(name)
            incoming = f"[{start.ref}, %{name}.start], [%{name}.next, %{name}.latch]"
            counter = self.effect(I64, f"phi i64 {incoming}")
            yield counter
            self.line(f"br label %{name}.latch")
            self.label(f"{name}.latch")
            self.line(f"%{name}.next = add nsw {counter}, 1")
            self.line(f"%{name}.done = icmp eq i64 %{name}.next, {stop.ref}")
            self.line(f"br i1 %{name}.done, label %{name}.end, label %{name}")
            self.label(f"{name}.end")

    def finish(self, header: str) -> str:
        """The function's text. `header` is what follows `define`."""
        return "\n".join([f"define {header} {{", *self._slots, *self.regions[0].lines, "}"])
