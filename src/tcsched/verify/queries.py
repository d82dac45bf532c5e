"""The questions that make up a proof. Each returns its counterexamples as a system, or None.

The answers are cached. `facts` is what every call guarantees of the sizes.
"""

from __future__ import annotations

from collections.abc import Iterable

from tcsched.bounds.effort import metered, spend
from tcsched.bounds.linear import (
    FIRST,
    SECOND,
    Form,
    Formula,
    all_hold,
    combine,
    equal,
    form_of,
    less,
    named,
    nonnegative,
    variable,
    within,
)
from tcsched.bounds.project import Image, project
from tcsched.bounds.system import System, uncovered
from tcsched.expr.nodes import Expr, Var
from tcsched.expr.traverse import substitute
from tcsched.expr.tree import Storage
from tcsched.support.memo import bounded_cache
from tcsched.verify.domains import (
    CACHED,
    AccessRelation,
    IterationDomain,
    StageDomain,
    elements,
    iterations,
    points_of,
    ranges,
)

_QUESTION = 50  # the work of putting one together
Ring = tuple[int, int, Expr]  # dimension, direction and extent


@bounded_cache(256)
def facts_of(assumptions: tuple[Expr, ...]) -> System:
    return System().given(all_hold(assumptions, {}, loose=True))


def _same(a: Iterable[Form], b: Iterable[Form]) -> Formula:
    return tuple(clause for x, y in zip(a, b, strict=True) for clause in equal(x, y))


@metered
def out_of_domain(facts: System, points: AccessRelation, domain: StageDomain) -> System | None:
    """The iterations in which a leaf runs something that is not a point of its stage."""
    system, point = elements(points)
    values = dict(zip(domain.scope, points.indices, strict=True))
    condition = [substitute(test, values) for test in domain.condition]
    inside = ranges(domain, point) + all_hold(condition, points.domain.scope())
    return uncovered(system.meet(facts), [inside])


def _box(storage: Storage, domain: IterationDomain, element: Iterable[Form]) -> Formula:
    scope = domain.scope()
    formula: Formula = ()
    for dim, form in enumerate(element):
        if storage.ring is None or dim != storage.ring[0]:
            origin = form_of(storage.origin[dim], scope)
            stop = combine([(origin, 1), (form_of(storage.extent[dim], scope), 1)])
            formula += within(form, origin, stop)
    return formula


@metered
def out_of_storage(facts: System, relation: AccessRelation, storage: Storage) -> System | None:
    """The iterations in which an access lies outside its storage."""
    system, element = elements(relation)
    return uncovered(system.meet(facts), [_box(storage, relation.domain, element)])


@metered
def image(points: AccessRelation, depth: int) -> Image:
    """The points that a leaf runs in one iteration of its outer `depth` loops."""
    scope = points.domain.scope(depth)
    forms = [form_of(index, scope) for index in points.indices]
    axes = [variable(StageDomain.axis_name(place)) for place in range(len(forms))]
    return project(iterations(points.domain, depth) + _same(axes, forms))


@metered
def _image_system(points: AccessRelation, depth: int) -> System:
    return System().given(image(points, depth).formula)


@metered
def overlap(facts: System, a: AccessRelation, b: AccessRelation, depth: int) -> bool:
    """Whether two leaves run one point in one iteration of their outer `depth` loops."""
    spend(_QUESTION)
    return _image_system(a, depth).meet(_image_system(b, depth)).meet(facts).possible


@metered
def uncovered_points(
    facts: System,
    domain: StageDomain,
    leaves: tuple[AccessRelation, ...],
    outer: IterationDomain,
    storage: Storage | None,
) -> System | None:
    """The points that write to `storage`, but that no leaf runs in an iteration of `outer`."""
    system, known, element = points_of(domain)
    if storage is not None:
        system = system.given(iterations(outer) + known + _box(storage, outer, element))
    covers = [image(points, len(outer.loops)).formula for points in leaves]
    return uncovered(system.meet(facts), covers)


@metered
def unmet_reads(
    facts: System,
    domain: StageDomain,
    leaves: tuple[AccessRelation, ...],
    depth: int,
    read: AccessRelation,
) -> System | None:
    """The points that `read` needs, and that no leaf runs in its iteration of `depth` loops."""
    system, known, written = points_of(domain)
    reading, element = elements(read)
    needed = system.meet(reading).meet(facts).given(known + _same(written, element))
    return uncovered(needed, [image(points, depth).formula for points in leaves])


@metered
def undefined_reads(
    facts: System, domains: tuple[StageDomain, ...], read: AccessRelation
) -> System | None:
    """The iterations in which `read` names an element that none of the stages assigns."""
    domains = tuple(domain.by_element() for domain in domains)
    if any(domain.is_whole for domain in domains):
        return None
    system, element = elements(read)
    covers = []
    for domain in domains:
        names = tuple(map(variable, domain.scope.values()))
        system = system.given(_same(names, element))
        covers.append(ranges(domain, names) + all_hold(domain.condition, domain.scope))
    return uncovered(system.meet(facts), covers)


@bounded_cache(CACHED)
def _same_element(
    facts: System, a: AccessRelation, b: AccessRelation, shared: int, ring: Ring | None
) -> System:
    (first, here), (second, there) = elements(a), elements(b, shared)
    system = first.meet(second).meet(facts)
    for dim, (x, y) in enumerate(zip(here, there, strict=True)):
        if ring is not None and dim == ring[0]:
            ahead = combine([(y, ring[1]), (x, -ring[1]), (form_of(ring[2], {}), -1)])
            system = system.given(nonnegative(ahead))
        else:
            system = system.given(equal(x, y))
    return system


@bounded_cache(CACHED)
def _ordered(var: Var, gap: int) -> Formula:
    first, second = variable(named(FIRST, var)), variable(named(SECOND, var))
    if gap == 0:
        return equal(first, second)
    return less(first, second) if gap > 0 else less(second, first)


@metered
def dependence(
    facts: System,
    a: AccessRelation,
    b: AccessRelation,
    shared: int,
    level: int,
    gap: int,
    ring: Ring | None = None,
) -> System | None:
    """Iterations in which `a` and `b` access one element, or b's is a whole `ring` ahead of a's.

    They agree on the outer `level` loops, of which the first `shared` have one name for both. In
    the next loop, b's iteration is later if `gap` is 1, earlier if it is -1, and any if it is 0.
    """
    spend(_QUESTION)
    loops = a.domain.loops
    formula = tuple(clause for var in loops[shared:level] for clause in _ordered(var, 0))
    if gap:
        formula += _ordered(loops[level], gap)
    system = _same_element(facts, a, b, shared, ring).given(formula)
    return system if system.possible else None
