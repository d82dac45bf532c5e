"""A scheduled tree as CUDA C++, with the launches that run it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tcsched.codegen.cuda.abi import Check, CudaModule, Repeat, Step
from tcsched.codegen.cuda.kernels import Grid, HostLoop, cut
from tcsched.codegen.cuda.library import prelude
from tcsched.codegen.cuda.lower import lower
from tcsched.codegen.cuda.nodes import THREAD_OF, KernelContext, Names
from tcsched.codegen.cuda.passes import KernelPlan
from tcsched.codegen.cuda.writer import CHECKED, KernelWriter
from tcsched.errors import ScheduleError
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.lookup import facts_at
from tcsched.expr.nodes import Expr, Var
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
    names = Names()
    parts, temporaries = cut(lower(tree, observe), names)
    doubled_in: dict[str, set[str]] = {}
    for _, loop in loops(tree.body):
        doubled_in.setdefault(loop.name, set()).update(
            w.buffer.name for w in loop.storages if w.doubled
        )
    rings = {w.buffer.name for _, x in loops(tree.body) for w in x.storages if w.ring}
    rings |= {storage.buffer.name for storage in tree.storages if storage.ring}
    context = KernelContext(doubled_in, rings, unaligned, names)
    remote = [*tree.inputs, *tree.outputs, *temporaries]
    texts: list[str] = []
    checked: list[Check] = []

    def steps(items: Sequence[Grid | HostLoop], facts: Facts) -> Iterator[Step]:
        for item in items:
            if isinstance(item, HostLoop):
                loop = item.loop
                inside = facts.within(loop.var, loop.start, loop.stop)
                yield Repeat(loop.var, loop.start, loop.stop, tuple(steps(item.body, inside)))
                continue
            inside = facts
            for loop in item.blocks:
                inside = inside.within(loop.var, 0, loop.stop)
                inside = inside.assume(arith.less(loop.var, MAX_EXTENTS[loop.kind]))
            if any(inside.upper(loop.stop) <= 0 for loop in item.blocks):
                continue
            observe("split_kernels", nested(item.blocks, item.body))
            if (planned := KernelPlan(item.body, inside, context, observe)).body != EMPTY:
                name = f"kernel{len(texts)}"
                writer = KernelWriter(name, planned, item.blocks, remote, checked, gpu)
                texts.append(writer.text)
                yield writer.launch

    launches = tuple(steps(parts, facts_at(tree, ())))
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
