"""What the cost model sees of one statement: its loops, and how they move through memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType

from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.summation import needs_blocking
from tcsched.expr import arith
from tcsched.expr.builtins import LONG, builtin, operator_of
from tcsched.expr.nodes import Binary, Buffer, Call, Cast, Checked, Const, Expr, Load, Var
from tcsched.expr.patterns import only_additions, small_integer_factors
from tcsched.expr.speculation import fast_path, has_rare_arm
from tcsched.expr.stage import Stage, short_name
from tcsched.expr.traverse import loads, rewrite, walk
from tcsched.expr.tree import Leaf, Loop
from tcsched.expr.types import INDEX, DType
from tcsched.hardware.gpu import Gpu
from tcsched.hardware.host import Machine
from tcsched.lower.flatten import strides_of

# Vector instructions for one operation, where that is not 1.
_WEIGHTS = {"/": 7.0, "%": 20.0, "min": 2.0, "max": 2.0}


@dataclass(frozen=True)
class LoopAxis:
    """A loop, or several that walk every operand's memory as one."""

    loops: tuple[str, ...]
    extent: int
    exact: bool  # or else the extent is an estimate
    reduces: bool
    counted: bool = False  # its number is used outside subscripts, so fusing would cost a division

    @property
    def label(self) -> str:
        return "_".join(short_name(Var(name)).removesuffix("_inner") for name in self.loops)


@dataclass(frozen=True)
class Dimension:
    extent: int
    stride: int
    steps: tuple[tuple[int, int], ...]  # (axis, how far one iteration moves the subscript)
    spread: int  # between the least and the greatest of a stencil's offsets
    linear: bool

    def reach(self, spans: Sequence[int]) -> int:
        """How far a linear subscript ranges while each axis runs through its span."""
        return 1 + self.spread + sum([abs(step) * (spans[n] - 1) for n, step in self.steps])


@dataclass(frozen=True)
class Operand:
    """The accesses of one buffer that differ only by constant offsets."""

    buffer: Buffer
    dimensions: tuple[Dimension, ...]  # the most contiguous first
    taps: int
    local: bool  # it was just computed, so it is in cache
    packable: bool
    unpadded: Buffer | None = None  # if it stands for a padded copy of this, which must be made
    guarded: bool = False  # it is read in place, under conditions that cost next to nothing
    read: Load | None = None  # in terms of the stage, if it is only one of its reads of the buffer

    @property
    def label(self) -> str:
        """Its name in a decision."""
        if self.read is None:
            return self.source.name
        names = sorted(short_name(var) for var in self.read.variables)
        return "_".join([self.buffer.name, *names])

    def reads_in(self, leaf: Leaf) -> list[Expr]:
        if self.read is not None:
            return [leaf.bind(self.read)]
        return [read for read in leaf.reads if read.buffer == self.source]

    @property
    def source(self) -> Buffer:
        return self.unpadded or self.buffer

    @cached_property
    def strides(self) -> dict[int, int | None]:
        """Elements between iterations, for each axis that moves it; None where that varies."""
        found: dict[int, int | None] = {}
        for dim in self.dimensions:
            for axis, step in dim.steps:
                so_far = found.get(axis, 0)
                known = dim.linear and so_far is not None
                found[axis] = (so_far or 0) + step * dim.stride if known else None
        return found


@dataclass(frozen=True)
class AccessSummary:
    """The loops that belong to one statement alone. `operands[0]` is its target."""

    axes: tuple[LoopAxis, ...]
    operands: tuple[Operand, ...]
    operations: tuple[tuple[float, tuple[int, ...]], ...]  # instructions, by the axes they vary on
    temporaries: int  # registers that they need
    chained: bool  # a point is a long chain of them, each waiting for the last
    element: int  # bytes of a lane
    reducer: str | None
    needs_blocking: bool  # a float32 sum, whose chains of additions must stay short
    factors: tuple[DType, ...]  # of a sum of products of small integers, which some CPUs group
    scatter: bool

    @cached_property
    def extents(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.axes)

    def points(self, axes: Iterable[int]) -> int:
        return math.prod(self.extents[n] for n in axes)

    @cached_property
    def work(self) -> float:
        """Vector instructions for a point."""
        return max(sum(count for count, _ in self.operations), 0.5)

    @cached_property
    def padded(self) -> frozenset[int]:
        """The operands that every tiling packs."""
        return frozenset(n for n, operand in enumerate(self.operands) if operand.unpadded)

    @cached_property
    def spatial(self) -> list[int]:
        """In the order of the target's memory."""
        strides = self.operands[0].strides
        found = [n for n, axis in enumerate(self.axes) if not axis.reduces]
        return sorted(found, key=lambda n: -abs(strides.get(n) or 0))

    @cached_property
    def reducing(self) -> list[int]:
        """In the order of the largest operand's memory."""
        found = [n for n, axis in enumerate(self.axes) if axis.reduces]
        reads = [op for op in self.operands[1:] if all(op.strides.get(n) for n in found)]
        if not reads or self.scatter:
            return found
        largest = max(
            reads,
            key=lambda op: (
                max(d.extent * abs(d.stride) for d in op.dimensions) if op.dimensions else 0
            ),
        )
        return sorted(found, key=lambda n: -abs(largest.strides[n] or 0))


def work_of(value: Expr, reducer: str | None = None) -> float:
    """About how many vector instructions one evaluation takes, loads aside."""
    return sum(_operations(value, reducer).values()) + (reducer is not None)


def _operations(value: Expr, reducer: str | None) -> dict[Expr, float]:
    stack: list[tuple[Expr, bool]] = [(fast_path(value), reducer == "+")]
    found: dict[Expr, float] = {}
    while stack:
        expr, under_sum = stack.pop()
        while has_rare_arm(expr):
            expr = fast_path(expr)
        if isinstance(expr, Load | Const) or expr.dtype is INDEX or expr in found:
            continue
        op = expr.op if isinstance(expr, Binary) else ""
        if isinstance(expr, Call):
            found[expr] = builtin(expr.name).cost.cpu
        else:
            free = (op == "*" and under_sum and expr.dtype.is_float) or _widens(expr)
            found[expr] = 0.0 if free else _WEIGHTS.get(op, 1.0)
        stack += [(child, op in ("+", "-")) for child in expr.children() if isinstance(child, Expr)]
    return found


def _operations_by_axes(leaf: Leaf, numbers: Mapping[Var, int]) -> dict[tuple[int, ...], float]:
    """The points of a register tile share each operation that does not vary between them."""
    reducer = leaf.stage.reducer
    found = {tuple(numbers.values()): 1.0 if reducer else 0.0}
    for expr, count in _operations(leaf.bind(leaf.stage.value), reducer).items():
        axes = tuple(n for var, n in numbers.items() if var in expr.variables)
        found[axes] = found.get(axes, 0.0) + count
    return found


def _temporaries(stage: Stage, hardware: Machine | Gpu) -> int:
    """Registers for the intermediate values and the constants of a term."""
    work = work_of(stage.value, stage.reducer)
    if work <= 1 or work > 6:
        return 0 if work <= 1 else 6
    term = fast_path(stage.value)
    operations = _operations(term, stage.reducer)
    constants = {x for expr in operations for x in expr.children() if isinstance(x, Const)}
    masks = term.dtype.is_float and any(operator_of(expr) == "abs" for expr in operations)
    balances = isinstance(hardware, Machine) and hardware.target.has_separate_adders
    ones = balances and only_additions(stage.reducer, term)
    return 1 + (work > 3) + min(len(constants), 2) + masks + bool(ones)


def _widens(expr: Expr) -> bool:
    """Whether it is a conversion that packing can do."""
    if not isinstance(expr, Cast) or not isinstance(expr.value, Load):
        return False
    return expr.dtype.is_integer or expr.value.dtype.is_short_float


def summarize(
    builder: ScheduleBuilder,
    leaf: Leaf,
    loops: Sequence[Loop],
    local: Mapping[Buffer, Sequence[int]],
    padded: Mapping[Buffer, Buffer] = MappingProxyType({}),
) -> AccessSummary:
    """`local` has the extents of the temporaries that live inside a loop around the statement.

    `padded` has the source of each buffer that stands for a padded copy.
    """
    stage, numbers = leaf.stage, {loop.var: n for n, loop in enumerate(loops)}
    bare = {index for index in leaf.write.indices if isinstance(index, Var)}
    counted = _outside_subscripts(leaf.bind(stage.value))
    axes = tuple(
        LoopAxis(
            (loop.name,),
            max(builder.estimate(loop.extent), 1),
            arith.constant(loop.extent) is not None,
            loop.var not in (bare if stage.is_scatter else leaf.write.variables),
            loop.var in counted,
        )
        for loop in loops
    )
    patterns: dict[tuple[Buffer, tuple[Expr, ...]], list[Load]] = {}
    for load in leaf.reads:
        bases = tuple(arith.from_terms(arith.terms_of(arith.unchecked(i))[0]) for i in load.indices)
        patterns.setdefault((load.buffer, bases), []).append(load)
    subscripts = {x.buffer for load in (leaf.write, *leaf.reads) for x in loads(load)[1:]}
    operands = []
    for group in ([leaf.write], *patterns.values()):
        buffer = group[0].buffer
        alone = sum(other == buffer for other, _ in patterns) == 1
        own = [] if alone or len(group) > 1 else [x for x in loads(stage) if leaf.bind(x) in group]
        single = len(own) == 1 and buffer not in padded
        packable = (alone or single) and buffer != stage.target and buffer not in subscripts
        operand = _operand(builder, group, numbers, local.get(buffer), packable=packable)
        operand = replace(operand, read=own[0]) if single else operand
        if source := padded.get(buffer):
            operand = replace(operand, unpadded=source, local=source in local)
        operands.append(operand)
    factors = small_integer_factors(stage.value) if stage.reducer == "+" else None
    return AccessSummary(
        axes,
        tuple(operands),
        tuple((count, varying) for varying, count in _operations_by_axes(leaf, numbers).items()),
        _temporaries(stage, builder.hardware),
        LONG.cpu in _operations(stage.value, stage.reducer).values(),
        max(operand.buffer.dtype.widened.size for operand in operands),
        stage.reducer,
        needs_blocking(stage),
        tuple(x.dtype for x in factors) if factors and factors[0] != factors[1] else (),
        stage.is_scatter,
    )


def summary_of(builder: ScheduleBuilder, stage: Stage, around: Sequence[str] = ()) -> AccessSummary:
    """The summary of a statement's loops inside those `around`."""
    path, leaf = builder.place(stage.name)
    return summarize(builder, leaf, [loop for loop in path if loop.name not in around], {})


def _outside_subscripts(value: Expr) -> frozenset[Var]:
    return rewrite(value, lambda x: Load(x.buffer, ()) if isinstance(x, Load) else x).variables


def _operand(
    builder: ScheduleBuilder,
    group: Sequence[Load],
    numbers: Mapping[Var, int],
    storage: Sequence[int] | None,
    *,
    packable: bool,
) -> Operand:
    buffer = group[0].buffer
    stored = buffer if storage is None else Buffer(buffer.name, buffer.dtype, list(storage))
    dimensions = []
    for dim, (extent, stride) in enumerate(zip(stored.shape, strides_of(stored), strict=True)):
        terms, _ = arith.terms_of(arith.unchecked(group[0].indices[dim]))
        offsets = [arith.terms_of(arith.unchecked(load.indices[dim]))[1] for load in group]
        moving = {atom: coef for atom, coef in terms.items() if atom.variables & numbers.keys()}
        steps = {
            numbers[v]: c for atom, c in moving.items() for v in atom.variables if v in numbers
        }
        dimensions.append(
            Dimension(
                max(builder.estimate(extent), 1),
                builder.estimate(stride),
                tuple(sorted(steps.items())),
                max(offsets) - min(offsets),
                all(isinstance(atom, Var) for atom in moving),
            )
        )
    dimensions.sort(key=lambda d: abs(d.stride))
    plain = not any(isinstance(x, Checked | Load) for i in group[0].indices for x in walk(i))
    packable = packable and plain and all(d.linear for d in dimensions) and bool(dimensions)
    return Operand(buffer, tuple(dimensions), len(group), storage is not None, packable)


def merged(summary: AccessSummary, outer: int, inner: int) -> AccessSummary | None:
    """The summary with two axes as one, if every operand sees them as one run of memory."""
    first, second = summary.axes[outer], summary.axes[inner]
    if first.reduces != second.reduces or not (first.exact and second.exact):
        return None
    if first.counted or second.counted:
        return None
    operands = []
    for operand in summary.operands:
        a, b = (operand.strides.get(axis, 0) for axis in (outer, inner))
        own = [d for d in operand.dimensions if {outer, inner} & dict(d.steps).keys()]
        if a is None or b is None or a != b * second.extent or any(len(d.steps) > 1 for d in own):
            return None
        dimensions = []
        for dim in operand.dimensions:
            if dim in own and dim.steps[0][0] == outer:
                continue
            extent = dim.extent * first.extent if dim in own else dim.extent
            steps = tuple((axis - (axis > outer), step) for axis, step in dim.steps)
            dimensions.append(replace(dim, extent=extent, steps=steps))
        # Local storage is a box, and a piece of a fused loop is not.
        if own and operand.unpadded:
            return None
        packable = operand.packable and not own
        operands.append(replace(operand, dimensions=tuple(dimensions), packable=packable))
    axes = list(summary.axes)
    axes[inner] = LoopAxis(
        first.loops + second.loops, first.extent * second.extent, True, first.reduces
    )
    del axes[outer]
    operations = tuple(
        (count, tuple(dict.fromkeys(axis - (axis > outer) for axis in varying)))
        for count, varying in summary.operations
    )
    return replace(summary, axes=tuple(axes), operands=tuple(operands), operations=operations)
