"""Cuts long loops into chunks, between which a kernel asks whether it should stop.

A loop that fits in one chunk never asks, and counts as a part of the loop around it. So there is
one poll for so much work, and no count is kept.

Merely being cut slows a loop that turns out short, and a call near a hot loop takes registers from
it. So an inner loop is left whole if it is short at usual sizes, and the module says at which sizes
that is no longer good enough.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tcsched.codegen.llvm import abi
from tcsched.codegen.llvm.ir import I1, I64, PTR, Type, Value
from tcsched.codegen.llvm.unrolling import runs_at_most_once
from tcsched.codegen.llvm.values import Values
from tcsched.codegen.llvm.work import Meter, Work, times
from tcsched.expr.facts import Facts
from tcsched.expr.intervals import Box
from tcsched.expr.nodes import Var
from tcsched.expr.stmt import For

CHUNK = 1 << 21  # operations, which take some tens of microseconds

_USUAL_SIZE, _LONG = 1024, abi.MAX_UNPOLLED // 8
_DOUBLE = Type("double")
_RARELY = '!prof !{!"branch_weights", i32 1, i32 100000}'


class Polls:
    """What the functions of a module share. `unpolled` has the work of each loop left whole."""

    def __init__(self, sizes: Sequence[Var], expected: Mapping[str, int] | None) -> None:
        self.meter = Meter(frozenset(sizes))
        self._samples = [dict.fromkeys(sizes, _USUAL_SIZE)]
        self._samples += [{var: expected[var.name] for var in sizes}] if expected else []
        self.unpolled: list[Work] = []

    def cuts(self, work: Work, *, is_outermost: bool) -> bool:
        if self.meter.most(work) <= (CHUNK if is_outermost else abi.MAX_UNPOLLED):
            return False
        if is_outermost or any(abi.operations(work.items(), x) > _LONG for x in self._samples):
            return True
        if work not in self.unpolled:
            self.unpolled.append(work)
        return False


class Polling:
    """The loops of one function. With no `polls`, none of them is cut."""

    def __init__(self, values: Values, polls: Polls | None, around: Box) -> None:
        self._values, self.polls, self.around = values, polls, around

    @contextmanager
    def loop(self, loops: list[For], start: Value, stop: Value) -> Iterator[Value]:
        """`Writer.loop`, over some iterations of a perfect nest."""
        polls, around, writer = self.polls, self.around, self._values.writer
        if (work := self._enter(loops)) is None:
            self.polls = None
        if len(loops) == 1 and runs_at_most_once(loops[0], self._values.facts):
            # LLVM can take seconds to reduce the strength of a ragged tile's many addresses.
            with writer.region(is_loop=True):
                yield start
        elif work is None:
            with writer.loop(start, stop) as counter:
                yield counter
        else:
            with self._chunks(start, stop, self._length(work)) as chunk, writer.loop(*chunk) as at:
                yield at
        self.polls, self.around = polls, around

    def _enter(self, loops: list[For]) -> Work | None:
        """The work of one iteration, if the loops are to be cut."""
        if self.polls is None:
            return None
        counts, is_outermost, meter = [], not self.around, self.polls.meter
        for loop in loops:
            counts.append(meter.trips(loop, self.around))
            self.around = meter.inside(loop, self.around)
        work = meter.work(loops[-1].body, self.around)
        return work if self.polls.cuts(times(work, *counts), is_outermost=is_outermost) else None

    def _length(self, work: Work) -> Value:
        """How many iterations of so much work make a chunk."""
        values, writer = self._values, self._values.writer
        if work.keys() == {()}:
            return writer.const(max(CHUNK // work[()], 1), I64)
        with writer.at_entry(), values.state(facts=Facts(), lanes=None, mask=None):
            total = writer.const(1, _DOUBLE)  # in which it cannot wrap
            for counts, size in work.items():
                term = writer.const(min(size, CHUNK), _DOUBLE)
                for count in counts:
                    term *= values.value(count).intrinsic("smax", 0).convert("sitofp", "double")
                total += term
            return (total.like(CHUNK) / total).convert("fptosi", "i64") + 1

    @contextmanager
    def _chunks(self, start: Value, stop: Value, length: Value) -> Iterator[tuple[Value, Value]]:
        writer, report = self._values.writer, self._values.status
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
