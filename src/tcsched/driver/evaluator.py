"""The interpreter as users call it: on a nest or a statement, with the arguments of a kernel."""

from __future__ import annotations

from collections import Counter
from typing import Any

from tcsched.codegen.reference.evaluator import evaluate
from tcsched.errors import ArgumentError
from tcsched.expr.nodes import Buffer, Expr, Load, Node, Var
from tcsched.expr.stmt import Allocate, For, Function, Stmt, Store
from tcsched.expr.traverse import excess, walk
from tcsched.frontend.builder.statements import StmtHandle
from tcsched.loopnest.nest import LoopNest, state_of
from tcsched.loopnest.state import ScheduledProgram
from tcsched.runtime.arrays.arguments import unaliased
from tcsched.runtime.arrays.signature import Signature


class SimpleIREvaluator:
    """Runs a loop nest or a statement slowly, with every access checked.

    Call it with the inputs by position or by name, and by name any size that no shape fixes.
    It returns one result bare and several as a tuple; `outputs=` gives the arrays to write into.

    A nest is taken as it is scheduled now. The outputs of a statement are the buffers that it
    stores to, and its inputs the others that it reads, both in order of appearance. Elements that
    a statement leaves alone are zero, or keep the values passed in `outputs=`.
    """

    def __init__(self, nest_or_stmt: LoopNest | StmtHandle | Function) -> None:
        self._state: ScheduledProgram | None = None
        if isinstance(nest_or_stmt, Function):
            self._function = nest_or_stmt
            self._signature = _signature_of(self._function, {})
        elif isinstance(nest_or_stmt, StmtHandle):
            self._function = _as_function(nest_or_stmt.node)
            zeros = {buffer.name: 0 for buffer in self._function.outputs}
            self._signature = _signature_of(self._function, zeros)
        elif isinstance(nest_or_stmt, LoopNest):
            self._state = state_of(nest_or_stmt)
            self._function = nest_or_stmt.prepare_for_codegen()
            self._signature = Signature.of(self._state.program)
        else:
            found = type(nest_or_stmt).__name__
            raise ArgumentError(f"SimpleIREvaluator takes a LoopNest or a statement, not {found}")

    def __call__(self, /, *args: Any, outputs: Any = None, **kwargs: Any) -> Any:
        """Runs it on these inputs, and gives the results."""
        inputs, sizes = self._signature.bind(args, kwargs)
        self._signature.check_fixed(inputs)
        if self._state is not None:
            self._state.check_sizes(sizes)
        if outputs is None:
            results = self._signature.allocate(sizes)
        else:
            results = self._signature.check_outputs(outputs, sizes)
            inputs = unaliased(inputs, results)
        starts, restore = self._signature.accumulated, outputs is not None
        evaluate(self._function, inputs, results, sizes, accumulated=starts, restore=restore)
        return results[0] if len(results) == 1 else tuple(results)


def _as_function(stmt: Stmt) -> Function:
    if problem := excess(stmt):
        raise ArgumentError(f"the statement {problem}")
    nodes = list(walk(stmt))
    local = {buffer for item in nodes if isinstance(item, Allocate) for buffer in item.buffers}
    stored = [item.buffer for item in nodes if isinstance(item, Store)]
    loaded = [item.buffer for item in nodes if isinstance(item, Load)]
    outputs = tuple(dict.fromkeys(buffer for buffer in stored if buffer not in local))
    inputs = tuple(dict.fromkeys(b for b in loaded if b not in local and b not in outputs))
    for name, count in Counter(buffer.name for buffer in inputs + outputs).items():
        if count > 1:
            raise ArgumentError(f"the statement uses {count} different buffers named {name!r}")
    return Function(inputs, outputs, stmt)


def _signature_of(function: Function, neutral: dict[str, int]) -> Signature:
    sizes = sorted(_free_variables(function), key=lambda var: var.name)
    return Signature(function.inputs, function.outputs, tuple(sizes), neutral=neutral)


def _free_variables(item: Node) -> frozenset[Var]:
    """The variables that no loop binds. Strides do not count: they never affect a value."""
    match item:
        case For(var, start, stop, body):
            return start.variables | stop.variables | (_free_variables(body) - {var})
        case Buffer(shape=shape):
            return frozenset().union(*[extent.variables for extent in shape])
        case Expr():
            return item.variables
    return frozenset().union(*map(_free_variables, item.children()))
