"""Translation validation: proves that a tree's stages compute what its program's stages do.

    the program = before (rewrite 1) after = before (rewrite 2) after = the tree's stages

Each `=` allows only that unused stages go. Each rewrite is undone by its witness, and compared.
Here a stage runs whole before the next starts, and each of its points runs any of its variants.

A rewrite may leave an element with no value, but never with another one. That is enough, because
`rules` proves that the tree reads no element before it is written.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial, reduce
from itertools import product
from textwrap import shorten

from tcsched.bounds.accesses import stage_reads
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
from tcsched.expr.nodes import Buffer, Cast, Checked, Expr, Load, Node, Var, memo
from tcsched.expr.stage import Axis, Program, Stage
from tcsched.expr.traverse import loads, replace_buffers, rewrite, substitute, walk
from tcsched.expr.tree import Item, Leaf, Loop, Tree
from tcsched.verify.domains import CACHED, domain_of
from tcsched.verify.structure import definition, malformed_stage
from tcsched.verify.values import (
    PathCondition,
    any_case,
    between,
    holds_exactly,
    without_exact_casts,
)
from tcsched.verify.violation import Violation, Violations


def wrong_rewrite(reason: str, example: str = "") -> Violation:
    return Violation("rewrite", None, None, None, f"{reason}.", example)


def changes(program: Program, before: Stages, after: Stages) -> Violations:
    """For steps that record no witness: they may drop variants, and stages that nothing needs."""
    if gone := before.keys() - after.keys():
        needed = set(program.outputs)
        written = {variants[0].target for variants in after.values()} | needed
        for name in reversed([*before]):
            if name not in gone:
                needed.update(*map(_sources, after[name]))
            elif before[name][0].target in needed & written:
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
        self.added = [name for name in self.after if name not in self.before]
        self.changed = _changed(self.before, self.after)

    def violations(self) -> Violations:
        for name in dict.fromkeys([*self.added, *(stage.name for stage in self.changed)]):
            yield from malformed_stage(self.after[name], frozenset(self.sizes))
        match self.witness:
            case CopyOf(copy):
                yield from self._copy(copy)
            case InlinedFrom(stages):
                yield from self._inlined(stages)
            case LocalOf(local, tensor):
                yield from self._local(local, tensor)
            case PartsOf(stage, points):
                yield from self._parts(stage, points)

    def _is_new(self, tensor: Buffer) -> Violations:
        targets = (variants[0].target for variants in self.before.values())
        if any(
            x.name == tensor.name for x in (*self.program.inputs, *self.program.outputs, *targets)
        ):
            yield wrong_rewrite(f"{tensor.name} is not a new tensor")

    def _copy(self, tensor: Buffer) -> Violations:
        """Inlining the copy must give the old stages."""
        yield from self._is_new(tensor)
        yield from _same_order(self.before, _without(self.after, self.added))
        new = [stage for name in self.added for stage in self.after[name]]
        if [stage.target for stage in new] != [tensor] or not _is_whole(new[0]):
            yield wrong_rewrite(f"{tensor.name} is not assigned whole by one new stage")
        copy, is_plain = new[0], _is_plain_copy(new[0])
        if not is_plain:
            yield from self._in_bounds(copy)
        readers = _using(self.after, tensor)
        for stage in dict.fromkeys([*self.changed, *(x for x in readers if x.name != copy.name)]):
            undone, olds = _inline(stage, copy), self.before[stage.name]
            yield from _is_current(self.after, copy, undone)
            if is_plain and undone in olds:
                continue
            undone = without_exact_casts(undone)
            normal = [without_exact_casts(old) for old in olds]
            if is_plain and undone in normal:
                continue
            known = PathCondition.of(stage, self.assumptions)
            for old, other in zip(olds, normal, strict=True):
                if definition(other) == definition(undone) and known.equal_terms(
                    other.value, undone.value, stage.reducer
                ):
                    yield from self._in_bounds(stage, old)
                    break
            else:
                lost = [x for x in _sources(copy) if not holds_exactly(tensor.dtype, x.dtype)]
                cause = f"{tensor.name} does not hold what it replaces"
                if lost and is_plain:
                    cause = (
                        f"{tensor.name} is {tensor.dtype}, and {lost[0].name} is {lost[0].dtype}"
                    )
                yield _differs(undone, olds, cause)

    def _in_bounds(self, stage: Stage, old: Stage | None = None) -> Violations:
        """Each read must be safe, unless `old` made it in the same cases."""
        known, made = PathCondition.of(stage, self.assumptions), stage_reads(old) if old else {}
        for tensor, reads in stage_reads(stage).items():
            for read, cases in reads.items():
                if cases == (earlier := made.get(tensor, {}).get(read, ())):
                    continue
                safe = between(read.indices, [(arith.ZERO, extent) for extent in tensor.shape])
                if any(type(item) is Checked for item in walk(read)):
                    safe = arith.FALSE  # it might raise an error that the program does not
                if not known.implies(any_case(cases), any_case(((safe,), *earlier))):
                    yield wrong_rewrite(f"{stage.name} may read {read} outside {tensor.name}")

    def _inlined(self, stages: Sequence[Stage]) -> Violations:
        """Inlining the tensor in the old stages must give the new ones."""
        tensor, names = stages[0].target, [stage.name for stage in stages]
        writers = [name for name, (first, *_) in self.before.items() if first.target == tensor]
        if writers != names or any(stage not in self.before[stage.name] for stage in stages):
            yield wrong_rewrite(f"the stages that were inlined are not those of {tensor.name}")
        if tensor in self.program.outputs:
            yield wrong_rewrite(f"the output {tensor.name} would not be stored")
        yield from _same_order(_without(self.before, names), self.after)
        if (formula := _formula(stages)) is None:
            yield wrong_rewrite(f"the stages of {tensor.name} are not one formula")
            return
        order = [*self.before]
        for stage in self.changed:
            olds = self.before[stage.name]
            if (old := next((x for x in olds if _inline(x, formula) == stage), None)) is None:
                expected = [_inline(olds[0], formula)]
                yield _differs(stage, expected, f"that is not the formula of {tensor.name}")
                return
            if order.index(stage.name) < order.index(names[-1]):
                yield wrong_rewrite(f"{stage.name} reads {tensor.name} before its last stage")
            yield from _is_current(self.before, formula, stage)
            for read, cases in () if _is_whole(formula) else stage_reads(old)[tensor].items():
                inside = between(read.indices, [(arith.ZERO, extent) for extent in tensor.shape])
                premise = arith.all_of([any_case(cases), inside])
                if not self._assigns(formula, read.indices, old, premise):
                    yield wrong_rewrite(f"{stage.name} reads {read}, which may have no formula")

    def _assigns(self, stage: Stage, element: Sequence[Expr], user: Stage, case: Expr) -> bool:
        """Whether `stage` assigns the element at each point of `user` at which `case` holds."""
        values = _binding(stage.indices, element)
        tests = [substitute(test, values) for test in stage.condition]
        inside = arith.all_of([between(element, stage.box or ()), *tests])
        return PathCondition.of(user, self.assumptions).implies(case, inside)

    def _local(self, local: Buffer, tensor: Buffer) -> Violations:
        """Renaming must give the old stages, and each must use a tensor that is up to date.

        A new stage either repeats the one before it in `local`, or copies `local` to `tensor`.
        """
        yield from self._is_new(local)
        if (local.dtype, local.shape) != (tensor.dtype, tensor.shape):
            yield wrong_rewrite(f"{local.name} does not have the type and shape of {tensor.name}")
        yield from _same_order(self.before, _without(self.after, self.added))
        undo = partial(replace_buffers, buffers={local: tensor})
        for stage in self.changed:
            if undo(stage) not in (olds := self.before[stage.name]):
                yield _differs(undo(stage), olds, f"{local.name} is to stand in for {tensor.name}")
        is_empty = True  # whether nothing has written `local` yet
        stale: Buffer | None = None
        missed: list[Stage] = []  # the writes that the stale tensor lacks
        for previous, (name, variants) in zip(
            [None, *self.after], self.after.items(), strict=False
        ):
            stage = variants[0]
            if name in self.before:
                if is_empty:  # with no values, it has no wrong ones
                    stale, missed = None, []
                is_empty &= stage.target != local
                if stale and any(stale in _sources(x) or stale == x.target for x in variants):
                    reason = (
                        f"{name} would use {stale.name}, which lacks what {missed[0].name} wrote"
                    )
                    yield wrong_rewrite(reason)
                if stage.target in (local, tensor):
                    stale, missed = local if stage.target == tensor else tensor, [*missed, stage]
                continue
            if stage.target != stale or (stale == local and [x.name for x in missed] != [previous]):
                yield wrong_rewrite(f"the new stage {name} is out of place")
            for variant in variants:
                if stale == tensor:
                    yield from self._write_back(variant, local, missed)
                    continue
                olds = self.before[missed[0].name]
                if tensor in _sources(variant) or not _is_among(undo(variant), olds):
                    yield _differs(variant, olds, f"it is to repeat {previous} in {local.name}")
            stale, missed, is_empty = None, [], False
        if stale == tensor and tensor in self.program.outputs:
            yield wrong_rewrite(f"the output {tensor.name} lacks what {missed[0].name} wrote")

    def _write_back(self, stage: Stage, local: Buffer, writers: Sequence[Stage]) -> Violations:
        box = stage.box
        if stage.reducer or stage.value != Load(local, stage.indices) or box != writers[0].box:
            yield wrong_rewrite(f"{stage.name} does not copy {local.name} to {stage.target.name}")
        for writer in () if _is_whole(stage) else writers:
            if not self._assigns(stage, writer.indices, writer, arith.TRUE):
                yield wrong_rewrite(f"{stage.name} leaves out elements that {writer.name} writes")

    def _parts(self, name: str, points: Sequence[tuple[str, tuple[Expr, ...]]]) -> Violations:
        """Each part must fold the old terms at its points. `term_tree` is for their coverage."""
        if not _names_parts(self.before, self.after, PartsOf(name, tuple(points))):
            yield wrong_rewrite(f"the parts of {name} do not fit a reduction's stages and axes")
        whole = self.before[name][0]
        finals, partials = [], []  # the stages that fold into the target, and the others
        for part, point in points:
            fold, dims = self.after[part][0], list(range(len(whole.indices)))
            if fold.target == whole.target:
                finals.append(part)
            else:
                yield from self._is_new(fold.target)
                users = _using(self.after, fold.target)
                start, total = users[0], users[-1]
                if tuple(users[1:-1]) != self.after[part]:
                    yield wrong_rewrite(f"{fold.target.name} is not started, folded and combined")
                yield from _combination(whole, start, fold, total)
                dims = [loads(total)[0].indices.index(index) for index in total.indices]
                finals.append(total.name)
                partials += [start.name, part]
                for variant in self.after[part]:
                    yield from _is_current(self.after, variant, total)
            values = _binding([axis.var for axis in whole.axes], point)
            indices = [*fold.indices]
            for dim, index in zip(dims, whole.indices, strict=True):
                indices[dim] = substitute(index, values)
            model = replace(fold, indices=tuple(indices), reducer=whole.reducer)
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


def _names_parts(before: Stages, after: Stages, witness: PartsOf) -> bool:
    whole = before.get(witness.stage, [None])[0]
    return bool(whole and whole.reducer) and all(
        part in after
        and len(point) == len(before[witness.stage][0].axes)
        and (part == witness.stage or part not in before)
        for part, point in witness.points
    )


@lru_cache(maxsize=CACHED)
def term_tree(program: Program, rewrite: Rewrite) -> Tree | None:
    """A reduction with its parts as its loops. It is right if they take each term exactly once."""
    witness = rewrite.witness
    if type(witness) is not PartsOf or not _names_parts(rewrite.before, rewrite.after, witness):
        return None
    whole = rewrite.before[witness.stage][0]
    total = Buffer(whole.target.name, whole.target.dtype, ())
    terms = replace(whole, target=total, indices=(), value=arith.const(0, total.dtype))
    body = []
    for name, point in witness.points:
        part = rewrite.after[name][0]
        shifts = {axis.var: arith.add(axis.var, axis.start) for axis in part.axes}
        shifted = [tuple(substitute(x, shifts) for x in xs) for xs in (point, part.condition)]
        item: Item = Leaf(terms, *shifted)
        for axis in reversed(part.axes):
            item = Loop(axis.var, axis.extent, (item,))
        body.append(item)
    sizes, assumptions, _ = specification(program)
    return Tree(Derivation(program), (), (total,), sizes, assumptions, (terms.name,), tuple(body))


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
    expected = replace(total, target=target, reducer=whole.reducer)
    expected = replace(expected, value=arith.cast(target.dtype, Load(parts, element)))
    if total != expected:
        yield _differs(total, [expected], f"it is to combine {parts.name}")
    box = replace(total, indices=element).box
    if box is None or total.is_scatter or len(element) != len(total.axes):
        yield wrong_rewrite(f"{total.name} does not take each element of {parts.name} once")
    spans: dict[Expr, object] = {axis.var: (axis.start, axis.stop) for axis in fold.axes}
    conditions = {substitute(test, _binding(element, fold.indices)) for test in total.condition}
    covers = start.box == box and conditions <= set(fold.condition)
    for var, span, index, extent in zip(element, box or (), fold.indices, parts.shape, strict=True):
        if var not in total.indices:
            covers &= span == (arith.ZERO, extent) == spans.get(index)
            continue
        dim = total.indices.index(var)
        written = whole.box[dim] if whole.box else None
        covers &= extent == target.shape[dim] and span in ((arith.ZERO, extent), written)
    if not covers:
        yield wrong_rewrite(f"{start.name}, {fold.name} and {total.name} cover different elements")


def _formula(stages: Sequence[Stage]) -> Stage | None:
    """A tensor's first stage, with the value that its last stage leaves in an element."""
    result = stages[0]
    if result.reducer or result.target in _sources(result) or result.is_scatter:
        return None
    for stage in stages[1:]:
        if stage.condition or stage.box != result.box:
            return None
        renamed = substitute(stage.value, _binding(stage.indices, result.indices))
        value = _inline(replace(stage, value=renamed), result).value
        if stage.reducer:
            if (points := _unrolled(stage.reduction_axes)) is None:
                return None
            terms = [substitute(value, point) for point in points]
            is_sum = stage.reducer == "+" and value.dtype.is_float  # 0.0 + -0.0 is not -0.0
            if not terms or is_sum or result.value != arith.neutral(stage.reducer, value.dtype):
                terms.insert(0, result.value)
            value = reduce(partial(arith.binary, stage.reducer), terms)
        result = replace(result, value=value)
    return result


def _unrolled(axes: Sequence[Axis]) -> Iterator[dict[Var, Expr]] | None:
    """Every point of the axes, if their number is a constant."""
    counts = [arith.constant(axis.extent) for axis in axes]
    if any(count is not None and count <= 0 for count in counts):
        return iter(())
    if None in counts:
        return None
    steps = [[(x.var, arith.add(x.start, n)) for n in range(int(x.extent))] for x in axes]
    return map(dict, product(*steps))


def _inline(stage: Stage, formula: Stage) -> Stage:
    @cache
    def value_at(read: Load) -> Expr:
        return substitute(formula.value, _binding(formula.indices, read.indices))

    def rule(item: Node) -> Node:
        return value_at(item) if type(item) is Load and item.buffer == formula.target else item

    return rewrite(stage, rule)


def _is_current(stages: Stages, early: Stage, late: Stage) -> Violations:
    """What `early` reads must be unchanged when `late`, which may hold its formula, runs."""
    order, sources = [*stages], _sources(early)
    first, last = order.index(early.name), order.index(late.name)
    if last < first:
        yield wrong_rewrite(f"{late.name} reads {early.target.name} before it is written")
    writers = [stages[name][0] for name in order[first + 1 : last]]
    own = [read for read in loads(late) if read.buffer == late.target]
    if any(late.is_scatter or late.reduction_axes or x.indices != late.indices for x in own):
        writers.append(late)  # one of its points may read what another has written
    for writer in writers:
        if writer.target in sources:
            yield wrong_rewrite(
                f"{early.target.name} is made from {writer.target.name}, which {writer.name} "
                f"overwrites before {late.name} has finished"
            )


@memo
def _sources(stage: Stage) -> frozenset[Buffer]:
    return frozenset(read.buffer for read in loads(stage))


def _using(stages: Stages, tensor: Buffer) -> list[Stage]:
    variants = (stage for some in stages.values() for stage in some)
    return [stage for stage in variants if tensor in _sources(stage) or stage.target == tensor]


def _is_whole(stage: Stage) -> bool:
    return not stage.is_scatter and not stage.reducer and domain_of(stage).by_element().is_whole


def _is_plain_copy(stage: Stage) -> bool:
    """Whether a subscript of the copy is in bounds just when it would be in the original."""
    value = stage.value
    while isinstance(value, Cast):
        value = value.value
    is_same = isinstance(value, Load) and value.buffer.shape == stage.target.shape
    return is_same and value.children()[1:] == stage.indices


def _is_among(stage: Stage, others: Iterable[Stage]) -> bool:
    return any(definition(x) == definition(stage) and x.value == stage.value for x in others)


def _binding(variables: Iterable[Expr], values: Iterable[Expr]) -> dict[Var, Expr]:
    return {x: value for x, value in zip(variables, values, strict=True) if isinstance(x, Var)}


def _changed(before: Stages, after: Stages) -> list[Stage]:
    """The new variants of old stages."""
    names = (name for name, variants in after.items() if before.get(name, variants) != variants)
    return [stage for name in names for stage in after[name] if stage not in before[name]]


def _without(names: Iterable[str], left_out: Collection[str]) -> list[str]:
    return [name for name in names if name not in left_out]


def _same_order(expected: Iterable[str], found: Iterable[str]) -> Violations:
    if (old := [*expected]) != (new := [*found]):
        yield wrong_rewrite(f"the stages would be {', '.join(new)} in place of {', '.join(old)}")


def _differs(stage: Stage, expected: Sequence[Stage], cause: str) -> Violation:
    def text(x: Stage) -> str:
        ranges = [f"{axis.var} in {axis.start}:{axis.stop}" for axis in x.axes]
        where = ", ".join([*ranges, *map(str, x.condition)])
        statement = f"{Load(x.target, x.indices)} {x.reducer or ''}= {x.value}"
        return shorten(f"{statement} where {where}" if where else statement, 400)

    example = f"it is `{text(stage)}` in place of `{text(expected[0])}`."
    return wrong_rewrite(f"{stage.name} would compute something else: {cause}", example)
