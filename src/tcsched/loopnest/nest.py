"""`LoopNest`: a program, the steps taken on it so far, and the tree that each of them gave."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import numpy as np

from tcsched.bounds.effort import allowance
from tcsched.errors import ArgumentError, ScheduleError, SourceError, suggestion
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.stage import Program
from tcsched.expr.stmt import For, Function, Stmt, Store, allocations
from tcsched.expr.tree import Tree
from tcsched.frontend.builder.compute import Tensor, program_of
from tcsched.frontend.widening import with_stand_ins
from tcsched.loopnest.advice import way_out
from tcsched.loopnest.construct import unscheduled
from tcsched.loopnest.edit import Refusal, loop_names
from tcsched.loopnest.gpu import axes, doubling, tensorize
from tcsched.loopnest.history import Trail, take
from tcsched.loopnest.limits import MAX_ARGUMENTS, MAX_STEPS, SECONDS_A_STATEMENT, STEP_SECONDS
from tcsched.loopnest.primitives import (
    accumulators,
    caching,
    consumers,
    hints,
    inline,
    partials,
    placement,
    sliding,
)
from tcsched.loopnest.primitives import loops as reshaping
from tcsched.loopnest.proof import prove
from tcsched.loopnest.schedule import PRIMITIVES, Schedule, Step, fault_in
from tcsched.loopnest.size import check_size_on_cpu
from tcsched.loopnest.steps import positional, signature_of
from tcsched.lower.passes import Lowering, lower
from tcsched.verify.reads import out_of_bounds
from tcsched.verify.verifier import nonlinear_sizes

P = ParamSpec("P")
Named = str | Tensor | Buffer | Store


def primitive(
    transform: Callable[Concatenate[Tree, P], Tree],
) -> Callable[Concatenate[LoopNest, P], LoopNest]:
    """Makes a tree rewrite a method, a step of a `Schedule`, and an entry of its JSON."""
    PRIMITIVES[transform.__name__] = transform
    signature = signature_of(transform)

    @wraps(transform, assigned=("__name__", "__doc__"))
    def method(nest: LoopNest, /, *args: Any, **kwargs: Any) -> LoopNest:
        options = tuple((key, _plain(value)) for key, value in kwargs.items())
        return nest._take([Step(transform.__name__, tuple(map(_plain, args)), options)])

    _, *parameters = signature.parameters.values()
    self = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    method.__qualname__ = f"LoopNest.{transform.__name__}"
    vars(method)["__signature__"] = inspect.Signature(
        [self, *parameters], return_annotation="LoopNest"
    )
    return method


def _plain(value: Any, depth: int = 0) -> Any:
    """An argument as data: loops and tensors by their names."""
    if isinstance(value, tuple | list):
        items = value[: MAX_ARGUMENTS + 1]  # enough to be refused
        return tuple(_plain(item, depth + 1) for item in items) if depth < 3 else ...
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if isinstance(value, str):
        return str.__str__(value)  # a subclass, such as NumPy's, would not print as Python
    if isinstance(value, Store):
        return value.buffer.name
    return value.name if isinstance(value, For | Tensor | Buffer) else value


class LoopNest:
    """The loops that compute some tensors. Each primitive changes them and returns the nest.

    A step is proved to keep the program's meaning, or raises ScheduleError and changes nothing.
    """

    def __init__(self, outputs: Sequence[Tensor] | Tensor | Program) -> None:
        is_checked = isinstance(outputs, Program)
        if not isinstance(outputs, Program):
            outputs = program_of(outputs if isinstance(outputs, Sequence) else [outputs])
        self._program, self._start = outputs, unscheduled(outputs)
        self._steps: tuple[Step, ...] = ()
        self._trail: Trail = ()
        # The trail after so many steps, wherever the next step did more than add to it.
        self._earlier: Mapping[int, Trail] = {}
        fault = None if is_checked else out_of_bounds(outputs, self._start.assumptions)
        if fault is not None and not self._start.sizes:
            raise SourceError(fault)
        self._reads_depend_on_sizes = fault is not None

    split = primitive(reshaping.split)
    split_with_mask = primitive(reshaping.split_with_mask)
    split_with_tail = primitive(reshaping.split_with_tail)
    tile = primitive(reshaping.tile)
    reorder = primitive(reshaping.reorder)
    fuse = primitive(reshaping.fuse)
    unroll = primitive(reshaping.unroll)
    vectorize = primitive(reshaping.vectorize)
    parallel = primitive(reshaping.parallel)
    prefetch = primitive(hints.prefetch)
    stream = primitive(hints.stream)
    compute_at = primitive(placement.compute_at)
    compute_inline = primitive(inline.compute_inline)
    store_at = primitive(sliding.store_at)
    fuse_consumer = primitive(consumers.fuse_consumer)
    cache_read = primitive(caching.cache_read)
    cache_write = primitive(accumulators.cache_write)
    rfactor = primitive(partials.rfactor)
    widen = primitive(accumulators.widen)
    bind = primitive(axes.bind)
    double_buffer = primitive(doubling.double_buffer)
    tensorize = primitive(tensorize.tensorize)

    @property
    def _tree(self) -> Tree:
        return self._trail[-1][1] if self._trail else self._start

    @property
    def schedule(self) -> Schedule:
        """The steps taken so far."""
        return Schedule(self._steps)

    @property
    def loops(self) -> list[str]:
        """The names of the loops, in the order in which they are printed."""
        return loop_names(self._tree)

    @property
    def root_stmt(self) -> Stmt:
        """The nest as plain statements: what `print` shows."""
        return Lowering(self._tree, for_running=False).statement()

    def __str__(self) -> str:
        return str(self.root_stmt)

    def __repr__(self) -> str:
        outputs = ", ".join(buffer.name for buffer in self._program.outputs)
        return f"<LoopNest for {outputs} after {len(self._steps)} steps>"

    def _repr_html_(self) -> str:
        return self.root_stmt._repr_html_()

    def copy(self) -> LoopNest:
        """A nest with the same steps, which goes its own way from here."""
        twin = object.__new__(LoopNest)
        vars(twin).update(vars(self))
        return twin

    def undo(self) -> LoopNest:
        """Takes back the last step."""
        if not self._steps:
            raise ScheduleError("there is no step to undo")
        count, earlier = len(self._steps) - 1, dict(self._earlier)
        trail = earlier.pop(count, self._trail[:-1])
        if trail:  # `_adopt` proves only its last tree
            _prove(count, self._steps[-2], trail[-1][1])
        self._steps, self._trail, self._earlier = self._steps[:-1], trail, earlier
        return self

    def apply(self, schedule: Schedule) -> LoopNest:
        """Takes all the steps of `schedule`, or none."""
        if not isinstance(schedule, Schedule):
            raise ScheduleError(f"apply takes a Schedule, not {type(schedule).__name__}")
        return self._take(schedule.steps)

    def _take(self, steps: Sequence[Step]) -> LoopNest:
        taken, trail, earlier = list(self._steps), self._trail, dict(self._earlier)
        if len(taken) + len(steps) > MAX_STEPS:
            raise ScheduleError(f"a schedule is limited to {MAX_STEPS} steps")
        if (start := self._start_for(steps)) is not self._start:
            twin = self.copy()
            twin._start, twin._steps, twin._trail, twin._earlier = start, (), (), {}
            vars(self).update(vars(twin._take([*taken, *steps])))
            return self
        for step in steps:
            statements = len((trail[-1][1] if trail else self._start).order)
            with allowance(max(STEP_SECONDS, SECONDS_A_STATEMENT * statements)):
                try:
                    step = positional(step)
                    longer = take(self._start, trail, step)
                except Refusal as refusal:
                    refusal.fix = way_out(self._start, trail, step, refusal)
                    raise _refused(len(taken) + 1, step, refusal) from None
            if len(longer) != len(trail) + 1 or (trail and longer[-2] is not trail[-1]):
                earlier[len(taken)] = trail
            taken.append(step)
            trail = longer
        self._steps, self._trail, self._earlier = tuple(taken), trail, earlier
        return self

    def _start_for(self, steps: Sequence[Step]) -> Tree:
        """The unscheduled loops, with the statements that the steps name and these sizes lack."""
        values = [x for step in steps for x in (*step.args, *dict(step.options).values())]
        named = {x.partition(".")[0] for x in values if isinstance(x, str)}
        program = with_stand_ins(self._program, named.union(self._start.order))
        is_same = program is self._program or len(program.stages) == len(self._start.order)
        return self._start if is_same else unscheduled(program)

    def _adopt(self, history: Sequence[tuple[Step, Tree]]) -> LoopNest:
        """Takes on the scheduler's own steps. Proving only the last keeps first calls quick."""
        trail = tuple(history)
        if len(trail) > MAX_STEPS:
            raise ScheduleError(f"a schedule is limited to {MAX_STEPS} steps")
        if trail:
            _prove(len(trail), *trail[-1])
            _check_for_cpu(trail[-1][1])
        self._steps, self._trail, self._earlier = tuple(step for step, _ in trail), trail, {}
        return self

    def _unproved_sizes(self) -> tuple[Var, ...]:
        """The sizes without whose values some step is proved only at samples."""
        needed = {var for _, tree in self._trail for var in nonlinear_sizes(tree)}
        return tuple(var for var in self._start.sizes if var in needed)

    def _check_sizes(self, sizes: Mapping[Var, int]) -> None:
        """Finishes the proofs that had to wait for the values of symbolic sizes."""
        if self._reads_depend_on_sizes and (
            fault := out_of_bounds(self._program, self._start.assumptions, sizes)
        ):
            raise ArgumentError(fault)
        # Steps that rewrite stages trust the tree before them, so each tree is proved.
        for number, (step, tree) in enumerate(self._trail if sizes else (), 1):
            if needed := nonlinear_sizes(tree):
                _prove(number, step, tree, {var: sizes[var] for var in needed})

    def get_loop_body_for(self, tensor: Named) -> Store:
        """The store of a tensor's first statement, or of a statement such as `C#2`."""
        return self._locate(tensor)[1]

    def get_loop_stmts_for(self, tensor: Named) -> list[For]:
        """The loops around that store, outermost first. Primitives take them in place of names."""
        root, store = self._locate(tensor)
        return _loops_around(root, store) or []

    def _locate(self, tensor: Named) -> tuple[Stmt, Store]:
        lowering = Lowering(self._tree, for_running=False)
        root, name = lowering.statement(), _plain(tensor)
        stores = lowering.stores
        folds = [store for stage, store in stores.items() if not stage.endswith("#init")]
        written = {store.buffer.name: store for store in reversed([*folds, *stores.values()])}
        found = {**written, **stores}
        if not isinstance(name, str) or name not in found:
            raise ScheduleError(
                f"nothing in this nest computes {name!r}{suggestion(str(name), found)}"
            )
        return root, found[name]

    def prepare_for_codegen(self) -> Function:
        """The statements that are compiled: guards have become bounds, and ragged tiles have loops
        of their own. The nest itself does not change."""
        return lower(self._tree)

    def _prepare_for_cpu(self) -> Function:
        """The CPU unrolls less than a GPU, whereas the evaluator takes what any target does."""
        _check_for_cpu(self._tree)
        return self.prepare_for_codegen()


def _loops_around(stmt: Any, store: Store) -> list[For] | None:
    if (stmt := allocations(stmt)[1]) is store:
        return []
    for child in stmt.children():
        if isinstance(child, Stmt) and (inner := _loops_around(child, store)) is not None:
            return [stmt, *inner] if isinstance(stmt, For) else inner
    return None


def _prove(number: int, step: Step, tree: Tree, sizes: Mapping[Var, int] | None = None) -> None:
    try:
        prove(tree, sizes)
    except Refusal as refusal:
        raise _refused(number, step, refusal) from None


def _check_for_cpu(tree: Tree) -> None:
    try:
        check_size_on_cpu(tree)
    except Refusal as refusal:
        raise _explained("these loops cannot be compiled.", refusal) from None


def _refused(number: int, step: Step, refusal: Refusal) -> ScheduleError:
    call = f"{step.name}(...)" if fault_in(step) else step
    return _explained(f"step {number}, {call}: refused.", refusal)


def _explained(title: str, refusal: Refusal) -> ScheduleError:
    lines = [title, f"  reason:  {refusal.reason}"]
    lines += [f"  example: {refusal.example}"] if refusal.example else []
    lines += [f"  fix:     {refusal.fix}"] if refusal.fix else []
    return ScheduleError("\n".join(lines))
