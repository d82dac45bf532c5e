"""The primitive that replaces a tensor with its formula."""

from __future__ import annotations

from dataclasses import replace

from tcsched.bounds.accesses import ALWAYS, guarded_loads
from tcsched.expr import arith
from tcsched.expr.nodes import Checked, Expr, Load, Node, Var
from tcsched.expr.stage import Stage
from tcsched.expr.traverse import excess, loads, rewrite, substitute
from tcsched.expr.tree import Leaf, Path, Tree, leaves
from tcsched.loopnest import edit
from tcsched.loopnest.edit import Refusal
from tcsched.loopnest.summary import reading, writing


def compute_inline(tree: Tree, producer: str) -> Tree:
    """Replaces each read of `producer` with its formula, so that it is never stored."""
    stage = _formula(tree, producer)
    program = edit.stages_of(tree)
    sources = {load.buffer for load in loads(stage.value)}

    def expanded(item: Node) -> Node:
        if isinstance(item, Load) and item.buffer == stage.target:
            return _value_at(stage, item)
        return item

    def inlined(_: Path, leaf: Leaf) -> Leaf | None:
        old = leaf.stage
        if old.target == stage.target:
            return None
        if not edit.reads(leaf, stage.target):
            return leaf
        new = rewrite(old, expanded)
        # Stages are what the verifier trusts, so their meaning is guarded here.
        between = program[tree.order.index(stage.name) : tree.order.index(old.name)]
        changed = [s.target for s in between if s.target in sources]
        own = {load.indices for load in loads(new) if load.buffer == new.target}
        if own and (own != {new.indices} or new.reduction_axes or new.is_scatter):
            changed.append(new.target)
        if changed:
            raise Refusal(
                f"{producer!r} reads {changed[0].name!r}, which is overwritten "
                f"before {old.name!r} has finished."
            )
        if problem := excess(new.value):
            raise Refusal(f"the formula of {old.name!r} then {problem}.", "use compute_at.")
        return replace(leaf, stage=new)

    nests = (*writing(tree.body, stage.target), *reading(tree.body, stage.target))
    body = edit.map_nests(tree.body, nests, lambda nest: edit.map_leaves(nest, inlined))
    return edit.with_body(tree, body)


def _formula(tree: Tree, producer: str) -> Stage:
    """The one stage of a temporary, if it means the same wherever it is read."""
    buffer, stages = edit.find_producer(tree, producer)
    if buffer in tree.outputs:
        raise Refusal(
            f"{producer!r} is an output, so it must be stored.",
            "compute_at gives a reader a local copy of it.",
        )
    if len(stages) > 1 or stages[0].reducer:
        what = "a reduction" if any(s.reducer for s in stages) else "several statements"
        fix = "" if any(s.is_scatter for s in stages) else "use compute_at."
        raise Refusal(f"{producer!r} is {what}, not one formula.", fix)
    readers = [p for p, leaf in leaves(reading(tree.body, buffer)) if edit.reads(leaf, buffer)]
    path, leaf = next(x for x in leaves(writing(tree.body, buffer)) if x[1].stage == stages[0])
    for source in (load.buffer for load in leaf.reads):
        home = [loop.name for loop in path[: edit.owner_depth(path, source)]][-1:]
        if home and not all(any(x.name in home for x in reader) for reader in readers):
            raise Refusal(
                f"{producer!r} reads {source.name!r}, which exists only inside {home[0]!r}.",
                f"leave out the step that put {source.name!r} there.",
            )
    return stages[0]


def _value_at(stage: Stage, read: Load) -> Expr:
    """The formula at the subscripts of `read`. Those that were checked must still be."""
    pairs = zip(stage.indices, read.indices, strict=True)
    value = substitute(stage.value, {var: index for var, index in pairs if isinstance(var, Var)})
    if lost := _checks(read) - _checks(value):
        raise Refusal(
            f"a subscript of {min(check.tensor for check in lost)!r} would no longer be checked.",
            "use compute_at.",
        )
    return value


def _checks(expr: Expr) -> set[Checked]:
    """The checks that `expr` always makes, and that no simplification takes out."""
    return {
        atom
        for load, cases in guarded_loads([expr]).items()
        if cases == ALWAYS
        for index in load.indices
        for atom in arith.terms_of(index)[0]
        if isinstance(atom, Checked)
    }
