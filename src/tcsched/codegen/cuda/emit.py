"""A scheduled tree as CUDA C++, with the launches that run it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tcsched.codegen.cuda.abi import Check, CudaModule, Repeat, Step
from tcsched.codegen.cuda.formulas import with_definitions
from tcsched.codegen.cuda.kernels import Grid, HostLoop, cut
from tcsched.codegen.cuda.lower import lower
from tcsched.codegen.cuda.nodes import THREAD_OF, Names, Setting
from tcsched.codegen.cuda.passes import KernelPlan
from tcsched.codegen.cuda.writer import CHECKED, Writer
from tcsched.errors import ScheduleError
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.lookup import facts_at
from tcsched.expr.nodes import Expr, Var
from tcsched.expr.stmt import BLOCK_AXES, EMPTY
from tcsched.expr.traverse import substitute
from tcsched.expr.tree import Tree, loops
from tcsched.hardware.gpu import MAX_EXTENTS, Gpu
from tcsched.lower.passes import Trace


def emit(
    tree: Tree, gpu: Gpu, unaligned: frozenset[str] = frozenset(), trace: Trace | None = None
) -> CudaModule:
    """Arguments do not overlap outputs, and start at multiples of 16 bytes unless `unaligned`."""
    _check_target(tree, gpu)
    names = Names()
    parts, temporaries = cut(lower(tree, trace), names)
    homes: dict[str, set[str]] = {}
    for _, loop in loops(tree.body):
        homes.setdefault(loop.name, set()).update(w.buffer.name for w in loop.storages if w.doubled)
    rings = {w.buffer.name for _, x in loops(tree.body) for w in x.storages if w.ring}
    rings |= {storage.buffer.name for storage in tree.storages if storage.ring}
    setting = Setting(homes, rings, unaligned, names)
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
            if (planned := KernelPlan(item.body, inside, setting, trace)).body != EMPTY:
                name = f"kernel{len(texts)}"
                writer = Writer(name, planned, item.blocks, remote, checked, gpu)
                texts.append(writer.text)
                yield writer.launch

    launches = tuple(steps(parts, facts_at(tree, ())))
    text = CHECKED * bool(checked) + "\n".join(texts)
    return CudaModule(with_definitions(text), launches, tuple(temporaries), tuple(checked))


def dump(tree: Tree, gpu: Gpu) -> list[tuple[str, str]]:
    """The name of each pass and the program after it. Most passes run once for each kernel."""
    trace: Trace = []
    emit(tree, gpu, trace=trace)
    readable: dict[Var, Expr] = {
        var: Var(axis.replace(".", "_")) for axis, var in THREAD_OF.items()
    }
    return [(name, str(substitute(stmt, readable)).replace("\0", "#")) for name, stmt in trace]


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
