"""Safepoint insertion: cuts long loops into chunks, between which a kernel polls for an interrupt.

A loop that fits in one chunk never polls, and counts as a part of the loop around it. So there is
one poll for a fixed amount of work, and no count is kept.

Merely being cut slows a loop that turns out short, and a call near a hot loop takes registers from
it. So an inner loop is left whole if it is short at usual sizes, and the module says at which sizes
it must be compiled again.

Before `insert_polls`:
    for (int i = 0; i < 16777216; i++) {
After:
    // polls; operations in an iteration: 6
    for (int i = 0; i < 16777216; i++) {
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tcsched.codegen.llvm import abi
from tcsched.codegen.llvm.ir import I1, I64, PTR, Type, Value
from tcsched.codegen.llvm.nodes import MarkedLoop, is_parallel, parallel_nest
from tcsched.codegen.llvm.values import Values
from tcsched.codegen.llvm.work import Meter, Work, times
from tcsched.expr.facts import Facts
from tcsched.expr.intervals import Box
from tcsched.expr.nodes import Var
from tcsched.expr.stmt import For, Stmt
from tcsched.lower.traverse import map_statements, nested

CHUNK = 1 << 21  # operations, which take some tens of microseconds

_USUAL_SIZE, _LONG = 1024, abi.MAX_UNPOLLED // 8
_DOUBLE = Type("double")
_RARELY = '!prof !{!"branch_weights", i32 1, i32 100000}'


class PollInsertion:
    """Marks the loops to cut. Afterwards `unpolled` has the work of each loop that was left whole.

    The choice suits usual sizes, and those `expected`.
    """

    def __init__(self, sizes: Sequence[Var], expected: Mapping[str, int] | None) -> None:
        self._meter = Meter(frozenset(sizes))
        self._samples = [dict.fromkeys(sizes, _USUAL_SIZE)]
        self._samples += [{var: expected[var.name] for var in sizes}] if expected else []
        self.unpolled: list[Work] = []

    def __call__(self, stmt: Stmt) -> Stmt:
        return self._marked(stmt, {}, in_task=False)

    def _marked(self, stmt: Stmt, around: Box, *, in_task: bool) -> Stmt:
        if not isinstance(stmt, For):
            return map_statements(stmt, lambda x: self._marked(x, around, in_task=in_task))
        loops = parallel_nest(stmt) if is_parallel(stmt) and not in_task else [stmt]
        counts, inside = [], around
        for loop in loops:
            counts.append(self._meter.trips(loop, inside))
            inside = self._meter.inside(loop, inside)
        work = self._meter.work(loops[-1].body, inside)
        if not self._cuts(times(work, *counts), is_outermost=not around):
            return stmt
        body = self._marked(loops[-1].body, inside, in_task=in_task or is_parallel(stmt))
        body = nested(loops[1:], body)
        once = isinstance(stmt, MarkedLoop) and stmt.at_most_once
        return MarkedLoop(stmt.var, stmt.start, stmt.stop, body, stmt.kind, once, (*work.items(),))

    def _cuts(self, work: Work, *, is_outermost: bool) -> bool:
        if self._meter.most(work) <= (CHUNK if is_outermost else abi.MAX_UNPOLLED):
            return False
        if is_outermost or any(abi.operations(work.items(), x) > _LONG for x in self._samples):
            return True
        if work not in self.unpolled:
            self.unpolled.append(work)
        return False


@contextmanager
def iterations(values: Values, loop: For, start: Value, stop: Value) -> Iterator[Value]:
    """`Writer.loop` over some iterations of `loop`, in the form that its marks ask for."""
    writer = values.writer
    if not isinstance(loop, MarkedLoop):
        with writer.loop(start, stop) as counter:
            yield counter
    elif loop.at_most_once:
        # LLVM can take seconds to reduce the strength of a ragged tile's many addresses.
        with writer.region(is_loop=True):
            yield start
    else:
        length = _length(values, loop.work)
        with _chunks(values, start, stop, length) as chunk, writer.loop(*chunk) as counter:
            yield counter


def _length(values: Values, work: Sequence[abi.Term]) -> Value:
    """How many iterations of so much work make a chunk."""
    writer = values.writer
    if len(work) == 1 and not work[0][0]:
        return writer.const(max(CHUNK // work[0][1], 1), I64)
    with writer.at_entry(), values.state(facts=Facts(), lanes=None, mask=None):
        total = writer.const(1, _DOUBLE)  # in which it cannot wrap
        for counts, size in work:
            term = writer.const(min(size, CHUNK), _DOUBLE)
            for count in counts:
                term *= values.value(count).intrinsic("smax", 0).convert("sitofp", "double")
            total += term
        return (total.like(CHUNK) / total).convert("fptosi", "i64") + 1


@contextmanager
def _chunks(
    values: Values, start: Value, stop: Value, length: Value
) -> Iterator[tuple[Value, Value]]:
    writer, report = values.writer, values.status
    name = writer.fresh("chunk")
    end = start + (stop - start).intrinsic("smin", length)
    with writer.region(is_loop=True):
        writer.line(f"br label %{name}.start")
        writer.label(f"{name}.start")
        writer.line(f"br label %{name}")
        writer.label(name)
        phi = f"phi i64 [{{}}, %{name}.start], [{{}}, %{name}.on]".format
        first = writer.effect(I64, phi(start.ref, f"%{name}.last"))
        writer.line(f"%{name}.last = {phi(end.ref, f'%{name}.next')}")
        last = Value(writer, I64, f"%{name}.last", writer.depth)
        yield first, last
        more = writer.effect(I1, f"icmp ne {last}, {stop.ref}")
        writer.line(f"br {more}, label %{name}.poll, label %{name}.end, {_RARELY}")
        writer.label(f"{name}.poll")
        place = writer.effect(PTR, f"getelementptr {abi.REPORT}, {report}, i64 0, i32 3")
        poll = writer.effect(PTR, f"load ptr, {place}")
        must_stop = writer.effect(I1, f"call i1 {poll.ref}({report}) cold")
        writer.line(f"br {must_stop}, label %exit, label %{name}.on")
        writer.label(f"{name}.on")
        step = (stop - last).intrinsic("smin", length)
        writer.line(f"%{name}.next = add {last}, {step.ref}")
        writer.line(f"br label %{name}")
        writer.label(f"{name}.end")
