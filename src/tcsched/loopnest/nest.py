"""`LoopNest`: the public, mutable handle on a `ScheduledProgram`, with a method per primitive."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from tcsched.errors import ScheduleError, suggestion
from tcsched.expr.lookup import loop_names, stages_of
from tcsched.expr.printer import highlighted
from tcsched.expr.stage import Program
from tcsched.expr.stmt import For, Function, Stmt, Store
from tcsched.frontend.builder.buffers import ArrayHandle
from tcsched.frontend.builder.compute import TensorHandle
from tcsched.frontend.builder.program import program_of
from tcsched.frontend.builder.statements import ForHandle, StmtHandle, StoreHandle, handle_of
from tcsched.loopnest.limits import MAX_ARGUMENTS
from tcsched.loopnest.schedule import Schedule, Step
from tcsched.loopnest.state import ScheduledProgram
from tcsched.loopnest.steps import Primitives
from tcsched.lower.passes import for_printing, lower

Named = str | ArrayHandle | StoreHandle


def _plain(value: Any, depth: int = 0) -> Any:
    """An argument as data: loops and tensors by their names."""
    if isinstance(value, tuple | list):
        items = value[: MAX_ARGUMENTS + 1]  # enough to be refused
        return tuple(_plain(item, depth + 1) for item in items) if depth < 3 else ...
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if isinstance(value, str):
        return str.__str__(value)  # a subclass, such as NumPy's, would not print as Python
    if isinstance(value, StoreHandle):
        return value.buffer.name
    return value.name if isinstance(value, ForHandle | ArrayHandle) else value


class LoopNest(Primitives):
    """The loops that compute some tensors. Each primitive changes them and returns the nest.

    A step is proved to keep the program's meaning, or raises ScheduleError and changes nothing.
    """

    def __init__(self, outputs: Sequence[TensorHandle] | TensorHandle | Program) -> None:
        if isinstance(outputs, Program):
            self._state = ScheduledProgram.of(outputs)
        else:
            self._state = ScheduledProgram.of(program_of(outputs)).with_reads_checked()

    def _take(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        plain = tuple((key, _plain(value)) for key, value in options.items())
        self._state = self._state.apply([Step(name, tuple(map(_plain, args)), plain)])

    @property
    def schedule(self) -> Schedule:
        """The steps taken so far."""
        return self._state.schedule

    @property
    def loops(self) -> list[str]:
        """The names of the loops, in the order in which they are printed."""
        return loop_names(self._state.tree)

    @property
    def root_stmt(self) -> StmtHandle:
        """The nest as plain statements: what `print` shows."""
        return cast(StmtHandle, handle_of(for_printing(self._state.tree)[0]))

    def __str__(self) -> str:
        return str(self.root_stmt)

    def __repr__(self) -> str:
        outputs = ", ".join(buffer.name for buffer in self._state.program.outputs)
        return f"<LoopNest for {outputs} after {len(self._state.steps)} steps>"

    def _repr_html_(self) -> str:
        return highlighted(str(self))

    def copy(self) -> LoopNest:
        """A nest with the same steps, which goes its own way from here."""
        return nest_of(self._state)

    def undo(self) -> LoopNest:
        """Takes back the last step."""
        self._state = self._state.undo()
        return self

    def apply(self, schedule: Schedule) -> LoopNest:
        """Takes all the steps of `schedule`, or none."""
        if not isinstance(schedule, Schedule):
            raise ScheduleError(f"apply takes a Schedule, not {type(schedule).__name__}")
        self._state = self._state.apply(schedule)
        return self

    def get_loop_body_for(self, tensor: Named) -> StoreHandle:
        """The store of a tensor's first statement, or of a statement such as `C#2`."""
        return cast(StoreHandle, handle_of(self._locate(tensor)[1]))

    def get_loop_stmts_for(self, tensor: Named) -> list[ForHandle]:
        """The loops around that store, outermost first. Primitives take them in place of names."""
        root, store = self._locate(tensor)
        return [handle_of(loop) for loop in _loops_around(root, store) or []]

    def _locate(self, tensor: Named) -> tuple[Stmt, Store]:
        (root, stores), name = for_printing(self._state.tree), _plain(tensor)
        inits = {stage.name for stage in stages_of(self._state.tree) if stage.is_init}
        folds = [store for stage, store in stores.items() if stage not in inits]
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
        return lower(self._state.tree)


def state_of(nest: LoopNest) -> ScheduledProgram:
    """What the nest holds at this moment. Later steps on the nest do not change it."""
    return nest._state


def nest_of(state: ScheduledProgram) -> LoopNest:
    nest = object.__new__(LoopNest)
    nest._state = state
    return nest


def _loops_around(stmt: Stmt, store: Store) -> list[For] | None:
    if stmt is store:
        return []
    for child in stmt.children():
        if isinstance(child, Stmt) and (inner := _loops_around(child, store)) is not None:
            return [stmt, *inner] if isinstance(stmt, For) else inner
    return None
