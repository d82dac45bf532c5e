"""Writes one planned kernel as CUDA C++."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

from tcsched.codegen.cuda import banks, library
from tcsched.codegen.cuda.abi import ALIGNMENT, Check, Launch
from tcsched.codegen.cuda.nodes import (
    BARRIER,
    THREAD_OF,
    THREADS,
    AllReduce,
    Fold,
    Intrinsic,
    accesses,
    label_of,
)
from tcsched.codegen.cuda.passes import KernelPlan
from tcsched.codegen.cuda.values import FAULT, FUNCTIONS, Speller, Text, identifier, type_name
from tcsched.errors import ScheduleError
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Checked, Load, Var
from tcsched.expr.printer import SUM
from tcsched.expr.reducers import ARITHMETIC, REDUCERS
from tcsched.expr.stage import short_name
from tcsched.expr.stmt import BLOCK_AXES, EMPTY, Allocate, Block, For, If, Prefetch, Stmt, Store
from tcsched.expr.traverse import walk
from tcsched.hardware.gpu import REGISTER_FILE, Gpu
from tcsched.lower.traverse import element_of

_MAX_STATIC_SHARED = 48 << 10
_WORKING_REGISTERS = 56
_LEAST_TILE = 8  # registers
_ZEROED_BYTES = 1024

CHECKED = """\
struct Failure {
  int check;
  long long value;
};

// A thread keeps its first failure, as the 0 that it goes on with may cause others.
template <class Index>
__device__ __forceinline__ Index checked(long long index, long long size, int check, Failure& f) {
  const bool inside = (unsigned long long)index < (unsigned long long)size;
  f.value = f.check ? f.value : index;
  f.check = f.check || inside ? f.check : check;
  return inside ? (Index)index : 0;
}

__device__ __forceinline__ void report(Failure* fault, const Failure& f) {
  if (f.check && !atomicCAS(&fault->check, 0, f.check)) fault->value = f.value;
}

"""


class KernelWriter:
    """`text` is the kernel, and `launch` runs it."""

    def __init__(
        self,
        name: str,
        plan: KernelPlan,
        blocks: Sequence[For],
        remote: Sequence[Buffer],
        checked: list[Check],
        gpu: Gpu,
    ) -> None:
        self._plan, self._threads, self._count = plan, math.prod(plan.block), 0
        self._arrays: dict[str, str] = {}
        self._scratch: dict[AllReduce, Buffer] = {}
        nodes = list(walk(plan.body))
        used = {item.name for item in nodes if isinstance(item, Buffer)}
        buffers = [buffer for buffer in remote if buffer.name in used]
        self._remote = {buffer.name for buffer in buffers}
        free = {item for item in nodes if isinstance(item, Var)}
        for buffer in buffers:
            free.update(*(x.variables for x in (*buffer.shape, *(buffer.strides or ()))))
        free -= {item.var for item in (*nodes, *blocks) if isinstance(item, For)} | {*THREADS}
        scalars = sorted(free, key=lambda var: var.name)
        checks = any(isinstance(item, Checked) for item in nodes)

        parameters = list(self._pointers(buffers))
        variables = {var: Text(self._name(short_name(var)), wide=True) for var in scalars}
        parameters += [f"long long {text.code}" for text in variables.values()]
        parameters += ["Failure* fault"] * checks
        shared, dynamic = self._shared([item for item in nodes if isinstance(item, AllReduce)], gpu)
        lines = [*shared, *[f"Failure {FAULT} = {{}};"] * checks]
        labels = [short_name(loop.var) for loop in blocks]
        indices = [(x.var, self._name(y), x.kind) for x, y in zip(blocks, labels, strict=True)]
        indices += [(var, f"t{axis[-1]}", axis) for axis, var in THREAD_OF.items()]
        for var, label, source in indices:
            if var in plan.body.variables:
                variables[var] = Text(label)
                lines.append(f"const int {label} = {source};")
        pointers = self._remote | {buffer.name for buffer in plan.shared if dynamic}
        values = Speller(plan.facts, variables, self._arrays, checked, pointers)
        lines += self._lines(plan.body, values, scoped=True)
        lines += [f"report(fault, {FAULT});"] * checks

        head = f'extern "C" __global__ void __launch_bounds__({self._bounds(dynamic, gpu)}) {name}('
        head += ",".join(f"\n    {parameter}" for parameter in parameters)
        self.text = "\n".join([f"{head}) {{", *_indented(lines), "}\n"])
        extents = {loop.kind: loop.stop for loop in blocks}
        x, y, z = (extents.get(axis, arith.ONE) for axis in BLOCK_AXES)
        names = tuple(buffer.name for buffer in buffers)
        self.launch = Launch(name, (x, y, z), plan.block, dynamic, names, tuple(scalars), checks)

    def _name(self, label: str) -> str:
        self._count += 1
        return identifier(label, self._count)

    def _array(self, buffer: Buffer) -> str:
        self._arrays[buffer.name] = self._name(buffer.name)
        return self._arrays[buffer.name]

    def _pointers(self, buffers: Sequence[Buffer]) -> Iterator[str]:
        uses = accesses(self._plan.body, Facts())
        written = {use.element.buffer.name for use in uses if use.verb != "reads"}
        for buffer in buffers:
            # The compiler may keep what a restricted pointer names in a register, across barriers.
            alone = "" if buffer.name in self._plan.common else " __restrict__"
            const = "" if buffer.name in written else "const "
            yield f"{const}{type_name(buffer.dtype)}*{alone} {self._array(buffer)}"

    def _bounds(self, dynamic: int, gpu: Gpu) -> str:
        """The arguments of `__launch_bounds__`: the threads, and for a tiled kernel the blocks.

        If two blocks only just fit, the compiler would take a few registers too many and halve the
        occupancy. With no count of blocks at all, it may spill a tile so that one more block fits.
        """
        threads, plan = self._threads, self._plan
        spare = REGISTER_FILE // (2 * threads) - plan.registers
        if not plan.shared or plan.registers < _LEAST_TILE:
            return str(threads)
        is_close = _WORKING_REGISTERS <= spare <= _WORKING_REGISTERS + 8
        fit = threads == 256 and 2 * dynamic < gpu.shared_per_multiprocessor
        return f"{threads}, {2 if is_close and fit else 1}"

    def _shared(self, combines: Collection[AllReduce], gpu: Gpu) -> tuple[list[str], int]:
        """The declarations of shared memory, and the bytes that the launch must supply."""
        for combine in combines:
            if count := library.scratch_elements(combine.width, self._threads):
                name = f"scratch\0{combine.cell.buffer.name}"
                self._scratch[combine] = Buffer(name, combine.cell.dtype, (count,), (1,))
        buffers = [*self._plan.shared, *self._scratch.values()]
        sizes = [-(-banks.elements(b) * b.dtype.size // ALIGNMENT) * ALIGNMENT for b in buffers]
        if (total := sum(sizes)) > gpu.shared_per_block:
            largest = label_of(buffers[sizes.index(max(sizes))].name)
            raise ScheduleError(
                f"a block needs {total} bytes of shared memory, most of all for {largest!r}, and "
                f"sm_{gpu.architecture} allows {gpu.shared_per_block}; use smaller tiles"
            )
        is_static = total <= _MAX_STATIC_SHARED
        lines = (
            [] if is_static else ["extern __shared__ __align__(16) unsigned char shared_memory[];"]
        )
        for number, buffer in enumerate(buffers):
            kind, name = type_name(buffer.dtype), self._array(buffer)
            lines.append(
                f"__shared__ __align__(16) {kind} {name}[{banks.elements(buffer)}];"
                if is_static
                else f"{kind}* const {name} = ({kind}*)&shared_memory[{sum(sizes[:number])}];"
            )
        return lines, 0 if is_static else total

    def _lines(self, stmt: Stmt, values: Speller, *, scoped: bool = False) -> Iterator[str]:
        """`scoped` says that the statement has a pair of braces to itself."""
        match stmt:
            case Block(stmts):
                for item in stmts:
                    yield from self._lines(item, values)
            case Allocate() if not scoped:
                yield from ("{", *_indented(self._lines(stmt, values, scoped=True)), "}")
            case Allocate(buffers, body):
                yield from map(self._declaration, buffers)
                yield from self._lines(body, values, scoped=True)
            case For():
                yield from self._loop(stmt, values)
            case If(condition, then, otherwise):
                yield f"if ({values(condition)}) {{"
                yield from _indented(self._lines(then, values, scoped=True))
                if otherwise != EMPTY:
                    yield "} else {"
                    yield from _indented(self._lines(otherwise, values, scoped=True))
                yield "}"
            case Store() | Fold():
                yield self._store(stmt, values)
            case AllReduce(cell, reducer, width):
                scratch = self._arrays[self._scratch[stmt].name] if stmt in self._scratch else None
                function = f"tc::reduce<tc::{REDUCERS[reducer].name}, {width}, {self._threads}>"
                room = scratch or f"({type_name(cell.dtype)}*)nullptr"
                yield f"{values(cell)} = {function}({values(cell)}, {room});"
            case Intrinsic(template, written, read):
                yield template.format(*map(values.element, written + read)) + ";"
            case Prefetch(buffer, indices):
                if buffer.name in self._remote:
                    yield self._prefetch(Load(buffer, indices), values)
            case _:
                raise TypeError(f"cannot emit {type(stmt).__name__}")

    def _declaration(self, buffer: Buffer) -> str:
        count = max(math.prod(max(int(extent), 0) for extent in buffer.shape), 1)
        # Work past a tensor's edge may read elements that nothing wrote.
        start = " = {}" if count * buffer.dtype.size <= _ZEROED_BYTES else ""
        kind, name = type_name(buffer.dtype), self._array(buffer)
        return f"alignas(16) {kind} {name}[{count}]{start};"

    def _loop(self, loop: For, values: Speller) -> Iterator[str]:
        name, wide = self._name(short_name(loop.var)), not values.fits(loop.start, loop.stop)
        count = arith.constant(arith.sub(loop.stop, loop.start))
        if loop.kind != "serial" and count is not None:
            yield "#pragma unroll" if loop.kind != "vector" or count <= 64 else ""
        elif BARRIER in walk(loop.body):
            yield "#pragma unroll 1"
        stop = values.spell(loop.stop).within(SUM)
        kind = "long long" if wide else "int"
        yield f"for ({kind} {name} = {values(loop.start)}; {name} < {stop}; {name}++) {{"
        inside = values.within(loop, Text(name, wide=wide))
        yield from _indented(self._lines(loop.body, inside, scoped=True))
        yield "}"

    def _prefetch(self, element: Load, values: Speller) -> str:
        """PTX does not promise that a prefetch of an address outside its array is harmless."""
        dims = zip(element.indices, element.buffer.shape, strict=True)
        inside = arith.all_of(c for i, n in dims for c in arith.within(i, 0, n))
        condition = values(values.facts.simplify(inside))
        return f"if ({condition}) tc::prefetch(&{values.element(element)});"

    def _store(self, stmt: Store | Fold, values: Speller) -> str:
        element = stmt.target if isinstance(stmt, Fold) else element_of(stmt)
        target, value, kind = values.element(element), values(stmt.value), type_name(element.dtype)
        if isinstance(stmt, Fold):
            line = f"tc::atomic<tc::{REDUCERS[stmt.reducer].name}, {kind}>(&{target}, {value});"
        elif stmt.reducer is None or (stmt.reducer in ARITHMETIC and element.dtype.is_float):
            line = f"{target} {stmt.reducer or ''}= {value};"
        else:
            function = FUNCTIONS[stmt.reducer]
            line = f"{target} = tc::{function}<{kind}>({target}, {value});"
        absent = values.absent(element)
        return line if absent is None else f"if ({absent[0]}) {absent[1]}; else {line}"


def _indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [f"  {line}" for line in lines if line]
