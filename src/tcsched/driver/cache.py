"""What earlier processes made of a text: its defs, their general shapes and their CPU kernels.

With these a first call parses, schedules, proves and emits nothing. Each entry is JSON, followed
by an object file if it is a kernel's.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from tcsched.driver.compile import Choice, build_for
from tcsched.driver.kernel import Kernel
from tcsched.driver.specialization import Extents, Specialization
from tcsched.driver.stored import StoredKernel, kernel_data
from tcsched.driver.targets import Cpu
from tcsched.errors import warn_user, warnings_given
from tcsched.expr.nodes import Const, Var
from tcsched.expr.sizes import index_data, index_from
from tcsched.frontend.tc import Definition, read
from tcsched.hardware.host import host
from tcsched.loopnest.schedule import Schedule, origin_of
from tcsched.runtime import cache as disk
from tcsched.runtime.arrays.layout import Shape
from tcsched.runtime.cpu import jit
from tcsched.runtime.cpu.entry import Object
from tcsched.support.fingerprint import AT_IMPORT, file_state, fingerprint
from tcsched.tune.db.location import database_path
from tcsched.tune.db.lookup import database_digest

Shapes = Mapping[str, Extents]

# An operator with dynamic sizes may meet thousands of shapes, and only its first get an entry.
_SHAPES_KEPT = 8
# Known by their files, as it would take too long to import them for their versions.
_LIBRARIES = ("islpy", "lark", "ml_dtypes")


@cache
def _code() -> str:
    """Stands for all the code that had a part in an entry, but LLVM."""
    states = [AT_IMPORT, sys.version, np.__version__]
    for library in _LIBRARIES:
        with suppress(OSError):
            if (spec := find_spec(library)) and spec.origin:
                states.append(file_state(spec.origin))
    return disk.key(*states)


def _key(*parts: Any) -> str:
    return disk.key(_code(), repr(parts))


def _read(key: str) -> tuple[Any, bytes]:
    text, _, code = (disk.read(key) or b"null").partition(b"\0")
    return json.loads(text), code


def _write(key: str, data: Any, code: bytes = b"") -> None:
    if fingerprint() == AT_IMPORT:  # or this process may run a mixture of old and new code
        disk.write(key, json.dumps(data).encode() + b"\0" + code)


def _recalled(key: str, make: Callable[[], Object]) -> Object:
    data, code = _read(key)
    if data:
        return Object(code, *data)
    made = make()
    _write(key, made[1:], made.code)
    return made


def definitions_of(text: str) -> dict[str, Definition]:
    """The defs of a text that has been through `prepare`, by name."""
    key = _key("defs", text)
    if outlines := _read(key)[0]:
        return {outline["name"]: Definition(text, outline) for outline in outlines}
    definitions = read(text)
    _write(key, [definition.outline for definition in definitions.values()])
    return definitions


class Recall:
    """The entries of one operator."""

    def __init__(self, definition: Definition, dynamic: Sequence[str]) -> None:
        self._definition, self._dynamic = definition, tuple(dynamic)
        self._general: dict[Hashable, Shapes] = {}

    def generalize(self, shapes: tuple[Shape, ...], values: Mapping[str, int]) -> Shapes | None:
        """`Definition.generalize` for the operator's dynamic sizes."""
        definition, given = self._definition, (shapes, tuple(values.items()))
        if given in self._general:
            return self._general[given]
        if len(self._general) >= _SHAPES_KEPT:
            return definition.generalize(shapes, values, self._dynamic, warn_user)
        key = _key("shapes", definition.text, definition.name, self._dynamic, given)
        found: Shapes | None
        if data := _read(key)[0]:
            found = {name: tuple(map(_extent_from, shape)) for name, shape in data.items()}
        elif found := definition.generalize(shapes, values, self._dynamic, warn_user):
            with suppress(ValueError):
                _write(key, {name: [*map(index_data, shape)] for name, shape in found.items()})
        if found:
            self._general[given] = found
        return found

    def kernel(self, case: Specialization, choice: Choice, cache: Any) -> Kernel:
        """The kernel for this computer, from its entry if the database has not changed since."""
        definition = self._definition
        path = None if isinstance(choice, Schedule) else database_path(cache)
        how = (choice.steps, origin_of(choice)) if isinstance(choice, Schedule) else choice
        key = _key(
            "kernel", definition.text, definition.name, case, how, path, host(), jit.version()
        )
        data, code = _read(key)
        if data and data["stamp"] == database_digest(path, data["family"]):
            program = partial(case.program, definition)
            kernel: Kernel = StoredKernel(data, code, program, partial(self._is_accepted, case))
        else:
            kernel = self._new_kernel(key, case, choice, cache, path)
        backend = kernel._backend
        assert isinstance(backend, Cpu)
        backend.recall = partial(_recalled, _key("precheck", key, backend.object.uses_pool))
        return kernel

    def _new_kernel(
        self, key: str, case: Specialization, choice: Choice, cache: Any, path: Path | None
    ) -> Kernel:
        from tcsched.loopnest.nest import LoopNest
        from tcsched.tune.db.identity import family_key

        nest, warnings = LoopNest(case.program(self._definition)), warnings_given()
        from tcsched.loopnest.nest import state_of

        family = family_key(state_of(nest).program, host())
        before = database_digest(
            path, family
        )  # first, so that a change from here on makes it stale
        kernel = build_for(nest, "cpu", choice, cache)
        if before is not None and warnings == warnings_given():
            with suppress(ValueError):
                data, code = kernel_data(kernel)
                _write(key, data | {"family": family, "stamp": before}, code)
        return kernel

    def _is_accepted(self, case: Specialization, sizes: Mapping[Var, int]) -> bool:
        shapes = [[sizes[x] if isinstance(x, Var) else x for x in shape] for shape in case.shapes]
        return (tuple(map(tuple, shapes)), case.values) in self._general


def _extent_from(data: Any) -> Any:
    index = index_from(data)
    return index.value if isinstance(index, Const) else index
