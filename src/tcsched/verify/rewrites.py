"""Translation validation: proves that a tree's stages compute what its program's stages do.

    the program = before (rewrite 1) after = before (rewrite 2) after = the tree's stages

Each `=` allows only that unused stages go. Each rewrite is undone by its witness, and compared.
Here a stage runs whole before the next starts, and each of its points runs any of its clones.

A rewrite may leave an element with no value, but never with another one. That is enough, because
`rules` proves that the tree reads no element before it is written.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product, zip_longest
from textwrap import shorten

from tcsched.bounds.accesses import in_bounds, stage_reads
from tcsched.expr import arith
from tcsched.expr.derivation import (
    CopyOf,
    Derivation,
    InlinedFrom,
    LocalOf,
    PartsOf,
    Rewrite,
    Stages,
    simplified,
    specification,
)
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Cast, Expr, Load, Node, memo
from tcsched.expr.stage import Program, Stage
from tcsched.expr.traverse import inline, instantiate, loads, replace_buffers, rewrite, substitute
from tcsched.expr.tree import Item, Leaf, Loop, Tree
from tcsched.support.memo import bounded_cache
from tcsched.verify.domains import CACHED
from tcsched.verify.structure import definition, is_recurrence, malformed_stage
from tcsched.verify.values import (
    PathCondition,
    between,
    holds_exactly,
    without_exact_casts,
)
from tcsched.verify.violation import Violation, Violations


def wrong_rewrite(reason: str, example: str = "", stage: str | None = None) -> Violation:
    return Violation("rewrite", None, stage, None, f"{reason}.", example)


def changes(program: Program, before: Stages, after: Stages) -> Violations:
    """For steps that record no witness: they may drop clones, and stages that nothing needs."""
    if before is after:
        return
    if gone := before.keys() - after.keys():
        needed = set(program.outputs)
        # A tensor that nothing writes has no values, rather than wrong ones.
        written = needed | {clones[0].target for clones in after.values()}
        for name, (stage, *_) in reversed([*before.items()]):
            if name not in gone:
                needed.update(*map(_sources, after[name]))
            elif stage.target in needed and stage.target in written:
                yield wrong_rewrite(f"{name} is gone, but its result is needed")
    yield from _same_order(_without(before, gone), after)
    for stage in _changed(before, after):
        yield _differs(stage, before[stage.name], "no step accounts for it")


class RewriteProof:
    """The checks of one rewrite. Each assumes that those before it passed."""

    def __init__(self, program: Program, rewrite: Rewrite) -> None:
        self.program, self.witness = program, rewrite.witness
        self.before, self.after = rewrite.before, rewrite.after
        self.sizes, self.assumptions, _ = specification(program)
        self.added = _without(self.after, self.before)
        self.changed = _changed(self.before, self.after)

    def violations(self) -> Violations:
        for name in dict.fromkeys([*self.added, *(stage.name for stage in self.changed)]):
            yield from malformed_stage(self.after[name], frozenset(self.sizes))
        match self.witness:
            case CopyOf(copy):
                yield from self._copy(copy)
            case InlinedFrom(tensor, stages):
                yield from self._inlined(tensor, stages)
            case LocalOf(local, tensor):
                yield from self._local(local, tensor)
            case PartsOf() as parts:
                yield from self._parts(parts)

    def _is_new(self, tensor: Buffer) -> Violations:
        targets = [clones[0].target for clones in self.before.values()]
        if tensor.name in [x.name for x in (*self.program.inputs, *self.program.outputs, *targets)]:
            yield wrong_rewrite(f"{tensor.name} is not a new tensor")
        for stage in _using(self.before, tensor):
            yield wrong_rewrite(f"{stage.name} reads {tensor.name}, which nothing writes")

    def _copy(self, tensor: Buffer) -> Violations:
        """Inlining the copy must give the old stages."""
        yield from self._is_new(tensor)
        yield from _same_order(self.before, _without(self.after, self.added))
        new = [stage for name in self.added for stage in self.after[name]]
        if [stage.target for stage in new] != [tensor] or not _is_whole(copy := new[0]):
            yield wrong_rewrite(f"{tensor.name} is not assigned whole by one new stage")
        if copy.value.dtype is not tensor.dtype:
            yield wrong_rewrite(f"{tensor.name} is {tensor.dtype}, and its formula is not")
        if (source := _plain_source(copy)) is None:
            yield from self._safe(copy, stage_reads(copy))
        elif not holds_exactly(tensor.dtype, source.dtype):
            yield wrong_rewrite(
                f"{tensor.name} is {tensor.dtype}, which loses bits of {source.dtype}"
            )
        for stage in dict.fromkeys([*self.changed, *_using(self.after, tensor)]):
            if stage is copy:
                continue
            undone, olds = _undo_copy(stage, copy), self.before[stage.name]
            yield from _is_current(self.after, copy, undone)
            if source and undone in olds:
                continue
            undone, olds = without_exact_casts(undone), tuple(map(without_exact_casts, olds))
            if source and undone in olds:
                continue
            known = PathCondition.of(stage, self.assumptions)
            if (old := next((x for x in olds if known.equal_stages(x, undone)), None)) is None:
                yield _differs(undone, olds, f"{tensor.name} does not hold what it replaces")
            yield from self._safe(undone, stage_reads(undone), old)
            yield from self._safe(stage, [tensor])

    def _safe(
        self, stage: Stage, tensors: Iterable[Buffer], old: Stage | None = None
    ) -> Violations:
        """Each read of the tensors must be in bounds, or be one that `old` made there too."""
        known = PathCondition.of(stage, self.assumptions)
        for tensor in tensors:
            made = stage_reads(old).get(tensor, {}) if old else {}
            for read, cases in stage_reads(stage).get(tensor, {}).items():
                for branch in () if cases == made.get(read) else known.where(cases):
                    if branch.holds(inside := in_bounds(read)):
                        continue
                    earlier = [case for x in made if branch.equal(x, read) for case in made[x]]
                    if not branch.holds(*earlier, inside):
                        yield wrong_rewrite(f"{stage.name} may read {read} outside {tensor.name}")

    def _inlined(self, tensor: Buffer, stages: Sequence[Stage]) -> Violations:
        """Inlining the tensor in the old stages must give the new ones."""
        names = [name for name, (x, *_) in self.before.items() if x.target.name == tensor.name]
        are_own = (x.target == tensor and x in self.before[x.name] for x in stages)
        if [x.name for x in stages] != names or not all(are_own):
            yield wrong_rewrite(f"the stages that were inlined are not those of {tensor.name}")
        if tensor in self.program.outputs:
            yield wrong_rewrite(f"the output {tensor.name} would not be stored")
        yield from _same_order(_without(self.before, names), self.after)
        if not stages or (formula := _formula(stages)) is None:
            yield wrong_rewrite(f"the stages of {tensor.name} are not one formula")
            return
        element = Load(tensor, formula.indices)
        for stage in self.changed:
            olds = {inline(old, element, formula.value): old for old in self.before[stage.name]}
            if stage not in olds:
                yield _differs(stage, [*olds], f"that is not the formula of {tensor.name}")
            yield from _is_current(self.before, formula, stage, names[-1])
            reads = {} if _is_whole(formula) else stage_reads(olds[stage])[tensor]
            for read, cases in reads.items():
                known = PathCondition.of(stage, self.assumptions)
                premise = tuple((*case, *in_bounds(read)) for case in cases)
                if not all(x.holds(_assigns(formula, read.indices)) for x in known.where(premise)):
                    yield wrong_rewrite(f"{stage.name} reads {read}, which may have no formula")

    def _local(self, local: Buffer, tensor: Buffer) -> Violations:
        """Renaming must give the old stages, and the new ones must keep the two tensors alike."""
        yield from self._is_new(local)
        if (local.dtype, local.shape) != (tensor.dtype, tensor.shape):
            yield wrong_rewrite(f"{local.name} does not have the type and shape of {tensor.name}")
        yield from _same_order(self.before, _without(self.after, self.added))
        for stage in self.changed:
            olds = [replace_buffers(old, {tensor: local}) for old in self.before[stage.name]]
            if stage not in olds:
                yield _differs(stage, olds, f"it may only use {local.name} for {tensor.name}")
        ranks = {name: rank for rank, name in enumerate(self.after)}
        users = _using(self.after, local)
        if not users:
            yield wrong_rewrite(f"nothing uses {local.name}")
        first, last = ranks[users[0].name], ranks[users[-1].name]
        others = [x for x in _using(self.after, tensor) if ranks[x.name] < last]
        if self.added == [users[-1].name] and users[-1].target == tensor:
            yield from self._written_back(
                local, users, [x for x in others if ranks[x.name] >= first]
            )
            return
        # Otherwise each write of the tensor, up to the last use of `local`, is repeated in it.
        order = [*self.after]
        repeats = {order[ranks[x.name] + 1]: x for x in others if x.target == tensor}
        if [*repeats] != self.added or any(x.target == local for x in self.changed):
            yield wrong_rewrite(f"{local.name} does not follow each write of {tensor.name}")
        for name, old in repeats.items():
            olds = [replace_buffers(x, {tensor: local}) for x in self.before[old.name]]
            for stage in self.after[name]:
                if (definition(stage), stage.value) not in [(definition(x), x.value) for x in olds]:
                    yield _differs(stage, olds, f"it is to repeat {old.name}")

    def _written_back(self, local: Buffer, users: list[Stage], stale: list[Stage]) -> Violations:
        """The last user of `local` must copy out all that the others wrote."""
        out, writers = users[-1], [stage for stage in users if stage.target == local]
        for stage in stale:
            yield wrong_rewrite(f"{stage.name} uses {out.target.name} while {local.name} holds it")
        is_copy = not (out.reducer or out.is_scatter) and out.value == Load(local, out.indices)
        if not is_copy or self.after[out.name] != (out,) or out.box not in [x.box for x in writers]:
            yield wrong_rewrite(f"{out.name} does not copy {local.name} to {out.target.name}")
        for stage in () if _is_whole(out) else writers:
            if not PathCondition.of(stage, self.assumptions).holds(_assigns(out, stage.indices)):
                yield wrong_rewrite(f"{out.name} leaves out elements that {stage.name} writes")

    def _parts(self, witness: PartsOf) -> Violations:
        """Each part must fold the old terms at its points. `term_tree` is for their coverage."""
        name, points = witness
        if (whole := _reduction(witness, self.before, self.after)) is None:
            yield wrong_rewrite(f"the parts of {name} do not fit a reduction's stages and axes")
            return
        finals: list[str] = []  # the stages that fold into the target
        partials: list[str] = []
        for part, point in points:
            fold = total = self.after[part][0]
            values = dict(zip([axis.var for axis in whole.axes], point, strict=True))
            indices = tuple(substitute(index, values) for index in whole.indices)
            if fold.target != whole.target:
                yield from self._is_new(fold.target)
                users = _using(self.after, fold.target)
                start, total = users[0], users[-1]
                if tuple(users[1:-1]) != self.after[part]:
                    yield wrong_rewrite(f"{fold.target.name} is not started, folded and combined")
                yield from _combination(whole, start, fold, total)
                for stage in self.after[part]:
                    yield from _is_current(self.after, stage, total)
                written = dict(zip(total.indices, indices, strict=True))
                indices = tuple(map(written.get, loads(total)[0].indices, fold.indices))
                partials += [start.name, part]
            finals.append(total.name)
            model = replace(fold, indices=indices, reducer=whole.reducer)
            terms = [substitute(old.value, values) for old in self.before[name]]
            olds = [replace(model, value=arith.cast(fold.target.dtype, term)) for term in terms]
            for stage in self.after[part]:
                simpler = (simplified(old, Facts(self.assumptions)) for old in olds)
                if stage not in olds and stage not in simpler:
                    yield _differs(stage, olds, f"those are not the terms of {name}")
        order = [x for old in self.before for x in (finals if old == name else [old])]
        yield from _same_order(order, _without(self.after, partials))
        for stage in self.changed:
            if stage.name != name:
                yield _differs(stage, self.before[stage.name], f"it is no part of {name}")


def _reduction(witness: PartsOf, before: Stages, after: Stages) -> Stage | None:
    """The stage that was cut into parts, if the witness names stages and axes that exist."""
    name, points = witness
    whole = before[name][0] if name in before else None
    fits = (
        points
        and whole
        and whole.reducer
        and all(len(point) == len(whole.axes) for _, point in points)
    )
    are_new = all(part in after and (part == name or part not in before) for part, _ in points)
    return whole if fits and are_new else None


@bounded_cache(CACHED)
def term_tree(program: Program, rewrite: Rewrite) -> Tree | None:
    """A reduction with its parts as its loops. It is right if they take each term exactly once."""
    witness, after = rewrite.witness, rewrite.after
    if type(witness) is not PartsOf or not (whole := _reduction(witness, rewrite.before, after)):
        return None
    total = Buffer(whole.target.name, whole.target.dtype, ())
    terms = replace(whole, target=total, indices=(), value=arith.const(0, total.dtype))
    body = []
    for name, point in witness.points:
        part = after[name][0]
        shifts = {axis.var: arith.add(axis.var, axis.start) for axis in part.axes}
        shifted = [tuple(substitute(x, shifts) for x in xs) for xs in (point, part.condition)]
        item: Item = Leaf(terms, *shifted)
        for axis in reversed(part.axes):
            item = Loop(axis.var, axis.extent, (item,))
        body.append(item)
    sizes, assumptions, _ = specification(program)
    return Tree(Derivation(program), (), (total,), sizes, assumptions, (terms.name,), tuple(body))


def is_needed(program: Program, stages: Stages, tensor: str) -> bool:
    """Whether a tensor is an output, or some stage reads it."""
    read = (_sources(stage) for clones in stages.values() for stage in clones)
    return any(x.name == tensor for some in (program.outputs, *read) for x in some)


def _combination(whole: Stage, start: Stage, fold: Stage, total: Stage) -> Violations:
    """`total` must fold each of the partial results, which `fold` makes from `start`, once."""
    parts, target = fold.target, whole.target
    is_wider = target.dtype.is_float and holds_exactly(parts.dtype, target.dtype)
    if parts.dtype is not target.dtype and not is_wider:
        yield wrong_rewrite(f"{parts.name} is {parts.dtype}, and {target.name} is {target.dtype}")
    neutral = arith.neutral(whole.reducer or "", parts.dtype)
    if start.target != parts or start.reducer or start.value != neutral:
        yield wrong_rewrite(f"{parts.name} does not start from the neutral element, {neutral}")
    element = next((read.indices for read in loads(total)), ())
    value = arith.cast(target.dtype, Load(parts, element))
    if total != (expected := replace(total, target=target, reducer=whole.reducer, value=value)):
        yield _differs(total, [expected], f"it is to combine {parts.name}")
    box = replace(total, indices=element).box
    if box is None or total.is_scatter or len(element) != len(total.axes):
        yield wrong_rewrite(f"{total.name} does not take each element of {parts.name} once")
    spans: dict[Expr, object] = {axis.var: (axis.start, axis.stop) for axis in fold.axes}
    conditions = {instantiate(test, element, fold.indices) for test in total.condition}
    covers = start.box == box and conditions <= set(fold.condition)
    for var, span, index, extent in zip(element, box or (), fold.indices, parts.shape, strict=True):
        if var in total.indices:  # a dimension of the target, and not one of the parts
            written = whole.box[total.indices.index(var)] if whole.box else (arith.ZERO, extent)
            covers &= span == written and extent == target.shape[total.indices.index(var)]
        else:
            covers &= span == (arith.ZERO, extent) == spans.get(index)
    if not covers:
        yield wrong_rewrite(f"{start.name}, {fold.name} and {total.name} cover different elements")


def _formula(stages: Sequence[Stage]) -> Stage | None:
    """A tensor's first stage, with the value that its last stage leaves in an element."""
    result = stages[0]
    if result.reducer or result.is_scatter or result.target in _sources(result):
        return None
    for stage in stages[1:]:
        if stage.condition or stage.box != result.box or is_recurrence(stage):
            return None
        renamed = instantiate(stage.value, stage.indices, result.indices)
        value = inline(renamed, Load(result.target, result.indices), result.value)
        if stage.reducer:
            axes = stage.reduction_axes
            counts = [arith.constant(axis.extent) for axis in axes]
            if None in counts and all(count is None or count > 0 for count in counts):
                return None
            steps = product(*[range(count or 0) for count in counts])
            points = (tuple(map(arith.add, [x.start for x in axes], step)) for step in steps)
            terms = [instantiate(value, tuple(x.var for x in axes), at) for at in points]
            is_sum = stage.reducer == "+" and value.dtype.is_float  # 0.0 + -0.0 is not -0.0
            if not terms or is_sum or result.value != arith.neutral(stage.reducer, value.dtype):
                terms.insert(0, result.value)
            value = reduce(partial(arith.binary, stage.reducer), terms)
        result = replace(result, value=value)
    return result


def _undo_copy(stage: Stage, copy: Stage) -> Stage:
    """Unlike `inline`, rebuilds only what holds a read, since that may change a test's form."""

    def rule(item: Node) -> Node:
        if type(item) is Load and item.buffer == copy.target:
            return instantiate(copy.value, copy.indices, item.indices)
        return item

    return rewrite(stage, rule)


def _is_current(stages: Stages, early: Stage, late: Stage, ready: str = "") -> Violations:
    """What `early` reads must stay as it is until `late`, which uses the result, has finished.

    The result is complete after the stage `ready`, if that is not `early` itself.
    """
    order, name = [*stages], early.target.name
    first, last = order.index(early.name), order.index(late.name)
    if last < order.index(ready or early.name):
        yield wrong_rewrite(f"{late.name} reads {name} before it is complete")
    writers = [stages[other][0] for other in order[first + 1 : last]]
    for writer in writers + [late] * is_recurrence(late):
        if writer.target in _sources(early):
            cause = f"which {writer.name} overwrites before {late.name} has finished"
            yield wrong_rewrite(f"{name} is made from {writer.target.name}, {cause}")


@memo
def _sources(stage: Stage) -> frozenset[Buffer]:
    return frozenset(read.buffer for read in loads(stage))


def _using(stages: Stages, tensor: Buffer) -> list[Stage]:
    clones = (stage for some in stages.values() for stage in some)
    return [stage for stage in clones if tensor in _sources(stage) or stage.target == tensor]


def _assigns(stage: Stage, element: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """The conditions under which a stage that is no scatter assigns an element."""
    tests = (instantiate(test, stage.indices, element) for test in stage.condition)
    return (*between(element, stage.box or ()), *tests)


def _is_whole(stage: Stage) -> bool:
    spans = [(arith.ZERO, extent) for extent in stage.target.shape]
    return stage.box == spans and not stage.reducer and not stage.condition


def _plain_source(copy: Stage) -> Buffer | None:
    """The tensor of its own shape that a stage only converts, so that bounds need no proof."""
    value = copy.value
    while isinstance(value, Cast):
        value = value.value
    is_plain = isinstance(value, Load) and value.indices == copy.indices
    return next((x for x in _sources(copy) if is_plain and x.shape == copy.target.shape), None)


def _changed(before: Stages, after: Stages) -> list[Stage]:
    """The new clones of old stages."""
    names = (name for name, clones in after.items() if before.get(name, clones) != clones)
    return [stage for name in names for stage in after[name] if stage not in before[name]]


def _without(names: Iterable[str], left_out: Collection[str]) -> list[str]:
    return [name for name in names if name not in left_out]


def _same_order(expected: Iterable[str], found: Iterable[str]) -> Violations:
    for old, new in zip_longest(expected, found):
        if old != new:
            yield wrong_rewrite(
                f"the order of the stages has {new or 'nothing'} for {old or 'nothing'}"
            )


def _differs(stage: Stage, expected: Sequence[Stage], cause: str) -> Violation:
    def text(x: Stage) -> str:
        where = [*(f"{a.var} in {a.start}:{a.stop}" for a in x.axes), *map(str, x.condition)]
        statement = f"{Load(x.target, x.indices)} {x.reducer or ''}= {x.value}"
        return shorten(f"{statement} where {', '.join(where)}" if where else statement, 400)

    example = f"it is `{text(stage)}` in place of `{text(expected[0])}`."
    return wrong_rewrite(f"{stage.name} would compute something else: {cause}", example, stage.name)
