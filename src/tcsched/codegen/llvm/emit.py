"""Emits a lowered function as an LLVM module: control flow and parallel tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import groupby

from tcsched.codegen.faults import Fault
from tcsched.codegen.llvm import abi, float_mode, streaming
from tcsched.codegen.llvm.expand import expand
from tcsched.codegen.llvm.ir import I1, I32, I64, PTR, VOID, Type, Value, Writer
from tcsched.codegen.llvm.nodes import (
    LANE,
    Define,
    Lanes,
    MarkedLoop,
    ReductionScope,
    is_parallel,
    parallel_nest,
)
from tcsched.codegen.llvm.polling import PollInsertion, iterations
from tcsched.codegen.llvm.reads import NOTHING, neighbours_in
from tcsched.codegen.llvm.registers import UseAnalysis, resident_cells
from tcsched.codegen.llvm.scratch import Scratch
from tcsched.codegen.llvm.speculation import NanSpeculation, can_speculate
from tcsched.codegen.llvm.stores import Stores
from tcsched.codegen.llvm.strides import name_strides
from tcsched.codegen.llvm.values import Values
from tcsched.expr import arith
from tcsched.expr.nodes import Buffer, Expr, Var
from tcsched.expr.stmt import EMPTY, Allocate, Block, For, Function, If, Prefetch, Stmt, Store
from tcsched.expr.traverse import walk
from tcsched.expr.tree import Tree
from tcsched.hardware.cpu import Processor
from tcsched.lower.flatten import flat, flatten_indexes
from tcsched.lower.passes import Observer, Pass, lower_observed, run_passes, unobserved
from tcsched.lower.traverse import accesses, buffers_allocated, statements_in

# A frame that is larger than the stack's guard page must not step over it.
_ATTRIBUTES = 'nounwind "probe-stack"="inline-asm"'


@dataclass
class _Module:
    target: Processor
    analysis: UseAnalysis
    sizes: list[Var]
    in_bytes: frozenset[str]
    strided: frozenset[str]
    speculates: bool
    streamed: list[Buffer]
    declarations: dict[str, str] = field(default_factory=dict)
    checked: list[Fault] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)


def emit(
    function: Function,
    target: Processor,
    in_bytes: frozenset[str] = frozenset(),
    *,
    polls: bool = True,
    expected: Mapping[str, int] | None = None,
    observe: Observer = unobserved,
) -> abi.LlvmModule:
    """The strides of the buffers named in `in_bytes` count bytes, and must all be variables.

    Without `polls`, nothing can interrupt the kernel. They suit usual sizes, and those `expected`.
    """
    nodes = list(walk(function))
    bound = {item.var for item in nodes if isinstance(item, For)}
    sizes = sorted({item for item in nodes if isinstance(item, Var)} - bound, key=lambda v: v.name)
    insert_polls = PollInsertion(sizes, expected)
    passes: list[Pass] = [
        ("name_strides", name_strides),
        ("flatten", flatten_indexes),
        ("expand", lambda stmt: expand(stmt, target.vector_bytes, sizes)),
        ("insert_polls", insert_polls if polls else lambda stmt: stmt),
    ]
    body = run_passes(function.body, passes, observe)

    inputs, outputs = list(map(flat, function.inputs)), list(map(flat, function.outputs))
    strided = frozenset(x.name for x in nodes if isinstance(x, Buffer) and x.strides is not None)
    stores = (stmt for stmt in statements_in(body) if isinstance(stmt, Store))
    streamed = list(dict.fromkeys(store.buffer for store in stores if store.streamed))
    analysis, speculates = UseAnalysis(set(inputs)), any(map(can_speculate, nodes))
    module = _Module(target, analysis, sizes, in_bytes, strided, speculates, streamed)

    writer = Writer(module.declarations)
    kernel = _Function(module, writer, Value(writer, PTR, "%report"), in_task=False)
    values = kernel.values
    values.may_poll = polls
    writer.line(f"store i32 {abi.OK}, {values.status}")
    kernel.unpack(Value(writer, PTR, "%arguments"), [*inputs, *outputs], sizes)
    if isinstance(body, Define):
        values.variables |= dict(zip(body.names, map(values.value, body.values), strict=True))
        body = body.body
    for buffer in streamed:
        phase = streaming.phase_value(writer, buffer, values.pointers.get(buffer))
        values.variables[streaming.phase(buffer)] = phase
    kernel.run(body, buffers_allocated(function.body))
    writer.line(f"ret {writer.effect(I32, f'load i32, {values.status}')}")

    text = [
        f"{NOTHING} = private constant i64 0",
        float_mode.entry(module.declarations, target),
        writer.finish(f"internal i32 @{float_mode.BODY}({abi.PARAMETERS}) {_ATTRIBUTES}"),
        *module.tasks,
        *module.declarations.values(),
    ]
    names = tuple(var.name for var in sizes)
    unpolled = tuple([*work.items()] for work in insert_polls.unpolled)
    return abi.LlvmModule("\n".join(text) + "\n", names, tuple(module.checked), unpolled)


def dump(tree: Tree, target: Processor) -> list[tuple[str, str]]:
    """The name of each pass and the program after it."""
    texts: list[tuple[str, str]] = []

    def observe(name: str, stmt: Stmt) -> None:
        texts.append((name, str(stmt)))

    emit(lower_observed(tree, observe), target, observe=observe)
    return texts


class _Function:
    """The kernel, or a task that the thread pool runs."""

    def __init__(self, module: _Module, writer: Writer, status: Value, *, in_task: bool) -> None:
        self.module, self.writer, self.in_task = module, writer, in_task
        self.values = Values(writer, module.target, module.checked, status)
        self.values.in_bytes, self.values.strided = module.in_bytes, module.strided
        self.values.sizes = frozenset(module.sizes)
        self.stores = Stores(self.values, module.streamed)
        self.speculation = NanSpeculation(self.stores, module.analysis, wanted=module.speculates)
        self._scratch = Scratch(self.values)

    def _word(self, words: Value, number: int) -> Value:
        return self.writer.pure(PTR, f"getelementptr i64, {words}, i64 {number}", words)

    def _read_word(self, words: Value, number: int, type: Type) -> Value:
        return self.writer.effect(type, f"load {type}, {self._word(words, number)}")

    def unpack(self, words: Value, buffers: list[Buffer], variables: list[Var]) -> None:
        for number, buffer in enumerate(buffers):
            self.values.pointers[buffer] = self._read_word(words, number, PTR)
        for number, var in enumerate(variables, len(buffers)):
            self.values.variables[var] = self._read_word(words, number, I64)

    def run(self, body: Stmt, temporaries: list[Buffer]) -> None:
        own = buffers_allocated(body, enters=lambda stmt: not is_parallel(stmt))
        outside = statements_in(body, enters=lambda stmt: not is_parallel(stmt))
        tasks = [buffers_allocated(stmt) for stmt in outside if is_parallel(stmt)]
        self._scratch.for_kernel(own, tasks, temporaries)
        self.statement(body)
        self._leave()

    def _leave(self) -> None:
        self.writer.line("br label %exit")
        self.writer.label("exit")
        self._fence()
        self._scratch.free()

    def _fence(self) -> None:
        if self.module.streamed:
            streaming.fence(self.writer, self.module.target)

    def statement(self, stmt: Stmt) -> None:
        values, analysis = self.values, self.module.analysis
        values.forget_reads()
        match stmt:
            case Store():
                self.stores.emit(stmt)
            case Block(stmts):
                self._block(stmts)
            case Lanes(_, count, body):
                near = values.neighbours or neighbours_in([stmt])
                facts = values.facts.within(LANE, 0, count)
                with values.state(lanes=stmt, facts=facts, neighbours=near):
                    if not self.stores.interleave(body):
                        self.statement(body)
            case ReductionScope(body):
                with self.stores.held(analysis.uses(body, None)):
                    self.statement(body)
            case Allocate(buffers, body):
                self._with_scratch(buffers, body)
            case If(condition, then, otherwise):
                self._branch(condition, then)
                self._branch(arith.unary("!", condition), otherwise)
            case For() if is_parallel(stmt) and not self.in_task:
                self._parallel(stmt)
            case For():
                self._loop(stmt)
            case Prefetch(buffer, (index,)):
                self._prefetch(buffer, index)

    def _with_scratch(self, buffers: Sequence[Buffer], body: Stmt) -> None:
        values = self.values
        uses = self.module.analysis.uses(body, values.lanes)
        with ExitStack() as stack:
            for buffer in buffers:
                values.pointers[buffer] = self._scratch.pointers[buffer]
                values.private.add(buffer)
                values.versions[buffer] += 1
                if cells := resident_cells(uses.get(buffer), local=True):
                    stack.enter_context(self.stores.local(buffer, cells))
            self.statement(body)

    def _block(self, stmts: tuple[Stmt, ...]) -> None:
        def is_sweep(stmt: Stmt) -> bool:  # a loop that moves through a buffer
            return isinstance(stmt, For) and None in self.module.analysis.uses(stmt, None).values()

        runs = [Block(run) for _, run in groupby(() if self.values.lanes else stmts, is_sweep)]
        if len(runs) > 1:  # the ragged tile after a loop over tiles has registers of its own
            for part in runs:
                self._iteration(part)
            return
        with self.values.state(neighbours=neighbours_in(stmts)):
            for speculative, run in groupby(stmts, self.speculation.applies_to):
                if speculative:
                    self.speculation.run(Block(run), self.statement)
                    continue
                for item in run:
                    self.statement(item)

    def _branch(self, condition: Expr, body: Stmt) -> None:
        if body == EMPTY:
            return
        values = self.values
        holds = values.value(condition)
        with ExitStack() as stack:
            if holds.type.lanes:
                stack.enter_context(values.state(mask=values.narrowed(holds), branched=True))
                holds = values.any(values.active() or holds)
            stack.enter_context(self.writer.when(holds))
            facts = values.facts.assume(condition)
            stack.enter_context(values.state(facts=facts, neighbours={}))
            self.statement(body)

    def _loop(self, loop: For) -> None:
        values, analysis = self.values, self.module.analysis
        with ExitStack() as stack:
            if not values.facts.proves(arith.less(loop.start, loop.stop)):
                runs = values.value(loop.start) < values.value(loop.stop)
                stack.enter_context(self.writer.when(runs))
            stack.enter_context(self.stores.held(analysis.across(loop, values.lanes)))
            if self.speculation.applies_to(loop):
                self.speculation.run(loop, self.statement)
            else:
                self._iterations(loop)

    def _iterations(self, loop: For) -> None:
        values = self.values
        start, stop = values.value(loop.start), values.value(loop.stop)
        inner = list(statements_in(loop.body))
        written = {stmt.buffer for stmt in inner if isinstance(stmt, Store)}
        written.update(buffers_allocated(loop.body))
        with ExitStack() as stack:
            innermost = not any(isinstance(stmt, For) for stmt in inner)
            fixed = values.pointers.keys() - written if innermost else ()
            invariant = dict.fromkeys(fixed, self.writer.depth)
            values.versions.update(written)
            counter = stack.enter_context(iterations(values, loop, start, stop))
            stack.enter_context(
                values.state(
                    variables={**values.variables, loop.var: counter},
                    facts=values.facts.within(loop.var, loop.start, loop.stop),
                    invariant=invariant,
                    may_poll=isinstance(loop, MarkedLoop) and bool(loop.work),
                    neighbours={},
                )
            )
            self._iteration(loop.body)
        values.versions.update(written)

    def _iteration(self, body: Stmt) -> None:
        with self.stores.held(self.module.analysis.uses(body, self.values.lanes), once=True):
            self.statement(body)

    def _prefetch(self, buffer: Buffer, index: Expr) -> None:
        values, writer = self.values, self.writer
        if buffer not in values.pointers:
            return  # it lives in registers
        values.forget_reads()
        pointer = values.address(buffer, index)
        values.forget_reads()
        flags = [writer.const(flag, I32) for flag in (0, 3, 1)]  # to read, into L1, as data
        for lane in range(pointer.type.lanes or 1):
            one = writer.extract(pointer, lane) if pointer.type.lanes else pointer
            writer.line(writer.call_text("llvm.prefetch.p0", VOID, one, *flags))

    def _parallel(self, outer: For) -> None:
        values, writer = self.values, self.writer
        loops = parallel_nest(outer)
        used = {access.buffer for access in accesses(outer)}
        used |= {stmt.buffer for stmt in statements_in(outer) if isinstance(stmt, Prefetch)}
        buffers = [buffer for buffer in values.pointers if buffer in used]
        variables = list(values.variables)
        words = [*(values.pointers[b] for b in buffers), *values.variables.values()]
        words += values.status, self._scratch.for_tasks
        context = writer.slot(f"[{len(words)} x i64]")
        for number, word in enumerate(words):
            writer.line(f"store {word}, {self._word(context, number)}")

        name = f"@task{len(self.module.tasks)}"
        self.module.tasks.append(self._task(name, loops, buffers, variables))
        count = writer.const(1, I64)
        for loop in loops:
            count *= values.value(arith.maximum(arith.sub(loop.stop, loop.start), 0))
        self._fence()
        writer.line(writer.call_text(abi.PARALLEL, VOID, Value(writer, PTR, name), context, count))
        values.versions.update(used)
        with writer.when(writer.effect(I32, f"load i32, {values.status}").compare("!=", abi.OK)):
            writer.jump("exit")

    def _task(
        self, name: str, loops: list[For], buffers: list[Buffer], variables: list[Var]
    ) -> str:
        writer = Writer(self.module.declarations)
        context, worker = (Value(writer, PTR, ref) for ref in ("%context", "%worker"))
        task = _Function(self.module, writer, context, in_task=True)
        values = task.values
        task.unpack(context, buffers, variables)
        values.status, reserved = (
            task._read_word(context, len(buffers) + len(variables) + n, PTR) for n in (0, 1)
        )
        values.facts = self.values.facts
        if self.values.may_poll:
            writer.line(f"store {values.status}, {task._word(worker, 1)}")
        is_caller = task._read_word(worker, 0, I64).compare("==", 0)
        task._scratch.for_task(buffers_allocated(loops[0]), reserved, is_caller)
        claimed = writer.slot("[2 x i64]")
        writer.line("br label %claim")
        writer.label("claim")
        with writer.when(writer.effect(I1, writer.call_text(abi.CLAIM, I1, worker, claimed))):
            begin, end = (task._read_word(claimed, n, I64) for n in (0, 1))
            with iterations(values, loops[0], begin, end) as rest:
                for loop in reversed(loops):
                    place, extent = rest, values.value(arith.sub(loop.stop, loop.start))
                    if loop is not loops[0]:
                        place, rest = (rest.instruction(op, extent) for op in ("urem", "udiv"))
                    values.variables[loop.var] = values.value(loop.start) + place
                    values.facts = values.facts.within(loop.var, loop.start, loop.stop)
                task._iteration(loops[-1].body)
            writer.jump("claim")
        task._leave()
        writer.line("ret void")
        return writer.finish(f"internal void {name}({context}, {worker}) {_ATTRIBUTES}")
