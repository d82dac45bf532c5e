"""The interpreter: runs plain statements one by one and checks every access."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tcsched.codegen.faults import Fault
from tcsched.errors import BackendError
from tcsched.expr import semantics
from tcsched.expr.arith import COMPARISONS
from tcsched.expr.nodes import (
    Affine,
    Binary,
    Buffer,
    Call,
    Cast,
    Checked,
    Compare,
    Const,
    Expr,
    Load,
    Select,
    Unary,
    Var,
)
from tcsched.expr.stmt import Allocate, Block, For, Function, If, Prefetch, Stmt, Store
from tcsched.expr.traverse import walk

Array = NDArray[Any]
Point = tuple[int, ...]
Trace = Callable[[str, Buffer, Point], None]
Thunk = Callable[[], Any]


def evaluate(
    function: Function,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    sizes: Mapping[Var, int],
    *,
    accumulated: Collection[Buffer] = (),
    trace: Trace | None = None,
    restore: bool = False,
) -> None:
    """Runs `function`, writing into `outputs`. Those in `accumulated` count as already written.

    No input may overlap an output. With `restore`, an exception leaves the outputs as they were.
    `trace("load" or "store", buffer, index)` sees each access; a fold is a load and then a store.
    """
    storage = {
        buffer: _Storage(array, None, is_input=True)
        for buffer, array in zip(function.inputs, inputs, strict=True)
    }
    for buffer, array in zip(function.outputs, outputs, strict=True):
        written = None if buffer in accumulated else np.zeros(array.shape, bool)
        storage[buffer] = own = _Storage(array, written)
        if restore:  # only a few elements of an accumulated output may change
            own.before = {} if written is None else {...: array.copy()}
    scope = _Scope({var: [value] for var, value in sizes.items()}, storage, trace)
    try:
        with np.errstate(all="ignore"):
            scope.statement(function.body)()
        _check_written(function, storage)
    except BaseException:
        for own in storage.values():
            for place, value in (own.before or {}).items():
                own.values[place] = value
        raise


def _check_written(function: Function, storage: Mapping[Buffer, _Storage]) -> None:
    for buffer in function.outputs:
        if (mask := storage[buffer].written) is not None and not mask.all():
            first = tuple(map(int, np.unravel_index(mask.argmin(), mask.shape)))
            raise BackendError(f"output element {_element(buffer, first)} is never written")


@dataclass(slots=True)
class _Storage:
    values: Array
    written: Array | None  # None: all of it
    is_input: bool = False
    before: dict[Any, Any] | None = None  # what to put back where, if the run fails


def _new_array(name: str, shape: Point, dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except (ValueError, MemoryError):
        raise MemoryError(f"cannot allocate {name!r}, {dtype} of shape {shape}") from None


def _element(buffer: Buffer, point: Point) -> str:
    return f"{buffer.name}[{', '.join(map(str, point))}]"


@dataclass(frozen=True)
class _Scope:
    """Turns nodes into closures. A variable's value lives in a list of one item."""

    cells: Mapping[Var, list[int]]
    storage: Mapping[Buffer, _Storage]
    trace: Trace | None

    def statement(self, stmt: Stmt) -> Thunk:
        match stmt:
            case Block(stmts):
                steps = [self.statement(item) for item in stmts]

                def run() -> None:
                    for step in steps:
                        step()

                return run
            case If(condition, then, otherwise):
                test, yes, no = self.value(condition), *map(self.statement, (then, otherwise))
                return lambda: yes() if test() else no()
            case For():
                return self._loop(stmt)
            case Allocate():
                return self._allocate(stmt)
            case Store():
                return self._store(stmt)
            case Prefetch():
                return lambda: None
        raise BackendError(f"cannot evaluate a {type(stmt).__name__}")

    def _loop(self, loop: For) -> Thunk:
        cell, start, stop = [0], self.value(loop.start), self.value(loop.stop)
        body = _Scope({**self.cells, loop.var: cell}, self.storage, self.trace).statement(loop.body)

        def run() -> None:
            for cell[0] in range(start(), stop()):
                body()

        return run

    def _allocate(self, stmt: Allocate) -> Thunk:
        buffers, inside = stmt.buffers, stmt.body
        own = {buffer: _Storage(np.empty(0), None) for buffer in buffers}
        extents = {buffer: [self.value(extent) for extent in buffer.shape] for buffer in buffers}
        body = _Scope(self.cells, {**self.storage, **own}, self.trace).statement(inside)

        def run() -> None:
            for buffer, storage in own.items():
                shape = tuple([max(extent(), 0) for extent in extents[buffer]])
                storage.values = _new_array(buffer.name, shape, buffer.dtype.numpy)
                storage.written = np.zeros(shape, bool)
            body()

        return run

    def _store(self, stmt: Store) -> Thunk:
        buffer, trace, value = stmt.buffer, self.trace, self.value(stmt.value)
        locate = self.locator(buffer, [self.value(index) for index in stmt.indices], "written")
        storage, read = self.storage[buffer], self.reader(buffer)
        if storage.is_input:
            raise BackendError(f"{buffer.name!r} is an input and is read-only")
        fold = semantics.binary(stmt.reducer, buffer.dtype) if stmt.reducer else None

        def run() -> None:
            result, point = value(), locate()
            if storage.before is not None and storage.written is None:
                storage.before.setdefault(point, storage.values[point])
            storage.values[point] = fold(read(point), result) if fold else result
            if storage.written is not None:
                storage.written[point] = True
            if trace:
                trace("store", buffer, point)

        return run

    def locator(self, buffer: Buffer, indices: Sequence[Thunk], verb: str) -> Callable[[], Point]:
        if buffer not in self.storage:
            raise BackendError(f"{buffer.name!r} is {verb} where it has no storage")
        storage = self.storage[buffer]

        def locate() -> Point:
            point = tuple([index() for index in indices])
            for dim, extent in enumerate(storage.values.shape):
                if not 0 <= point[dim] < extent:
                    raise BackendError(
                        f"{_element(buffer, point)} is {verb}, "
                        f"but dimension {dim} has extent {extent}"
                    )
            return point

        return locate

    def reader(self, buffer: Buffer) -> Callable[[Point], Any]:
        storage, trace = self.storage[buffer], self.trace

        def read(point: Point) -> Any:
            if storage.written is not None and not storage.written.item(point):
                raise BackendError(f"{_element(buffer, point)} is read before it is written")
            if trace:
                trace("load", buffer, point)
            return storage.values.item(point)

        return read

    def value(self, root: Expr) -> Thunk:
        """A shared operation runs once, or a chain of let names would take exponential time."""
        nodes = list(walk(root))
        uses = Counter(id(child) for item in nodes for child in item.children())
        thunks: dict[int, Thunk] = {}
        results: dict[Thunk, Any] = {}

        def once(thunk: Thunk) -> Thunk:
            return lambda: (
                results[thunk] if thunk in results else results.setdefault(thunk, thunk())
            )

        def visit(expr: Expr) -> Thunk:
            if id(expr) not in thunks:
                operands = [visit(item) for item in expr.children() if isinstance(item, Expr)]
                thunk = self._operation(expr, operands)
                is_shared = uses[id(expr)] > 1 and not isinstance(expr, Const | Var | Load)
                thunks[id(expr)] = once(thunk) if is_shared else thunk
            return thunks[id(expr)]

        compute = visit(root)
        if all(uses[id(item)] < 2 or isinstance(item, Const | Var | Buffer) for item in nodes):
            return compute

        def afresh() -> Any:
            results.clear()
            return compute()

        return afresh

    def _operation(self, expr: Expr, operands: list[Thunk]) -> Thunk:
        match expr, operands:
            case Const(value), _:
                return lambda: value
            case Var(name), _:
                if expr not in self.cells:
                    raise BackendError(f"{name!r} is used where it has no value")
                cell = self.cells[expr]
                return lambda: cell[0]
            case Affine(_, coefs, offset), _:
                terms = list(zip(coefs, operands, strict=True))
                return lambda: sum([coef * atom() for coef, atom in terms], offset)
            case Load(buffer), _:
                locate, read = self.locator(buffer, operands, "read"), self.reader(buffer)
                return lambda: read(locate())
            case Binary("&&"), [left, right]:
                return lambda: left() and right()
            case Binary("||"), [left, right]:
                return lambda: left() or right()
            case Select(), [condition, then, otherwise]:
                return lambda: then() if condition() else otherwise()
            case Checked(tensor=tensor, overflow=overflow), [index, extent]:
                fault = Fault(tensor, overflow)
                return lambda: _checked(index(), extent(), fault)
            case Binary(op), _:
                return _applied(semantics.binary(op, expr.dtype), operands)
            case Compare(op), _:
                return _applied(COMPARISONS[op], operands)
            case Unary(op), _:
                return _applied(semantics.unary(op, expr.dtype), operands)
            case Cast(dtype, source), _:
                return _applied(semantics.cast(source.dtype, dtype), operands)
            case Call(name), _:
                return _applied(semantics.builtin(name, expr.dtype), operands)
        raise BackendError(f"cannot evaluate a {type(expr).__name__}")


def _applied(operation: semantics.Operation, operands: list[Thunk]) -> Thunk:
    match operands:
        case [only]:
            return lambda: operation(only())
        case [left, right]:
            return lambda: operation(left(), right())
    return lambda: operation(*[operand() for operand in operands])


def _checked(index: int, extent: int, fault: Fault) -> int:
    if not 0 <= index < extent:
        raise fault.error(index, extent)
    return index
