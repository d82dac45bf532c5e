"""A scheduled tree as CUDA C++, with the launches that run it."""

from __future__ import annotations

from tcsched.codegen.cuda.abi import Check, CudaModule, Launch
from tcsched.codegen.cuda.kernels import Blocks, split_kernels
from tcsched.codegen.cuda.library import prelude
from tcsched.codegen.cuda.lower import lower
from tcsched.codegen.cuda.nodes import THREAD_OF, KernelContext
from tcsched.codegen.cuda.passes import KernelPlan
from tcsched.codegen.cuda.writer import CHECKED, KernelWriter
from tcsched.errors import ScheduleError
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.lookup import facts_at
from tcsched.expr.nodes import Buffer, Expr, Var
from tcsched.expr.stmt import BLOCK_AXES, EMPTY, Stmt
from tcsched.expr.traverse import substitute
from tcsched.expr.tree import Tree, loops
from tcsched.hardware.gpu import MAX_EXTENTS, Gpu
from tcsched.lower.passes import Observer, unobserved
from tcsched.lower.traverse import nested


def emit(
    tree: Tree, gpu: Gpu, unaligned: frozenset[str] = frozenset(), observe: Observer = unobserved
) -> CudaModule:
    """Arguments do not overlap outputs, and start at multiples of 16 bytes unless `unaligned`."""
    _check_target(tree, gpu)
    context = KernelContext(tree, unaligned)
    temporaries: list[Buffer] = []
    texts: list[str] = []
    checked: list[Check] = []

    def compile(blocks: Blocks, body: Stmt, facts: Facts) -> list[Launch]:
        for loop in blocks:
            facts = facts.within(loop.var, 0, loop.stop)
            facts = facts.assume(arith.less(loop.var, MAX_EXTENTS[loop.kind]))
        if any(facts.upper(loop.stop) <= 0 for loop in blocks):
            return []
        observe("split_kernels", nested(blocks, body))
        if (plan := KernelPlan(body, facts, context, observe)).body == EMPTY:
            return []
        remote = [*tree.inputs, *tree.outputs, *temporaries]
        writer = KernelWriter(f"kernel{len(texts)}", plan, blocks, remote, checked, gpu)
        texts.append(writer.text)
        return [writer.launch]

    program = lower(tree, observe)
    launches = split_kernels(program, facts_at(tree, ()), context.names, temporaries, compile)
    text = CHECKED * bool(checked) + "\n".join(texts)
    return CudaModule(prelude(text) + text, launches, tuple(temporaries), tuple(checked))


def dump(tree: Tree, gpu: Gpu) -> list[tuple[str, str]]:
    """The name of each pass and the program after it. Most passes run once for each kernel."""
    texts: list[tuple[str, str]] = []
    threads: dict[Var, Expr] = {var: Var(axis.replace(".", "_")) for axis, var in THREAD_OF.items()}

    def observe(name: str, stmt: Stmt) -> None:
        texts.append((name, str(substitute(stmt, threads)).replace("\0", "#")))

    emit(tree, gpu, observe=observe)
    return texts


def _check_target(tree: Tree, gpu: Gpu) -> None:
    for _, loop in loops(tree.body):
        if loop.kind == "parallel":
            raise ScheduleError(
                f"{loop.name!r} is parallel, which means the CPU's threads; for a GPU, use "
                f"bind({loop.name!r}, {BLOCK_AXES[0]!r}) instead"
            )
        if loop.kind == "matrix" and gpu.architecture < 80:
            raise ScheduleError(
                f"{loop.name!r} is tensorized for sm_80 or later, not sm_{gpu.architecture}"
            )
