"""The GPU schedule space: a function from a program and named decisions to scheduling steps."""

from __future__ import annotations

import math
from collections.abc import Hashable
from contextlib import suppress

from tcsched.autoschedule.accesses import summary_of, work_of
from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.autoschedule.dataflow import Phase, points, reads_of
from tcsched.autoschedule.gpu import plain, splitting, steps, transposes
from tcsched.autoschedule.gpu.direct import DirectKernel
from tcsched.autoschedule.gpu.direct_model import DirectModel
from tcsched.autoschedule.gpu.groups import KernelGroup, kernels_of
from tcsched.autoschedule.gpu.matrix_model import (
    DotModel,
    MatrixModel,
    dot_axis,
    matrix_axes,
    narrow_size,
)
from tcsched.autoschedule.gpu.staged import StagedKernel
from tcsched.autoschedule.gpu.staged_model import StagedModel, can_stage
from tcsched.autoschedule.inlining import inline
from tcsched.autoschedule.padded import padded_summary
from tcsched.expr.lookup import stages_of
from tcsched.expr.nodes import Compare
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import walk
from tcsched.expr.types import INDEX
from tcsched.loopnest.refusal import Refusal

KernelModel = DirectModel | StagedModel

_SENSIBLE = 3  # a kind of kernel is offered if the model finds it at most this many times slower
_RECOMPUTED_WORK = 80  # instructions an element that take as long as storing and loading it


def schedule_program(builder: ScheduleBuilder, *, fuse: bool = True) -> None:
    """Without `fuse`, each statement gets the plainest kernel that is right."""
    if not fuse:
        plain.schedule_plainly(builder)
        return
    start, count = builder.tree, len(builder.history)
    inline(builder)
    space = _Space(builder)
    kernels = None
    while kernels is None:
        kernels = space.settled()
    for kernel in kernels:
        space.build(kernel)
    # Two statements can spell one symbolic extent differently, and then share no small buffer.
    if steps.unsized(builder.tree) - steps.unsized(start):
        builder.rewind(count)
        plain.schedule_plainly(builder)


class _Space:
    def __init__(self, builder: ScheduleBuilder) -> None:
        self.builder = builder
        self._partials: set[str] = set()
        self._unsplit: set[str] = set()
        self._stored: set[str] = set()
        self._models: dict[Hashable, dict[str, KernelModel]] = {}

    def settled(self) -> list[KernelGroup] | None:
        """The kernels, or None after a step that changes the statements."""
        kernels = kernels_of(self.builder, self._partials)
        if any(self._recomputes(kernel) for kernel in kernels):
            return None
        split = [kernel for kernel in kernels if self._splits(kernel)]
        return None if split else kernels

    def _recomputes(self, kernel: KernelGroup) -> bool:
        """Repeats a formula in its readers, if it would otherwise go through global memory."""
        builder, stage = self.builder, kernel.root.stage
        if stage.reducer or kernel.root.epilogues or stage.name in self._stored:
            return False
        self._stored.add(stage.name)
        stages = stages_of(builder.tree)
        if (
            stage.target in builder.tree.outputs
            or sum(s.target == stage.target for s in stages) > 1
        ):
            return False
        readers = [s for s in stages for x in reads_of(s) if x.buffer == stage.target]
        repeats = sum(points(builder, s) for s in readers) / max(points(builder, stage), 1)
        size = builder.bytes_of(stage.target)
        fetched = sum(builder.bytes_of(x.buffer) >= size for x in reads_of(stage))
        # Two copies of a formula may round differently, and argmin compares one with the other.
        if not 0 < repeats <= 4 or len(reads_of(stage)) > 8 or any(map(_tests_equality, readers)):
            return False
        cheap = work_of(stage.value) * (repeats - 1) <= _RECOMPUTED_WORK
        worth = cheap and fetched * (repeats - 1) <= repeats + 1
        if builder.decisions.wants(f"{stage.name}.recompute", worth):
            with suppress(Refusal):  # its inputs may change before it is read
                builder.do("compute_inline", stage.target.name)
                return True
        return False

    def _splits(self, kernel: KernelGroup) -> bool:
        stage = kernel.root.stage
        if stage.name in self._unsplit or not (stage.reduction_axes or stage.is_scatter):
            return False
        if stage.is_scatter:
            partial = splitting.spread_scatter(self.builder, stage)
        else:
            partial = self._split_sum(kernel)
        self._unsplit.add(stage.name)
        if partial:
            self._partials.add(partial)
            self._unsplit.add(partial)
        return bool(partial)

    def _split_sum(self, kernel: KernelGroup) -> str | None:
        stage = kernel.root.stage
        best = min(self._models_of(kernel).values(), key=_cost, default=None)
        if best is None or len(options := best.knobs.options["parts"]) == 1:
            return None
        wanted = best.knobs.best["parts"]
        offered = [n for n in options if n == 1 or wanted / 8 <= n <= wanted * 8]
        parts = self.builder.decisions.pick(f"{stage.name}.parts", offered, wanted)
        return splitting.split(self.builder, best.summary, parts) if parts > 1 else None

    def _models_of(self, kernel: KernelGroup) -> dict[str, KernelModel]:
        """The kinds of kernel that can run these statements."""
        key = (*kernel.stages, *kernel.rows, kernel.kept)
        if key not in self._models:
            builder, stage = self.builder, kernel.root.stage
            may_split = stage.name not in self._unsplit
            models: dict[str, KernelModel] = {"direct": DirectModel(builder, kernel, may_split)}
            if stage.reduction_axes and not kernel.members:
                models |= _staged_models(builder, kernel.root, may_split)
            self._models[key] = {kind: x for kind, x in models.items() if _cost(x) < math.inf}
        return self._models[key]

    def build(self, kernel: KernelGroup) -> None:
        builder, stage = self.builder, kernel.root.stage
        if stage.is_scatter:
            threads = builder.decisions.pick(f"{stage.name}.threads", (64, 128, 256, 512), 256)
            plain.schedule_statement(builder, stage, threads)
            return
        if not stage.reduction_axes and not kernel.members:
            summary = summary_of(builder, stage)
            crosses = transposes.crossed_operands(summary)
            if crosses and builder.decisions.wants(f"{stage.name}.turn", True):
                transposes.schedule_transpose(builder, kernel.root, summary)
                return
        if not (models := self._models_of(kernel)):
            for member in reversed(kernel.stages):
                plain.schedule_if_untouched(builder, member)
            return
        for model in models.values():
            model.knobs.fix("parts", 1)
        best = min(models, key=lambda kind: _cost(models[kind]))
        limit = _SENSIBLE * _cost(models[best])
        offered = [kind for kind, model in models.items() if _cost(model) <= limit]
        if len(models) > 1:
            best = builder.decisions.pick(f"{stage.name}.kind", offered, best)
        model = models[best]
        point = model.knobs.choose(builder.decisions, stage.name)
        if isinstance(model, DirectModel):
            DirectKernel(builder, model.parts, model.layout(point)).build()
        else:
            StagedKernel(builder, kernel.root, model, point).build()


def _staged_models(
    builder: ScheduleBuilder, phase: Phase, may_split: bool
) -> dict[str, StagedModel]:
    path, leaf = builder.place(phase.stage.name)
    if not can_stage(summary := padded_summary(builder, leaf, path, {})):
        return {}
    gpu, size = builder.gpu, narrow_size(builder, phase.stage, summary)
    models = {"staged": StagedModel(gpu, phase, summary, may_split)}
    if size and gpu.architecture >= 80 and (axes := matrix_axes(summary)):
        models["matrix"] = MatrixModel(gpu, phase, summary, may_split, axes)
    elif size == 1 and (axis := dot_axis(summary)) is not None:
        models["dot"] = DotModel(gpu, phase, summary, may_split, (axis,))
    return models


def _cost(model: KernelModel) -> float:
    return model.knobs.cost(model.knobs.best)


def _tests_equality(stage: Stage) -> bool:
    tests = (item for item in walk(stage.value) if isinstance(item, Compare))
    return any(test.left.dtype is not INDEX for test in tests)
