"""From a program to its artifact, which comes from the kernel cache or else from the compiler."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tcsched.compat.debug import dump
from tcsched.compat.options import ANSWERS, SINGLE_THREAD, Choice, is_open
from tcsched.driver.cache import SIZES_KEPT, CacheEntry, digest
from tcsched.errors import ArgumentError
from tcsched.expr.nodes import Var
from tcsched.expr.sizes import shape_of
from tcsched.hardware.host import Machine
from tcsched.loopnest.schedule import Schedule, Step, origin_of
from tcsched.runtime.artifact import Artifact, Hardware, Variant
from tcsched.runtime.executable import Executable
from tcsched.support.lock import COMPILING, compiled_property
from tcsched.support.table import remember
from tcsched.targets import Target
from tcsched.tune.db.location import database_path
from tcsched.tune.db.lookup import database_digest, look_up, report_unusable

if TYPE_CHECKING:
    from tcsched.autoschedule.nearest import Choices
    from tcsched.expr.stage import Program
    from tcsched.loopnest.state import ScheduledProgram

Sizes = Mapping[Var, int]


class LazyProgram:
    """A program that is known by a key, and is built only if the cache lacks an answer about it.

    `key` is plain data that determines it. `accepts` says whether some sizes are already known to
    pass its guard.
    """

    def __init__(
        self,
        key: tuple[Any, ...],
        build: Callable[[], Program],
        accepts: Callable[[Sizes], bool] = lambda sizes: False,
    ) -> None:
        self.key, self._build, self.accepts = key, build, accepts
        self.steps: tuple[Step, ...] = ()  # those already taken

    @staticmethod
    def of(state: ScheduledProgram) -> LazyProgram:
        """A nest's program, with the steps already taken on it."""
        # A guard has no bearing on the code, and a kernel asks its own.
        program, unguarded = state.program, replace(state.program, guard=None)
        start = state.start.order, state.start.assumptions, state.reads_depend_on_sizes
        key = "nest", digest(unguarded, start, state.steps, state.history.steps)
        lazy = LazyProgram(key, lambda: program)
        lazy.start, lazy.steps = state, state.steps
        return lazy

    @compiled_property
    def program(self) -> Program:
        return self._build()

    @compiled_property
    def start(self) -> ScheduledProgram:
        """Where its schedules start."""
        from tcsched.loopnest.state import ScheduledProgram

        return ScheduledProgram.of(self.program)


class Compilation:
    """An artifact, and the way back to its loops for whatever that does not answer."""

    def __init__(self, lazy: LazyProgram, target: Target, choice: Choice, cache: Any) -> None:
        self.lazy, self.target = lazy, target
        self._variants: dict[Hashable, Artifact] = {}
        self._checked: dict[Hashable, None] = {}
        with COMPILING:
            self.artifact = self._find(choice, cache)
        dump(target, self.artifact)

    def _find(self, choice: Choice, cache: Any) -> Artifact:
        lazy, target, hardware = self.lazy, self.target, self.target.hardware
        path = database_path(cache) if hardware and is_open(choice) and not lazy.steps else None
        # The digest is taken before the look-up, so a tuning between the two is not missed later.
        database = _database_digest(lazy, hardware, path) if hardware and path else ""
        how = (choice.steps, origin_of(choice)) if isinstance(choice, Schedule) else choice
        entry = self._entry(target, None if database is None else ("kernel", how, database))
        self.was_stored, tuned = entry.is_stored, None
        if hardware and path and not entry.is_stored:
            program = lazy.program  # outside the `try`, as bad shapes are an ArgumentError too
            try:
                tuned = look_up(program, hardware, path, simulated=target.is_simulated)
            except ArgumentError as error:
                report_unusable(error, cache)
                entry = CacheEntry(None)  # the database may only have been busy

        def compile() -> Artifact:
            self.state = _scheduled(lazy.start, target, choice, tuned)
            return target.compile(self.state)

        return entry.get(compile)

    def _entry(self, target: Target, key: tuple[Any, ...] | None) -> CacheEntry:
        own = target.cache_key()
        return CacheEntry(own and key and (self.lazy.key, own, *key), target.record_types())

    @compiled_property
    def state(self) -> ScheduledProgram:
        """The scheduled loops. For an artifact from the cache, its steps are taken again."""
        return self.artifact.loops(self.lazy.start)

    @compiled_property
    def schedule(self) -> Schedule:
        return Schedule.from_json(self.artifact.schedule)

    @compiled_property
    def source(self) -> str:
        target = self.target.on(self.artifact.hardware)
        found = target.source(self.artifact)
        return str(target.source(target.compile(self.state)) if found is None else found)

    def load(self) -> Executable:
        """The result refers to this object and not the reverse, so dropping it frees its code."""
        signature = self.artifact.signature
        if signature.sizes or not self.artifact.is_proved:
            signature = replace(signature, guard=self._check_sizes)
        with COMPILING:
            return self.target.load(replace(self.artifact, signature=signature), self._variant)

    def _variant(self, variant: Variant) -> Artifact:
        target = self.target.on(variant.hardware or self.artifact.hardware)

        def compile() -> Artifact:
            from tcsched.loopnest.state import ScheduledProgram
            from tcsched.runtime.precheck import precheck_of

            if variant.is_precheck and (checks := precheck_of(self.lazy.program)):
                return target.compile(target.autoschedule(ScheduledProgram.of(checks)), variant)
            return target.compile(self.state, variant)

        def find() -> Artifact:
            entry = self._entry(target, ("variant", self.artifact.history, variant))
            dump(target, artifact := entry.get(compile))
            return artifact

        return remember(self._variants, variant, find)

    def _check_sizes(self, sizes: Sizes) -> None:
        """Raises if the program's guard refuses the sizes, or the proof fails at them."""
        lazy, artifact = self.lazy, self.artifact

        def check() -> None:
            if not lazy.accepts(sizes) and (guard := lazy.program.guard):
                guard(sizes)
            if artifact.is_proved:
                return
            for buffer in artifact.signature.outputs:
                shape_of(buffer, sizes)  # which refuses a negative extent more clearly
            values = sorted([(var.name, value) for var, value in sizes.items()])
            key = ("proof", artifact.history, values) if len(self._checked) < SIZES_KEPT else None
            self._entry(self.target, key).get(lambda: self.state.check_sizes(sizes))

        remember(self._checked, frozenset(sizes.items()), check)


def _database_digest(lazy: LazyProgram, hardware: Hardware, path: Path) -> str | None:
    def family() -> str:
        from tcsched.tune.db.identity import family_key

        return family_key(lazy.program, hardware)

    if not os.path.exists(path):
        return ""
    return database_digest(path, CacheEntry(("family", lazy.key, hardware)).get(family))


def scheduled(
    state: ScheduledProgram, target: Target, choice: Choice, cache: Any = True
) -> ScheduledProgram:
    """The loops that a `Compilation` compiles."""
    tuned = None
    if (hardware := target.hardware) and is_open(choice) and not state.steps:
        tuned = look_up(state.program, hardware, cache, simulated=target.is_simulated)
    return _scheduled(state, target, choice, tuned)


def _scheduled(
    state: ScheduledProgram, target: Target, choice: Choice, tuned: Schedule | Choices | None
) -> ScheduledProgram:
    from tcsched.tune.replay import apply_found, apply_given

    hardware = target.hardware
    if isinstance(choice, Schedule):
        return apply_given(state, choice, hardware)
    if state.steps or hardware is None:
        return state
    if choice == SINGLE_THREAD:
        if not isinstance(hardware, Machine):
            return state  # with no loop bound to a GPU axis, one thread does it all
        target = target.on(replace(hardware, threads=1))
    found = apply_found(state, hardware, tuned)
    return found or target.autoschedule(state, ANSWERS[choice.preset] if choice else None)
