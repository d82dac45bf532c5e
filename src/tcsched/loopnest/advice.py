"""The way out of a step that the verifier refused. A call is proposed only if it is accepted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

from tcsched.expr.tree import Tree, leaves
from tcsched.loopnest.edit import Refusal
from tcsched.loopnest.history import Trail, take
from tcsched.loopnest.proof import Disproved
from tcsched.loopnest.schedule import Step

_MAX_TRIALS = 4

# Where the loop stands among the arguments, for the steps that may fit another loop of the nest.
_LOOP_ARGUMENT = {
    "parallel": 0,
    "vectorize": 0,
    "compute_at": 1,
    "store_at": 1,
    "fuse_consumer": 1,
    "cache_read": 1,
    "cache_write": 1,
}
_GENERAL = {
    "race": "keep that loop serial, or use a loop whose iterations write different elements.",
    "vector": "keep that loop serial, or use a loop whose iterations write different elements.",
    "ring": "leave out store_at, or store the tensor at a loop further in.",
    "effort": "use fewer levels of fuse and split on one loop.",
    "unsupported": "take this step before fusing loops whose extents are symbolic.",
}


def way_out(start: Tree, trail: Trail, step: Step, refusal: Refusal) -> str:
    if not isinstance(refusal, Disproved):
        return ""
    kind = refusal.violation.kind
    if kind == "effort":
        return _GENERAL[kind]

    def works(steps: Sequence[Step]) -> bool:
        longer = trail
        try:
            for other in steps:
                longer = take(start, longer, other)
        except Refusal:
            return False
        return True

    others = islice(_at_other_loops(trail[-1][1] if trail else start, step), _MAX_TRIALS)
    fixes = [f"use {other}" for other in islice((x for x in others if works([x])), 1)]
    if step.name in ("parallel", "vectorize") and works(
        [first := Step("rfactor", step.args), step]
    ):
        fixes.append(f"call {first} first to get private partial results")
    if fixes:
        return ", or ".join(fixes) + "."
    return _GENERAL.get(kind, "leave this step out, or change the loops around it first.")


def _at_other_loops(tree: Tree, step: Step) -> Iterator[Step]:
    """The step at the other loops of its nest: those around it first, from the inside out."""
    at = _LOOP_ARGUMENT.get(step.name, len(step.args))
    if at >= len(step.args):
        return
    loop, found = step.args[at], dict[str, None]()
    for path, _ in leaves(tree.body):
        names = [outer.name for outer in path]
        if loop in names:
            depth = names.index(loop)
            found |= dict.fromkeys([*reversed(names[:depth]), *names[depth + 1 :]])
    for name in found:
        yield Step(step.name, (*step.args[:at], name, *step.args[at + 1 :]), step.options)
