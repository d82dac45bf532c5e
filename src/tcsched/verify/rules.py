"""Dependence analysis: proves that the loops compute what the tree's stages do, one by one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import combinations

from tcsched.bounds.linear import Scope, form_of
from tcsched.bounds.system import System
from tcsched.expr.nodes import Buffer, Var
from tcsched.expr.stage import Stage, short_name
from tcsched.expr.stmt import GPU_AXES
from tcsched.expr.tree import Loop, Tree
from tcsched.verify import queries
from tcsched.verify.domains import (
    Instance,
    IterationDomain,
    PlacedLeaf,
    Use,
    collect_accesses,
    domain_of,
    elements,
    points_of,
)
from tcsched.verify.violation import Example, Violation, Violations, value_of

CONCURRENT = ("parallel", "vector", *GPU_AXES)


def _common_depth(a: PlacedLeaf, b: PlacedLeaf) -> int:
    """How many loops enclose both leaves."""
    for depth, (x, y) in enumerate(zip(a.position, b.position, strict=False)):
        if x != y:
            return depth
    return len(a.path)


def _label(stage: Stage) -> str:
    return f"the initialization of {stage.parent}" if stage.is_init else stage.name


def _who(use: Use) -> str:
    return _label(use.place.leaf.stage)


def _violation(kind: str, loop: Loop | None, stage: Stage, tensor: str, *text: str) -> Violation:
    return Violation(kind, loop.name if loop else None, stage.name, tensor, *text)


class LoopProof:
    """The checks of one tree, in which the sizes `fixed` are already constants."""

    def __init__(self, tree: Tree, fixed: Mapping[Var, int]) -> None:
        self.tree, self.fixed = tree, fixed
        self.facts = queries.facts_of(tree.assumptions)
        self.places, self.instances = collect_accesses(tree)
        self.writers: dict[Buffer, dict[int, Stage]] = {}
        for place in sorted(self.places, key=lambda place: place.rank):
            stage = place.leaf.stage
            self.writers.setdefault(stage.target, {}).setdefault(place.rank, stage)

    def violations(self) -> Violations:
        for place in self.places:
            yield from self._domain(place)
        rules = self._once, self._in_storage, self._coverage, self._defined, self._dependences
        for rule in (*rules, self._ring):
            for instance in self.instances:
                yield from rule(instance)

    def _example(self, found: System, *scopes: Scope) -> Example:
        return Example(found, self.facts, self.tree.sizes, self.fixed, scopes)

    def _domain(self, place: PlacedLeaf) -> Violations:
        stage, scope = place.leaf.stage, place.points.domain.scope
        if found := queries.out_of_domain(self.facts, place.points, domain_of(stage)):
            example = self._example(found, scope())
            values = [value_of(form, example.model) for form in elements(place.points)[1]]
            point = ", ".join(
                f"{short_name(axis.var)}={value}"
                for axis, value in zip(stage.axes, values, strict=True)
            )
            text = f"{_label(stage)} runs the point ({point}){example.at(scope())}"
            reason = f"{_label(stage)} would run outside its ranges."
            tensor = stage.target.name
            yield _violation("domain", None, stage, tensor, reason, example.sentence(text))

    def _once(self, instance: Instance) -> Violations:
        depth = len(instance.path)
        for places in _leaves_by_rank(instance).values():
            cases = [
                (a, b, depth, 0)
                for a, b in combinations(places, 2)
                if queries.overlap(self.facts, a.points, b.points, depth)
            ]
            for place in places:
                if not queries.image(place.points, depth).unique:
                    cases += [(place, place, level, 1) for level in range(depth, len(place.path))]
            for a, b, level, gap in cases:
                if found := queries.dependence(self.facts, a.points, b.points, depth, level, gap):
                    yield self._repeated(instance, a, b, found)

    def _repeated(
        self, instance: Instance, a: PlacedLeaf, b: PlacedLeaf, found: System
    ) -> Violation:
        stage, tensor = a.leaf.stage, instance.buffer.name
        first, second = a.points.domain.scope(), b.points.domain.scope(len(instance.path))
        example = self._example(found, first, second)
        differing = (
            loop
            for loop in a.path[: _common_depth(a, b)]
            if example.model.get(first[loop.var], 0) != example.model.get(second[loop.var], 0)
        )
        if stage.reducer:
            point = example.element("", elements(a.points)[1]).strip("[]")
            work = f"folds in its point ({point})"
        else:
            write = next(u for u in instance.uses if u.place is a and u.verb != "reads")
            work = f"computes {example.element(tensor, elements(write.relation)[1])}"
        text = f"{_label(stage)} {work}{example.at(first)} and again{example.at(second)}"
        reason = f"{_label(stage)} would run twice for one element of the same storage."
        loop = next(differing, None)
        return _violation("once", loop, stage, tensor, reason, example.sentence(text))

    def _in_storage(self, instance: Instance) -> Violations:
        storage, tensor = instance.storage, instance.buffer.name
        if storage is None:
            return
        for use in instance.uses:
            if found := queries.out_of_storage(self.facts, use.relation, storage):
                scope = use.relation.domain.scope()
                example = self._example(found, scope)
                spans = []
                for dim, ends in enumerate(zip(storage.origin, storage.extent, strict=True)):
                    start, count = (value_of(form_of(end, scope), example.model) for end in ends)
                    slides = storage.ring is not None and storage.ring[0] == dim
                    spans.append(":" if slides else f"{start}:{start + count}")
                text = (
                    f"{_who(use)} {use.verb} {example.element(tensor, elements(use.relation)[1])}"
                    f"{example.at(scope)}, but only {tensor}[{', '.join(spans)}] is stored"
                )
                reason = f"the storage of {tensor} does not hold all that {_who(use)} {use.verb}."
                stage = use.place.leaf.stage
                loop = instance.path[-1] if instance.path else None
                yield _violation("storage", loop, stage, tensor, reason, example.sentence(text))

    def _coverage(self, instance: Instance) -> Violations:
        path, storage, tensor = instance.path, instance.storage, instance.buffer.name
        outer = IterationDomain(
            tuple(loop.var for loop in path), tuple(loop.extent for loop in path), ()
        )
        is_result = storage is None and instance.buffer in self.tree.outputs
        reads = [use for use in instance.uses if use.verb != "writes"]
        last_read = max((use.place.rank for use in reads), default=-1)
        by_rank = _leaves_by_rank(instance)
        for rank, stage in self.writers.get(instance.buffer, {}).items():
            if rank >= last_read and not is_result:
                break
            domain = domain_of(stage)
            leaves = tuple(place.points for place in by_rank.get(rank, ()))
            # Most stages fill their storage, and then no read needs a question of its own.
            found = queries.uncovered_points(self.facts, domain, leaves, outer, storage)
            if found is None:
                continue
            if is_result:
                example = self._example(found, domain.scope)
                if stage.reducer:
                    text = f"{_label(stage)} never runs{example.at(domain.scope)}"
                else:
                    text = f"{example.element(tensor, points_of(domain)[2])} is never written"
                    text += "" if stage.name == tensor else f" by {_label(stage)}"
                reason = f"part of the output {tensor} would not be computed."
                yield _violation("coverage", None, stage, tensor, reason, example.sentence(text))
            for use in reads:
                if use.place.rank > rank and (
                    found := queries.unmet_reads(
                        self.facts, domain, leaves, len(path), use.relation
                    )
                ):
                    yield self._unmet_read(instance, stage, use, found)

    def _unmet_read(self, instance: Instance, stage: Stage, use: Use, found: System) -> Violation:
        scope, axes, tensor = (
            use.relation.domain.scope(),
            domain_of(stage).scope,
            instance.buffer.name,
        )
        example = self._example(found, scope, axes)
        loop = instance.path[-1] if instance.path else None
        text = (
            f"{_who(use)} {use.verb} {example.element(tensor, elements(use.relation)[1])}"
            f"{example.at(scope)}, but {_label(stage)} "
            + (f"does not run{example.at(axes)}" if stage.reducer else "does not write it")
            + (f" in that iteration of {loop.name}" if loop else "")
        )
        reason = f"{_who(use)} needs elements of {tensor} that would not be computed in full there."
        return _violation("coverage", loop, stage, tensor, reason, example.sentence(text))

    def _defined(self, instance: Instance) -> Violations:
        """A step that rewrites stages must leave no temporary to be read before it has a value."""
        if instance.buffer in self.tree.outputs:
            return
        stages, tensor = self.writers.get(instance.buffer, {}), instance.buffer.name
        for use in instance.uses:
            if use.verb == "writes":
                continue
            earlier = (s for rank, s in stages.items() if rank < use.place.rank and not s.reducer)
            if found := queries.undefined_reads(
                self.facts, tuple(map(domain_of, earlier)), use.relation
            ):
                scope = use.relation.domain.scope()
                example = self._example(found, scope)
                element = example.element(tensor, elements(use.relation)[1])
                text = example.sentence(f"{_who(use)} {use.verb} {element}{example.at(scope)}")
                reason = f"{_who(use)} needs elements of {tensor} that nothing writes before it."
                yield _violation("coverage", None, use.place.leaf.stage, tensor, reason, text)

    def _dependences(self, instance: Instance) -> Violations:
        depth = len(instance.path)
        for a, b in _conflicting_pairs(instance):
            common = _common_depth(a.place, b.place)
            if a.place.rank != b.place.rank:
                early, late = (a, b) if a.place.rank < b.place.rank else (b, a)
                cases = [(level, -1) for level in range(depth, common)]
                cases += [(common, 0)] if late is a else []
                for level, gap in cases:
                    pair = (early.relation, late.relation)
                    if found := queries.dependence(self.facts, *pair, depth, level, gap):
                        yield self._reversed(instance, early, late, level if gap else None, found)
            folds = a.place.rank == b.place.rank and a.verb == b.verb == "updates"
            for level in range(depth, common):
                loop = a.place.path[level]
                if loop.kind in CONCURRENT and not (folds and _combines(loop, a, b)):
                    for gap in (1,) if a is b else (1, -1):
                        pair = (a.relation, b.relation)
                        if found := queries.dependence(self.facts, *pair, depth, level, gap):
                            yield self._race(instance, a, b, level, found)

    def _reversed(
        self, instance: Instance, early: Use, late: Use, level: int | None, found: System
    ) -> Violation:
        tensor = instance.buffer.name
        first, second = (
            early.relation.domain.scope(),
            late.relation.domain.scope(len(instance.path)),
        )
        example = self._example(found, second, first)
        text = (
            f"{_who(late)} {late.verb} {example.element(tensor, elements(early.relation)[1])}"
            f"{example.at(second)}, before {_who(early)} {early.verb} it{example.at(first)}"
        )
        action = {"reads": "read", "writes": "overwrite", "updates": "update"}[late.verb]
        reason = f"{_who(late)} would {action} elements of {tensor} before {_who(early)} "
        reason += f"{early.verb} them."
        loop = None if level is None else early.place.path[level]
        stage = late.place.leaf.stage
        return _violation("order", loop, stage, tensor, reason, example.sentence(text))

    def _race(self, instance: Instance, a: Use, b: Use, level: int, found: System) -> Violation:
        tensor, loop = instance.buffer.name, a.place.path[level]
        first, second = a.relation.domain.scope(), b.relation.domain.scope(len(instance.path))
        example = self._example(found, first, second)
        element = example.element(tensor, elements(a.relation)[1])
        one, other = (example.values({loop.var: scope[loop.var]}) for scope in (first, second))
        if a.verb == b.verb and a.place.rank == b.place.rank:
            action = a.verb.removesuffix("s")
            text = f"iterations {one} and {other} both {action} {element}"
            reason = f"its iterations {action} the same element of {tensor}"
        else:
            text = f"{_who(a)} {a.verb} {element} at {one}, and {_who(b)} {b.verb} it at {other}"
            reason = f"one of its iterations uses an element of {tensor} that another writes"
        if loop.kind != "vector":
            kind, reason = "race", f"{reason}, so threads would race."
        else:
            kind, reason = "vector", f"{reason}, so they cannot be lanes of one vector."
        stage = (b if a.verb == "reads" else a).place.leaf.stage
        return _violation(kind, loop, stage, tensor, reason, example.sentence(text))

    def _ring(self, instance: Instance) -> Violations:
        storage, depth = instance.storage, len(instance.path)
        if storage is None or storage.ring is None:
            return
        ring = (*storage.ring, storage.extent[storage.ring[0]])
        writes = [use for use in instance.uses if use.verb != "reads"]
        for use, write in ((use, write) for use in instance.uses for write in writes):
            common, path = _common_depth(use.place, write.place), use.place.path
            cases = [(level, -1) for level in range(depth, common)]
            cases += [(common, 0)] if write.place.position <= use.place.position else []
            cases += [(n, 1) for n in range(depth, common) if path[n].kind in CONCURRENT]
            for level, gap in cases:
                pair = (use.relation, write.relation)
                if found := queries.dependence(self.facts, *pair, depth, level, gap, ring):
                    yield self._overwritten(
                        instance, use, write, path[level] if gap else None, found
                    )

    def _overwritten(
        self, instance: Instance, use: Use, write: Use, loop: Loop | None, found: System
    ) -> Violation:
        tensor, depth = instance.buffer.name, len(instance.path)
        first, second = use.relation.domain.scope(), write.relation.domain.scope(depth)
        example = self._example(found, first, second)
        text = (
            f"{_who(use)} {use.verb} {example.element(tensor, elements(use.relation)[1])}"
            f"{example.at(first)}, but the window may have moved past it when {_who(write)} "
            f"{write.verb} {example.element(tensor, elements(write.relation, depth)[1])}"
            f"{example.at(second)}"
        )
        reason = f"the sliding window of {tensor} would drop an element that is still in use."
        stage = write.place.leaf.stage
        return _violation("ring", loop, stage, tensor, reason, example.sentence(text))


def _combines(loop: Loop, a: Use, b: Use) -> bool:
    """Whether the emitters combine what a concurrent loop's iterations fold into one element."""
    if loop.kind in GPU_AXES:
        return a.place.leaf.contends(loop.var) and b.place.leaf.contends(loop.var)
    return loop.kind == "vector"


def _leaves_by_rank(instance: Instance) -> dict[int, list[PlacedLeaf]]:
    """The leaves of each stage that writes to the storage."""
    found: dict[int, list[PlacedLeaf]] = {}
    for use in instance.uses:
        if use.verb != "reads":
            found.setdefault(use.place.rank, []).append(use.place)
    return found


def _conflicting_pairs(instance: Instance) -> Iterator[tuple[Use, Use]]:
    """Pairs of accesses, not both reads, that might run out of order. Each is in textual order."""
    depth, uses = len(instance.path), instance.uses
    start, latest = 0, -1  # the first access of the current nest, and the highest rank before it
    for count, b in enumerate(uses):
        if b.place.position[depth] != uses[start].place.position[depth]:
            latest = max(latest, *[use.place.rank for use in uses[start:count]])
            start = count
        for a in uses[0 if latest > b.place.rank else start : count + 1]:
            if a.verb != "reads" or b.verb != "reads":
                yield a, b
