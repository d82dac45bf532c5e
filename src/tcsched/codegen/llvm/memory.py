"""Vector loads and stores. None of them touches memory beyond its first and last element.

Nothing is assumed of alignment. A `count` is how many leading lanes are in use; the others load
as zero.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from tcsched.codegen.llvm.ir import PTR, VOID, Type, Value, Writer
from tcsched.hardware.cpu import Processor

_ROW_BYTES = 16  # shuffles are cheap only within groups of this size
_MAX_RUNS = 4
_SHORTEST_ROW = 4  # elements, that are quicker to transpose than to load one by one
_MANY_LANES = 16  # beside a branch for each of which, a call costs little


@dataclass(frozen=True, slots=True, kw_only=True)
class _Displaced(Value):
    """A pointer that is a constant number of bytes from `base`."""

    base: Value
    bytes: int


@dataclass(frozen=True)
class BufferMemory:
    """Accesses to one buffer. Loads of one `version` are shared, and hoisted as far as `floor`."""

    writer: Writer
    target: Processor
    scalar: str
    version: object
    floor: int
    in_bytes: bool = False  # what offsets count, if not elements

    def at(self, pointer: Value, offset: Value | int) -> Value:
        if isinstance(offset, int):
            return self._displaced(
                pointer, offset * (1 if self.in_bytes else Type(self.scalar).size)
            )
        text = f"getelementptr {'i8' if self.in_bytes else self.scalar}, {pointer}, {offset}"
        return self.writer.pure(offset.type.of("ptr"), text, pointer, offset)

    def _displaced(self, base: Value, distance: int) -> Value:
        """Constant offsets are added up, so that two ways to one address share their loads."""
        if isinstance(base, _Displaced):
            distance, base = base.bytes + distance, base.base
        if distance == 0:
            return base
        made = self.writer.pure(PTR, f"getelementptr i8, {base}, i64 {distance}", base)
        return _Displaced(self.writer, PTR, made.ref, made.depth, base=base, bytes=distance)

    def _read(self, type: Type, text: str, *operands: Value) -> Value:
        return self.writer.pure(type, text, *operands, floor=self.floor, version=self.version)

    def load(self, pointer: Value, lanes: int = 0) -> Value:
        type = Type(self.scalar, lanes)
        return self._read(type, f"load {type}, {pointer}, align 1", pointer)

    def masked_load(self, pointer: Value, mask: Value) -> Value:
        """From consecutive elements, or from a vector of pointers."""
        type = mask.type.of(self.scalar)
        kind = "gather" if pointer.type.lanes else "load"
        name = f"llvm.masked.{kind}.{type.suffix}.{pointer.type.suffix}"
        args = pointer, mask, self.writer.const(0, type)
        return self._read(type, self._masked_call(name, type, args, pointer, mask), *args)

    def _masked_call(
        self, name: str, result: Type, args: Sequence[Value], pointer: Value, mask: Value
    ) -> str:
        """With no instruction for it, LLVM writes a branch for each lane, wherever it is called.

        That is slow to compile, so a module then has one copy, in a function of its own.
        """
        writer, type = self.writer, mask.type.of(self.scalar)
        gathers = self.target.has("avx512f") and type.bits >= 32
        is_native = gathers if pointer.type.lanes else self.has_masks
        if is_native or type.lanes < _MANY_LANES or not mask.ref.startswith("%"):
            return writer.call_text(name, result, *args)
        own = name.removeprefix("llvm.")
        if own not in writer.declarations:
            body = Writer(writer.declarations)
            parameters = [Value(body, arg.type, f"%a{n}") for n, arg in enumerate(args)]
            call = body.call_text(name, result, *parameters)
            if result == VOID:
                body.line(call)
            body.line("ret void" if result == VOID else f"ret {body.effect(result, call)}")
            header = f"internal {result} @{own}({', '.join(map(str, parameters))}) nounwind"
            writer.declarations[own] = body.finish(header)
        return writer.call_text(own, result, *args)

    def masked_strided(self, pointer: Value, stride: int, mask: Value) -> Value:
        """Lane n from `n * stride`, by masked loads of the span. The stride is positive."""
        width, parts = mask.type.lanes, []
        for start in range(0, stride * width, width):
            order = [width if n % stride else n // stride for n in range(start, start + width)]
            wanted = self.writer.shuffle(mask, mask.like(0), order)
            parts.append(self.masked_load(self.at(pointer, start), wanted))
        return self.writer.shuffle(self._joined(parts), None, range(0, stride * width, stride))

    @property
    def has_masks(self) -> bool:
        """Whether a masked load is one instruction."""
        wide = Type(self.scalar).bits >= 32
        return self.target.has("avx512bw") or (self.target.has("avx") and wide)

    def leading(self, pointer: Value, count: int, width: int) -> Value:
        if count == width:
            return self.load(pointer, width)
        if self.has_masks:
            return self.masked_load(
                pointer, self.writer.vector([n < count for n in range(width)], "i1")
            )
        part = self.load(pointer, count)
        return self.writer.shuffle(part, part.like(0), [min(n, count) for n in range(width)])

    def strided(self, pointer: Value, stride: int, count: int, width: int, near: range) -> Value:
        """Lane n from `n * stride`. The same lanes at each offset in `near` are read as well."""
        group = _ROW_BYTES * 8 // Type(self.scalar).bits
        if abs(stride) <= 4 and not (abs(stride) == group <= len(near)):
            return self._picked(pointer, stride, count, width, near)
        if len(near) >= group and width >= group:
            first = min(near.start + -near.start // group * group, near.stop - group)
            rows = [self.load(self.at(pointer, first + n * stride), group) for n in range(count)]
            return self._transposed(rows, width)[-first]
        if len(near) >= _SHORTEST_ROW and width >= group > len(near):
            starts = [self.at(pointer, near.start + n * stride) for n in range(count)]
            rows = [self.leading(start, len(near), group) for start in starts]
            return self._transposed(rows, width)[-near.start]
        scalars = [self.load(self.at(pointer, lane * stride)) for lane in range(count)]
        return self.writer.assemble(scalars, width)

    def scattered(self, pointer: Value, offsets: list[int], width: int) -> Value | None:
        """Lane n from `offsets[n]`, if a few vectors hold them all."""
        starts: list[int] = []
        for offset in sorted(offsets):
            if not starts or offset >= starts[-1] + width:
                starts.append(offset)
        if len(starts) > _MAX_RUNS:
            return None
        homes = [bisect_right(starts, offset) - 1 for offset in offsets]
        places = [offset - starts[home] for offset, home in zip(offsets, homes, strict=True)]
        parts = []
        for number, start in enumerate(starts):
            span = 1 + max(p for p, home in zip(places, homes, strict=True) if home == number)
            parts.append(self.leading(self.at(pointer, start), span, width))
        order = [home * width + place for home, place in zip(homes, places, strict=True)]
        return self.writer.shuffle(
            self._joined(parts), None, order + order[-1:] * (width - len(order))
        )

    def _picked(self, pointer: Value, stride: int, count: int, width: int, near: range) -> Value:
        """Loads the whole span, and picks lanes from it. Neighbours share the loads."""
        before = -near.start % abs(stride)
        low = min(0, (count - 1) * stride) - before
        span = (count - 1) * abs(stride) + min(abs(stride), near.stop + before)
        starts = [max(0, min(start, span - width)) for start in range(0, span, width)]
        parts = [self.leading(self.at(pointer, low + s), min(width, span), width) for s in starts]
        order = []
        for lane in range(width):
            place = min(lane, count - 1) * stride - low
            order.append(place // width * width + place - starts[place // width])
        return self.writer.shuffle(self._joined(parts), None, order)

    def _transposed(self, rows: list[Value], width: int) -> list[Value]:
        """The vectors at consecutive offsets, from one short row for each lane."""
        group = rows[0].type.lanes
        rows = rows + [rows[0].like(0)] * (width - len(rows))
        vectors = [self._joined(rows[n::group]) for n in range(group)]
        half = group // 2
        orders = [
            [
                base + side + n + other
                for base in range(0, width, group)
                for n in range(half)
                for other in (0, width)
            ]
            for side in (0, half)
        ]
        for _ in range(group.bit_length() - 1):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [self.writer.shuffle(a, b, order) for a, b in pairs for order in orders]
        return vectors

    def _joined(self, parts: Sequence[Value]) -> Value:
        while len(parts) > 1:
            parts = [*parts, parts[-1]][: len(parts) + len(parts) % 2]
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self.writer.shuffle(a, b, range(2 * a.type.lanes)) for a, b in pairs]
        return parts[0]

    def store(self, pointer: Value, value: Value) -> None:
        self.writer.line(f"store {value}, {pointer}, align 1")

    def masked_store(self, pointer: Value, value: Value, mask: Value) -> None:
        kind = "store" if pointer.type == PTR else "scatter"
        name = f"llvm.masked.{kind}.{value.type.suffix}.{pointer.type.suffix}"
        self.writer.line(self._masked_call(name, VOID, (value, pointer, mask), pointer, mask))

    def store_interleaved(self, pointer: Value, vectors: Sequence[Value], count: int) -> None:
        """The first lane of each vector, then the second of each, and so on for `count` lanes."""
        width, ways, whole = vectors[0].type.lanes, len(vectors), self._joined(vectors)
        for start in range(0, ways * count, width):
            order = [n % ways * width + n // ways for n in range(start, start + width)]
            part = self.writer.shuffle(whole, None, order)
            self.store_leading(self.at(pointer, start), part, min(ways * count - start, width))

    def store_leading(self, pointer: Value, value: Value, count: int) -> None:
        """As narrower vectors, because a masked store takes ten times as long on some CPUs."""
        done, size = 0, value.type.lanes
        while done < count:
            while size > count - done:
                size //= 2
            whole = size == value.type.lanes
            part = value if whole else self.writer.shuffle(value, None, range(done, done + size))
            self.store(self.at(pointer, done), part)
            done += size
