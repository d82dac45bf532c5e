"""Reverse-mode differentiation of a program, one statement at a time from the last.

before:  T(i) = exp(X(i))    Y +=! T(i) * W(i)
after:   T(i) = exp(X(i))    T_grad(i) = Y_grad * W(i)    X_grad(i) = T_grad(i) * T(i)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tcsched.autodiff import nan_guards, reductions
from tcsched.autodiff.accumulate import accumulate
from tcsched.autodiff.chain import (
    Guarded,
    TooLargeError,
    or_zero,
    pull_back,
    varying,
    within_limits,
)
from tcsched.autodiff.contributions import Contribution
from tcsched.autodiff.versions import Version, dense, recompute, versions_of
from tcsched.autodiff.writer import ProgramWriter, covers, labels_of, point, whole
from tcsched.autodiff.zeros import Risk, weakened, with_weak_borders
from tcsched.errors import ArgumentError
from tcsched.expr import arith
from tcsched.expr.arith import TRUE
from tcsched.expr.nodes import Buffer, Expr, Load
from tcsched.expr.reducers import IDEMPOTENT
from tcsched.expr.stage import Program, Stage
from tcsched.expr.traverse import loads


@dataclass(frozen=True)
class Backward:
    """A program with one output for each input whose gradient is wanted.

    It takes only what it reads. `sources` gives the position of each of its inputs in the list
    of the forward inputs, then the forward outputs, then the gradients of those outputs.
    """

    program: Program
    sources: tuple[int, ...]


def differentiate(
    program: Program, wanted: Sequence[int], seeded: Sequence[int] | None = None
) -> Backward:
    """The gradients of the inputs at the positions `wanted`, given those of the outputs at the
    positions `seeded` (all the float ones by default). Temporaries are computed again."""
    inputs = [program.inputs[position] for position in wanted]
    for buffer in inputs:
        if not buffer.dtype.is_float:
            raise ArgumentError(f"{buffer.name!r} has no gradient, since it is {buffer.dtype}")
    tensors = [*program.inputs, *program.outputs, *[stage.target for stage in program.stages]]
    writer = ProgramWriter([*[b.name for b in tensors], *[var.name for var in program.sizes]])
    results = [_gradient_buffer(buffer, writer) for buffer in inputs]
    seeds = [_gradient_buffer(buffer, writer) for buffer in program.outputs]
    plain = versions_of(with_weak_borders(program), writer)
    versions = [v for one in plain for v in reductions.with_repeatable_terms(one, writer)]
    outputs = [dense(buffer) for buffer in program.outputs]

    sweep = _Sweep(writer, inputs, program.inputs)
    for version in versions:
        sweep.forward(version)
    for position in range(len(outputs)) if seeded is None else seeded:
        sweep.seed(outputs[position], seeds[position])
    for version in reversed(versions):
        sweep.backward(version)
    for buffer, result in zip(inputs, results, strict=True):
        sweep.finish(buffer, result)

    # The result of a maximum must be compared with the very terms that it came from.
    again = {
        version.buffer
        for version in versions
        if version.reducer
        and version.reducer.op in IDEMPOTENT
        and any(x.buffer not in program.inputs for s in version.stages for x in loads(s.value))
    }
    offered = [*program.inputs, *outputs, *seeds]
    stages = writer.needed(results, set(offered) - again)
    read = {load.buffer for stage in stages for load in loads(stage)} - again
    sources = tuple([position for position, buffer in enumerate(offered) if buffer in read])
    taken = tuple([offered[position] for position in sources])
    return Backward(Program(taken, tuple(results), stages), sources)


def _gradient_buffer(buffer: Buffer, writer: ProgramWriter) -> Buffer:
    return writer.buffer(f"{buffer.name}_grad", buffer.dtype, buffer.shape)


class _Sweep:
    """Collects the contributions to the cotangent of each tensor that depends on `inputs`."""

    def __init__(
        self, writer: ProgramWriter, inputs: Sequence[Buffer], given: Sequence[Buffer]
    ) -> None:
        self._writer, self._given = writer, frozenset(given)
        self._cotangents: dict[Buffer, list[Contribution]] = {buffer: [] for buffer in inputs}
        # Tensors whose every element is used. In the others, a zero cotangent may mean "unused".
        self._used: set[Buffer] = set()
        self._risks: dict[Buffer, Risk] = {}

    def forward(self, version: Version) -> None:
        recompute(version, self._writer)
        if any(varying(stage.value, self._cotangents) for stage in version.stages):
            self._cotangents[version.buffer] = []

    def seed(self, output: Buffer, gradient: Buffer) -> None:
        if output in self._cotangents:
            axes = whole(output)
            value = arith.cast(output.dtype.widened, Load(gradient, point(axes)))
            term = Contribution.over(axes, point(axes), value, TRUE, gradient)
            self._cotangents[output].append(term)
            self._used.add(output)

    def backward(self, version: Version) -> None:
        buffer, writer = version.buffer, self._writer
        if not (terms := self._cotangents.get(buffer)):
            return
        total = writer.buffer(f"{buffer.name}_grad", buffer.dtype.widened, buffer.shape)
        gradient = accumulate(total, terms, writer)
        seeds = reductions.stage_seeds(version, gradient, writer, buffer in self._used)
        for stage, seed in zip(version.stages, seeds, strict=True):
            is_stored = stage.reducer is None and stage is version.stages[-1]
            result = Load(buffer, stage.indices) if is_stored else stage.value
            try:
                self._pull_back(stage, result, seed)
            except TooLargeError as problem:
                place = f" in line {stage.line}" if stage.line else ""
                raise ArgumentError(
                    f"cannot derive the gradient of statement {stage.name!r}{place}: its "
                    f"derivative {problem}; split the statement, or write the gradient as a def "
                    "and pass backward="
                ) from None

    def _pull_back(self, stage: Stage, result: Expr, seed: Guarded) -> None:
        read = loads(seed[0])[0]
        all_used = stage.target in self._used
        try:
            found = self._terms(stage, result, seed, self._writer)
        except TooLargeError:  # strong zeros and limits at poles must not get a statement refused
            found = self._terms(replace(stage, value=weakened(stage.value)), result, seed, None)
        for load, (value, guard), risk in found:
            self._risks[load.buffer] = max(risk, self._risks.get(load.buffer, risk))
            term = Contribution.over(stage.axes, load.indices, value, guard, read.buffer)
            self._cotangents[load.buffer].append(term)
            reads = Stage("", load.buffer, stage.axes, load.indices, load)
            if all_used and guard == TRUE and covers(reads):
                self._used.add(load.buffer)

    def _terms(
        self, stage: Stage, result: Expr, seed: Guarded, formulas: ProgramWriter | None
    ) -> list[tuple[Load, Guarded, Risk]]:
        seed_risk, terms = self._risks.get(stage.target, Risk.NONE), []
        all_used = stage.target in self._used
        found = pull_back(stage.value, result, seed, seed_risk, self._cotangents, formulas)
        for load, (value, guard), risk in found:
            site = nan_guards.ReadSite(stage, load, loads(seed[0])[0], risk, all_used)
            value = nan_guards.guarded(site, value, self._given)
            within_limits(or_zero(value, guard))
            terms.append((load, (value, guard), risk))
        return terms

    def finish(self, buffer: Buffer, result: Buffer) -> None:
        terms, writer, total = self._cotangents[buffer], self._writer, result
        if result.dtype.is_short_float:
            total = writer.buffer(f"{result.name}_float", result.dtype.widened, result.shape)
        gradient = accumulate(total, terms, writer)
        if gradient != result:
            axes = whole(result, labels_of(terms[0].indices) if terms else ())
            value = arith.cast(result.dtype, Load(gradient, point(axes)))
            writer.write(result, axes, point(axes), value)
