"""A tree in polyhedral form: the iteration domain of each leaf, and its access relations."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tcsched.bounds.accesses import ALWAYS, Cases, stage_reads
from tcsched.bounds.linear import (
    FIRST,
    POINT,
    SECOND,
    Form,
    Formula,
    Scope,
    all_hold,
    either,
    form_of,
    formula_of,
    named,
    subscripts_of,
    variable,
    within,
)
from tcsched.bounds.system import System
from tcsched.expr.arith import ZERO
from tcsched.expr.nodes import Buffer, Expr, Node, Var, node
from tcsched.expr.stage import Axis, Stage
from tcsched.expr.traverse import substitute
from tcsched.expr.tree import Item, Leaf, Loop, Path, Storage, Tree
from tcsched.support.memo import bounded_cache

CACHED = 4096


@node
class IterationDomain(Node):
    """The loops and the guard of a leaf, without the loops' kinds, so that proofs are reused."""

    loops: tuple[Var, ...]
    extents: tuple[Expr, ...]
    guard: tuple[Expr, ...]

    def scope(self, shared: int | None = None) -> Scope:
        """The solver's names for the loops. Past `shared` loops, they name a second iteration."""
        first = self.loops[:shared]
        return _scope(first, self.loops[len(first) :])


@node
class AccessRelation(Node):
    """Maps each iteration in which one of `cases` holds to the element that it accesses.

    Without a `shape`, it maps each iteration to the point of the stage that it runs.
    """

    domain: IterationDomain
    indices: tuple[Expr, ...]
    shape: tuple[Expr, ...] | None = None
    clipped: bool = False  # the proof may use that a stage stays inside the shape
    cases: Cases = ALWAYS


@node
class StageDomain(Node):
    """The points of a stage, and the element that each writes."""

    axes: tuple[Axis, ...]
    condition: tuple[Expr, ...]
    indices: tuple[Expr, ...]
    shape: tuple[Expr, ...]

    @staticmethod
    def axis_name(place: int) -> str:
        return f"{POINT}{place}"

    @property
    def scope(self) -> Scope:
        return {axis.var: self.axis_name(place) for place, axis in enumerate(self.axes)}

    @property
    def is_whole(self) -> bool:
        """Whether the axes span the shape, with no condition."""
        spans = [(axis.start, axis.stop) for axis in self.axes]
        return not self.condition and spans == [(ZERO, extent) for extent in self.shape]

    def by_element(self) -> StageDomain:
        """The points of a stage that has no reducer, with the axes in the order of the indices."""
        axes: dict[Expr, Axis] = {axis.var: axis for axis in self.axes}
        return replace(self, axes=tuple(axes[index] for index in self.indices))


def domain_of(stage: Stage) -> StageDomain:
    return StageDomain(stage.axes, stage.condition, stage.indices, stage.target.shape)


class PlacedLeaf(NamedTuple):
    """A leaf. `position` is its index at each depth; `rank` is its stage's in `order`."""

    leaf: Leaf
    path: Path
    position: tuple[int, ...]
    rank: int
    points: AccessRelation


class Use(NamedTuple):
    """An access of a leaf. Its `verb` is "reads", "writes" or, for a fold, "updates"."""

    place: PlacedLeaf
    relation: AccessRelation
    verb: str


@dataclass
class Instance:
    """Memory for `buffer`: one instance for each iteration of the loops in `path`."""

    buffer: Buffer
    storage: Storage | None = None
    path: Path = ()
    uses: list[Use] = field(default_factory=list)


def collect_accesses(tree: Tree) -> tuple[list[PlacedLeaf], list[Instance]]:
    """The leaves in the order of the text, and all storage but that of the inputs."""
    ranks = {name: rank for rank, name in enumerate(tree.order)}
    inputs = set(tree.inputs)
    whole = {buffer: Instance(buffer) for buffer in tree.outputs}
    places: list[PlacedLeaf] = []
    stored_locally: list[Instance] = []

    def visit(
        items: Iterable[Item],
        storages: Iterable[Storage],
        path: Path,
        position: tuple[int, ...],
        local: dict[Buffer, Instance],
    ) -> None:
        for storage in storages:
            stored_locally.append(Instance(storage.buffer, storage, path))
            local = local | {storage.buffer: stored_locally[-1]}
        for count, item in enumerate(items):
            if isinstance(item, Loop):
                visit(item.body, item.storages, (*path, item), (*position, count), local)
                continue
            loops, extents = tuple([p.var for p in path]), tuple([p.extent for p in path])
            points = _points(item.point, loops, extents, item.guard)
            places.append(
                PlacedLeaf(item, path, (*position, count), ranks[item.stage.name], points)
            )
            for buffer in dict.fromkeys([*stage_reads(item.stage), item.stage.target]):
                if buffer not in inputs:
                    instance = local.get(buffer) or whole.setdefault(buffer, Instance(buffer))
                    relations = _relations(item.stage, points, buffer)
                    instance.uses += [
                        Use(places[-1], relation, verb) for relation, verb in relations
                    ]

    visit(tree.body, tree.storages, (), (), {})
    return places, [*stored_locally, *whole.values()]


@bounded_cache(CACHED)
def _points(
    point: tuple[Expr, ...],
    loops: tuple[Var, ...],
    extents: tuple[Expr, ...],
    guard: tuple[Expr, ...],
) -> AccessRelation:
    return AccessRelation(IterationDomain(loops, extents, guard), point)


@bounded_cache(CACHED)
def _relations(
    stage: Stage, points: AccessRelation, buffer: Buffer
) -> list[tuple[AccessRelation, str]]:
    values = dict(zip([axis.var for axis in stage.axes], points.indices, strict=True))

    def bind(exprs: Iterable[Expr]) -> tuple[Expr, ...]:
        return tuple([substitute(expr, values) for expr in exprs])

    relations = [
        (
            AccessRelation(
                points.domain, bind(load.indices), buffer.shape, True, tuple(map(bind, cases))
            ),
            "reads",
        )
        for load, cases in stage_reads(stage).get(buffer, {}).items()
    ]
    if buffer == stage.target:
        # Only the check of a call's sizes keeps a symbolic range inside a declared extent.
        spans = zip(stage.box or (), buffer.shape, strict=False)
        clipped = any(stop != end and (stop.variables or end.variables) for (_, stop), end in spans)
        write = AccessRelation(points.domain, bind(stage.indices), buffer.shape, clipped)
        relations.append((write, "updates" if stage.reducer else "writes"))
    return relations


def _scope(first: Iterable[Var], second: Iterable[Var]) -> Scope:
    return {var: named(FIRST, var) for var in first} | {var: named(SECOND, var) for var in second}


@bounded_cache(CACHED)
def _test(condition: Expr, first: frozenset[Var], second: frozenset[Var]) -> Formula:
    return formula_of(condition, _scope(first, second))


@bounded_cache(CACHED)
def _loop(var: Var, extent: Expr, first: frozenset[Var], second: frozenset[Var]) -> Formula:
    scope = _scope(first, second)
    return within(variable(scope[var]), Form(()), form_of(extent, scope))


@bounded_cache(CACHED)
def iterations(domain: IterationDomain, shared: int | None = None) -> Formula:
    """The constraints of a domain. Leaves share most loops, so those of each loop are cached."""
    first = frozenset(domain.loops[:shared])
    second = frozenset(domain.loops) - first
    formula: Formula = ()
    for var, extent in zip(domain.loops, domain.extents, strict=True):
        used = extent.variables | var.variables
        formula += _loop(var, extent, first & used, second & used)
    for test in domain.guard:
        formula += _test(test, first & test.variables, second & test.variables)
    return formula


@bounded_cache(CACHED)
def _system(domain: IterationDomain, shared: int | None) -> System:
    return System().given(iterations(domain, shared))


@bounded_cache(CACHED)
def elements(
    relation: AccessRelation, shared: int | None = None
) -> tuple[System, tuple[Form, ...]]:
    """When an access happens, and the element that it names."""
    scope, system = relation.domain.scope(shared), _system(relation.domain, shared)
    if relation.shape is None:
        return system, tuple([form_of(index, scope) for index in relation.indices])
    level = FIRST if shared is None else SECOND
    forms, known = subscripts_of(relation.indices, relation.shape, scope, level, relation.clipped)
    taken = either(all_hold(case, scope, loose=True) for case in relation.cases)
    return system.given(known + taken), forms


def ranges(domain: StageDomain, point: Iterable[Form]) -> Formula:
    """That `point` lies within the ranges of the axes."""
    return tuple(
        clause
        for axis, form in zip(domain.axes, point, strict=True)
        for clause in within(form, form_of(axis.start, {}), form_of(axis.stop, {}))
    )


@bounded_cache(CACHED)
def points_of(domain: StageDomain) -> tuple[System, Formula, tuple[Form, ...]]:
    """A stage's points, the bounds on the element that a point writes, and that element."""
    scope = domain.scope
    inside = ranges(domain, map(variable, scope.values())) + all_hold(domain.condition, scope)
    forms, known = subscripts_of(domain.indices, domain.shape, scope, POINT, False)
    return System().given(inside), known, forms
