"""`LoopNest`: a program, the steps taken on it so far, and the tree that each of them gave."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import numpy as np

from tcsched.bounds.reads import out_of_bounds
from tcsched.bounds.verify import nonlinear_sizes
from tcsched.errors import ArgumentError, ScheduleError, SourceError, suggestion
from tcsched.expr.builder import Tensor, program_of
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.stage import Program
from tcsched.expr.stmt import For, Function, Stmt, Store
from tcsched.expr.tree import Tree
from tcsched.loopnest.construct import unscheduled
from tcsched.loopnest.edit import Refusal, loop_names
from tcsched.loopnest.lower import Lowering, lower
from tcsched.loopnest.primitives import accumulators, caching, consumers, loops, placement
from tcsched.loopnest.proof import prove
from tcsched.loopnest.schedule import PRIMITIVES, Schedule, Step

P = ParamSpec("P")
Named = str | Tensor | Buffer | Store


def primitive(transform: Callable[Concatenate[Tree, P], Tree]) -> Callable[..., LoopNest]:
    """Makes a tree rewrite a method, a step of a `Schedule`, and an entry of its JSON."""
    PRIMITIVES[transform.__name__] = transform
    signature = inspect.signature(transform)

    @wraps(transform)
    def method(nest: LoopNest, /, *args: Any, **kwargs: Any) -> LoopNest:
        bound = signature.bind(None, *args, **kwargs)
        options = tuple((key, _plain(value)) for key, value in bound.kwargs.items())
        return nest._take([Step(transform.__name__, _plain(bound.args[1:]), options)])

    parameters = list(signature.parameters.values())
    self = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    vars(method)["__signature__"] = inspect.Signature([self, *parameters[1:]])
    return method


def _plain(value: Any) -> Any:
    """An argument as data: loops and tensors by their names."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, Store):
        return value.buffer.name
    return value.name if isinstance(value, For | Tensor | Buffer) else value


def perform(tree: Tree, step: Step) -> Tree:
    """The tree after one step, not yet proved."""
    transform = PRIMITIVES[step.name]
    signature = inspect.signature(transform)
    try:
        bound = signature.bind(tree, *step.args, **dict(step.options))
    except TypeError as error:
        raise Refusal(f"{error}.") from None
    for name, value in bound.arguments.items():
        wanted = signature.parameters[name].annotation
        given = value if name == "loops" else [value]
        if wanted.startswith("str") and not all(
            isinstance(item, str) or (item is None and "None" in wanted) for item in given
        ):
            raise Refusal(f"{name} must be given by name, not as {value!r}.")
    return transform(*bound.args, **bound.kwargs)  # type: ignore[no-any-return]


class LoopNest:
    """The loops that compute some tensors. Each primitive changes them and returns the nest.

    A step is proved to keep the program's meaning, or raises ScheduleError and changes nothing.
    """

    def __init__(self, outputs: Sequence[Tensor] | Tensor | Program) -> None:
        self._reads_depend_on_sizes = False
        if isinstance(outputs, Program):
            self._program = outputs
        else:
            self._program = program_of(outputs if isinstance(outputs, list | tuple) else [outputs])  # type: ignore[list-item]
        self._start = unscheduled(self._program)
        self._history: tuple[tuple[Step, Tree], ...] = ()
        if not isinstance(outputs, Program):
            if (fault := out_of_bounds(self._program, self._start.assumptions)) is not None:
                if not self._start.sizes:
                    raise SourceError(fault)
                self._reads_depend_on_sizes = True

    split = primitive(loops.split)
    split_with_mask = primitive(loops.split_with_mask)
    split_with_tail = primitive(loops.split_with_tail)
    tile = primitive(loops.tile)
    reorder = primitive(loops.reorder)
    fuse = primitive(loops.fuse)
    unroll = primitive(loops.unroll)
    vectorize = primitive(loops.vectorize)
    parallel = primitive(loops.parallel)
    prefetch = primitive(loops.prefetch)
    compute_at = primitive(placement.compute_at)
    compute_inline = primitive(placement.compute_inline)
    store_at = primitive(placement.store_at)
    fuse_consumer = primitive(consumers.fuse_consumer)
    cache_read = primitive(caching.cache_read)
    cache_write = primitive(accumulators.cache_write)
    rfactor = primitive(accumulators.rfactor)

    @property
    def program(self) -> Program:
        return self._program

    @property
    def tree(self) -> Tree:
        return self._history[-1][1] if self._history else self._start

    @property
    def schedule(self) -> Schedule:
        """The steps taken so far."""
        return Schedule(step for step, _ in self._history)

    @property
    def loops(self) -> list[str]:
        """The names of the loops, in the order in which they are printed."""
        return loop_names(self.tree)

    @property
    def root_stmt(self) -> Stmt:
        """The nest as plain statements: what `print` shows."""
        return Lowering(self.tree, for_running=False).statement()

    def __str__(self) -> str:
        return str(self.root_stmt)

    def __repr__(self) -> str:
        outputs = ", ".join(buffer.name for buffer in self._program.outputs)
        return f"<LoopNest for {outputs} after {len(self._history)} steps>"

    def _repr_html_(self) -> str:
        return self.root_stmt._repr_html_()

    def copy(self) -> LoopNest:
        """A nest with the same steps, which goes its own way from here."""
        twin = object.__new__(LoopNest)
        vars(twin).update(vars(self))
        return twin

    def undo(self) -> LoopNest:
        """Takes back the last step."""
        if not self._history:
            raise ScheduleError("there is no step to undo")
        if len(self._history) > 1:
            self._prove(self._history[:-1])  # `_adopt` proves only its last tree
        self._history = self._history[:-1]
        return self

    def apply(self, schedule: Schedule) -> LoopNest:
        """Takes all the steps of `schedule`, or none."""
        if not isinstance(schedule, Schedule):
            raise ScheduleError(f"apply takes a Schedule, not {type(schedule).__name__}")
        return self._take(schedule.steps)

    def _take(self, steps: Iterable[Step]) -> LoopNest:
        history = list(self._history)
        for step in steps:
            try:
                history.append((step, perform(history[-1][1] if history else self._start, step)))
            except Refusal as refusal:
                raise _refused(len(history) + 1, step, refusal) from None
            self._prove(history)
        self._history = tuple(history)
        return self

    def _adopt(self, history: Sequence[tuple[Step, Tree]]) -> LoopNest:
        """Takes on the scheduler's own steps. Proving only the last tree keeps first calls quick."""
        if history:
            self._prove(history)
        self._history = tuple(history)
        return self

    @staticmethod
    def _prove(
        history: Sequence[tuple[Step, Tree]], sizes: Mapping[Var, int] | None = None
    ) -> None:
        step, tree = history[-1]
        try:
            prove(tree, sizes)
        except Refusal as refusal:
            raise _refused(len(history), step, refusal) from None

    def check_sizes(self, sizes: Mapping[Var, int]) -> None:
        """Finishes the proofs that had to wait for the values of symbolic sizes."""
        if self._reads_depend_on_sizes:
            if (fault := out_of_bounds(self._program, self._start.assumptions, sizes)) is not None:
                raise ArgumentError(fault)
        # Steps that rewrite stages trust the tree before them, so each tree is proved.
        for count, (_, tree) in enumerate(self._history if sizes else (), 1):
            if needed := nonlinear_sizes(tree):
                self._prove(self._history[:count], {var: sizes[var] for var in needed})

    def get_loop_body_for(self, tensor: Named) -> Store:
        """The store of a tensor's first statement, or of a statement such as `C#2`."""
        return self._locate(tensor)[1]

    def get_loop_stmts_for(self, tensor: Named) -> list[For]:
        """The loops around that store, outermost first. Primitives take them in place of names."""
        root, store = self._locate(tensor)
        return _loops_around(root, store) or []

    def _locate(self, tensor: Named) -> tuple[Stmt, Store]:
        lowering = Lowering(self.tree, for_running=False)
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

    def lower(self) -> Function:
        return lower(self.tree)

    def prepare_for_codegen(self) -> Function:
        """The statements that are compiled: guards have become bounds, and ragged tiles have loops
        of their own. The nest itself does not change."""
        return self.lower()


def _loops_around(stmt: Any, store: Store) -> list[For] | None:
    if stmt is store:
        return []
    for child in stmt.children():
        if isinstance(child, Stmt) and (inner := _loops_around(child, store)) is not None:
            return [stmt, *inner] if isinstance(stmt, For) else inner
    return None


def _refused(number: int, step: Step, refusal: Refusal) -> ScheduleError:
    lines = [f"step {number}, {step}: refused.", f"  reason:  {refusal.reason}"]
    lines += [f"  example: {refusal.example}"] if refusal.example else []
    lines += [f"  fix:     {refusal.fix}"] if refusal.fix else []
    return ScheduleError("\n".join(lines))
