"""A program with the steps taken on it and the tree that each gave, as an immutable record.

The schedulers, the tuner and the driver work on this. `LoopNest` wraps it for users.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tcsched.bounds.effort import TooHard, allowance
from tcsched.errors import ArgumentError, ScheduleError, SourceError
from tcsched.expr.nodes import Var
from tcsched.expr.stage import Program
from tcsched.expr.stmt import Function
from tcsched.expr.tree import Tree
from tcsched.frontend.widening import with_stand_ins
from tcsched.loopnest.advice import fix_for
from tcsched.loopnest.construct import unscheduled
from tcsched.loopnest.history import Trace, take
from tcsched.loopnest.limits import MAX_STEPS, STEP_WORK, WORK_PER_STATEMENT
from tcsched.loopnest.proof import prove
from tcsched.loopnest.refusal import Refusal
from tcsched.loopnest.schedule import Schedule, Step, past_limit, values_of
from tcsched.loopnest.size import check_size_on_cpu
from tcsched.loopnest.steps import perform, positional
from tcsched.lower.passes import lower
from tcsched.verify.reads import out_of_bounds
from tcsched.verify.verifier import nonlinear_sizes, verify


@dataclass(frozen=True, eq=False, repr=False)
class ScheduledProgram:
    """Each method that takes steps returns a new record, or raises ScheduleError.

    `steps` are in the order given, and `trace` is in the order in which they took effect.
    """

    program: Program
    trace: Trace
    steps: tuple[Step, ...] = ()
    reads_depend_on_sizes: bool = False  # whether they are in bounds is checked at each call

    @staticmethod
    def of(program: Program) -> ScheduledProgram:
        """The program with no steps taken."""
        return ScheduledProgram(program, Trace(unscheduled(program)))

    def with_reads_checked(self) -> ScheduledProgram:
        """For a program whose front end does not prove that its reads are in bounds."""
        fault = out_of_bounds(self.program, self.start.assumptions)
        if fault is not None and not self.start.sizes:
            raise SourceError(fault)
        return replace(self, reads_depend_on_sizes=fault is not None)

    @property
    def start(self) -> Tree:
        return self.trace.start

    @property
    def tree(self) -> Tree:
        return self.trace.tree

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.steps)

    @property
    def history(self) -> Schedule:
        """The steps in the order in which they took effect."""
        return Schedule(step for step, _ in self.trace.entries)

    def apply(self, schedule: Iterable[Step]) -> ScheduledProgram:
        """Takes the steps, and proves each."""
        steps = tuple(schedule)
        _check_count(len(self.steps) + len(steps))
        if (start := self._start_for(steps)) is not self.start:
            return replace(self, trace=Trace(start), steps=()).apply(self.steps + steps)
        taken, trace = list(self.steps), self.trace
        for step in steps:
            with allowance(_work_for(trace.tree)) as meter:
                try:
                    if trace.entries:  # a step pays only for what it adds to the proof
                        with meter.waived():
                            verify(trace.tree)
                    step = positional(step)
                    trace = take(trace, step)
                except (Refusal, TooHard) as error:
                    if isinstance(error, Refusal):
                        error.fix = fix_for(trace, step, error)
                    raise _refused(self.program, len(taken) + 1, step, error) from None
            taken.append(step)
        return replace(self, steps=tuple(taken), trace=trace)

    def _start_for(self, steps: Sequence[Step]) -> Tree:
        """The unscheduled loops. A schedule for larger sizes may name `C_int64` or `C#check`,
        which these sizes do not need; they are then added."""
        named = {x.partition(".")[0] for s in steps for x in values_of(s) if isinstance(x, str)}
        program = with_stand_ins(self.program, named.union(self.start.order))
        is_same = program is self.program or len(program.stages) == len(self.start.order)
        return self.start if is_same else unscheduled(program)

    def adopt(self, history: Iterable[tuple[Step, Tree]]) -> ScheduledProgram:
        """Takes on a scheduler's steps. Proving only the last tree keeps first calls quick."""
        trace = Trace(self.start, tuple(history))
        _check_count(len(trace.entries))
        if trace.entries:
            _prove(trace, len(trace.entries))
            _check_for_cpu(trace.tree)
        return replace(self, steps=tuple(step for step, _ in trace.entries), trace=trace)

    def restore(self, schedule: Schedule, history: Schedule) -> ScheduledProgram:
        """Rebuilds a record that was made from this one, given its `schedule` and `history`.

        `apply` would not do: it may move a step, or refuse a scheduler's unfinished loops. The work
        has no limit, since these steps have been accepted once.
        """
        if schedule.steps == self.steps:
            return self
        start = tree = self._start_for(schedule.steps)
        entries = []
        with allowance(sys.maxsize):
            for step in history:
                entries.append((step, tree := perform(tree, step).tree))
            prove(tree)
        return replace(self, steps=schedule.steps, trace=Trace(start, tuple(entries)))

    def undo(self) -> ScheduledProgram:
        if not self.steps:
            raise ScheduleError("there is no step to undo")
        start, entries = self.trace
        if self.history == self.schedule:
            return replace(self, steps=self.steps[:-1], trace=Trace(start, entries[:-1]))
        return replace(self, steps=(), trace=Trace(start)).apply(self.steps[:-1])

    def unproved_sizes(self) -> tuple[Var, ...]:
        """The sizes without whose values the tree is proved only at samples."""
        return nonlinear_sizes(self.tree) if self.steps else ()

    def check_sizes(self, sizes: Mapping[Var, int]) -> None:
        """Finishes the proofs that had to wait for the values of symbolic sizes."""
        if self.reads_depend_on_sizes and (
            fault := out_of_bounds(self.program, self.start.assumptions, sizes)
        ):
            raise ArgumentError(fault)
        try:
            if sizes and self.unproved_sizes():
                _prove(self.trace, len(self.trace.entries), sizes)
        except ScheduleError:
            for number in range(1, len(self.trace.entries)):  # to blame the first wrong step
                _prove(self.trace, number, sizes)
            raise

    def lower_for_cpu(self) -> Function:
        """The CPU unrolls less than a GPU, whereas the evaluator takes what any target does."""
        _check_for_cpu(self.tree)
        return lower(self.tree)


def _check_count(steps: int) -> None:
    if steps > MAX_STEPS:
        raise ScheduleError(f"a schedule is limited to {MAX_STEPS} steps")


def _work_for(tree: Tree) -> int:
    statements = max(len(tree.order), len(tree.derivation.program.stages))  # some may be inlined
    return max(STEP_WORK, WORK_PER_STATEMENT * statements)


def _prove(trace: Trace, number: int, sizes: Mapping[Var, int] | None = None) -> None:
    """Proves the tree after so many steps."""
    step, tree = trace.entries[number - 1]
    try:
        with allowance(4 * _work_for(tree)):  # a scheduler's steps are all proved at once
            prove(tree, sizes and {var: sizes[var] for var in nonlinear_sizes(tree)})
    except (Refusal, TooHard) as error:
        raise _refused(tree.derivation.program, number, step, error) from None


def _check_for_cpu(tree: Tree) -> None:
    try:
        check_size_on_cpu(tree)
    except Refusal as refusal:
        raise _explained("these loops cannot be compiled.", refusal) from None


def _refused(program: Program, number: int, step: Step, error: Refusal | TooHard) -> ScheduleError:
    if isinstance(error, TooHard):
        error = Refusal(
            "the proof takes too long.", "use fewer levels of fuse and split on one loop."
        )
    lines = {stage.name: stage.line for stage in program.stages}
    name = error.violation.stage if error.violation else None
    is_helpful = name in lines and len(set(lines.values())) > 1
    source = f"{name} is in line {lines[name]}." if name and is_helpful else ""
    call = f"{step.name}(...)" if past_limit(step) else step
    return _explained(f"step {number}, {call}: refused.", error, source)


def _explained(title: str, refusal: Refusal, source: str = "") -> ScheduleError:
    example = refusal.violation.example if refusal.violation else ""
    parts = {"reason:": refusal.reason, "example:": example, "source:": source, "fix:": refusal.fix}
    lines = [f"  {label:8} {text}" for label, text in parts.items() if text]
    return ScheduleError("\n".join([title, *lines]))
