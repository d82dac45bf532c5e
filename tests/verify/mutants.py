"""Damages the stages that random rewriting steps give. What the verifier accepts must be right."""

import random
from contextlib import suppress
from dataclasses import replace

import numpy as np

import tcsched as tc
from tcsched.bounds.accesses import stage_reads
from tcsched.expr import arith
from tcsched.expr.derivation import PartsOf
from tcsched.expr.lookup import buffers_of, clones_of
from tcsched.expr.nodes import Binary, Cast, Compare, Const, Expr, Load, Select
from tcsched.expr.traverse import rewrite, substitute, walk
from tcsched.expr.tree import leaves
from tcsched.expr.types import BOOL, FLOAT16, INDEX, DType
from tcsched.loopnest import edit
from tcsched.loopnest.construct import loop_nests
from tcsched.loopnest.nest import state_of
from tcsched.lower.passes import lower
from tcsched.verify.verifier import verify
from tests.loopnest import random_padded
from tests.loopnest.random_programs import draw_case
from tests.loopnest.random_steps import MAX_LEAVES, definition, draw_step, evaluated

CHOICES = ["cache_read", "cache_write", "rfactor", "compute_inline", "compute_at"] * 2
CHOICES += ["split", "split_with_tail", "fuse", "reorder", "fuse_consumer"]


def _other_node(rng, node, tree, stage):
    """Something else of the same type."""
    dtype, axes = node.dtype, [axis.var for axis in stage.axes]
    if dtype is INDEX:
        return rng.choice([arith.add(node, 1), arith.sub(node, 1), arith.ZERO, *axes])
    match node:
        case Load(buffer, indices) if rng.random() < 0.7:
            alike = buffers_of(tree).values()
            alike = [x for x in alike if (x.dtype, x.shape) == (dtype, buffer.shape)]
            return Load(rng.choice(alike or [buffer]), indices)
        case Select(test, then, otherwise):
            return rng.choice([then, otherwise, Select(test, otherwise, then)])
        case Binary(op, left, right):
            others = ["&&", "||"] if op in ("&&", "||") else ["+", "*", "max"]
            return rng.choice([left, right, Binary(rng.choice(others), left, right)])
        case Compare():
            return rng.choice([arith.TRUE, arith.unary("!", node)])
        case Const(value):
            return arith.const(not value if dtype is BOOL else rng.choice([0, 1, 2]), dtype)
        case Cast(_, value) if not dtype.is_short_float:
            narrow = FLOAT16 if value.dtype.is_float else rng.choice([DType.INT8, BOOL])
            return arith.cast(dtype, arith.cast(narrow, value))
    return arith.const(1, dtype)


def _other_stage(rng, stage, tree):
    kind = rng.choice(["node"] * 5 + ["reducer", "range", "condition", "indices", "axes"])
    axes, at = list(stage.axes), rng.randrange(len(stage.axes) or 1)
    if kind == "reducer":
        return replace(stage, reducer=rng.choice([None, "+", "max"]))
    if kind == "range" and axes:
        end = rng.choice(["start", "stop"])
        moved = arith.add(getattr(axes[at], end), rng.choice([1, -1]))
        axes[at] = replace(axes[at], **{end: moved})
        return replace(stage, axes=tuple(axes))
    if kind == "condition" and axes:
        more = (*stage.condition, arith.less(0, axes[at].var))
        return replace(stage, condition=rng.choice([stage.condition[1:], more]))
    if kind == "indices":
        return replace(stage, indices=stage.indices[::-1])
    if kind == "axes":
        return replace(stage, axes=stage.axes[::-1])
    inner = {id(x) for x in walk(stage.value) if type(x) is Load for x in walk(x.buffer)}
    nodes = [x for x in walk(stage.value) if isinstance(x, Expr) and id(x) not in inner]
    old = rng.choice(nodes or [stage.value])
    new = _other_node(rng, old, tree, stage)
    return replace(stage, value=rewrite(stage.value, lambda x: new if x is old else x))


def _with_stages(tree, stages):
    """Plain loops fit any stages, so that only the comparison with the program can refuse."""
    order = tuple(stage.name for stage in stages)
    return replace(tree, order=order, body=loop_nests(stages), storages=())


def _mutant(rng, before, after):
    """`after` with other stages, as if its last step had made them, perhaps with a new witness."""
    witness, old = after.derivation.rewrites[-1].witness, clones_of(before)
    clones = clones_of(after)
    new = [x for name in clones for x in clones[name] if x not in old.get(name, ())]
    victim = rng.choice(new * 5 + [x for some in clones.values() for x in some])
    stages = [victim if victim in some else rng.choice(some) for some in clones.values()]
    at, kind = stages.index(victim), rng.choice(["leaves"] * 2 + ["stage"] * 4 + ["order"] * 3)
    if type(witness) is PartsOf and victim.axes and rng.random() < 0.4:
        # Other terms, and a witness that agrees with them.
        axis = rng.choice(victim.axes)
        last = arith.sub(arith.add(axis.start, axis.stop), 1)
        values = {axis.var: rng.choice([arith.sub(last, axis.var), axis.start])}
        stages[at] = replace(victim, value=substitute(victim.value, values))
        points = [(x, tuple(substitute(i, values) for i in point)) for x, point in witness.points]
        witness = witness._replace(points=tuple(points))
    elif kind == "leaves":
        other = _other_stage(rng, victim, after)
        body = edit.map_stages(after.body, lambda x: other if x == victim else x)
        return edit.witnessed(before, replace(after, body=body), witness)
    elif kind == "stage":
        stages[at] = _other_stage(rng, victim, after)
    else:
        del stages[at]
        writes = [n for n, x in enumerate(stages[:at]) if x.target in stage_reads(victim)]
        if rng.random() < 0.8:  # best just before the last write of something that it reads
            stages.insert(rng.choice([*writes[-1:] * 2, rng.randint(0, len(stages))]), victim)
    return edit.witnessed(before, _with_stages(after, stages), witness)


def _draw(rng, seed):
    if seed % 3:
        case = draw_case(rng)
        return case.text, case.nest, case.calls[0]
    return random_padded.draw(rng, 6)


def check_seed(seed, verdicts, mutants=6):
    """Counts the verdicts by the kind of the witness and of the violation."""
    rng = random.Random(seed)
    text, nest, call = _draw(rng, seed)
    program = state_of(nest).program
    expected = evaluated(program, definition(program), call)
    for count in range(7):
        before = state_of(nest).tree
        if not 0 < len(leaves(before.body)) <= MAX_LEAVES:
            return
        step = draw_step(rng, before, CHOICES)
        with suppress(tc.ScheduleError):
            if seed % 3 == count == 0:
                nest.cache_read("X", padded=True)
            else:
                getattr(nest, step.name)(*step.args, **dict(step.options))
        after = state_of(nest).tree
        if after.derivation.rewrites[:-1] != before.derivation.rewrites or after is before:
            continue
        for _ in range(mutants if after.derivation.rewrites else 0):
            mutant = _mutant(rng, before, after)
            found = verify(mutant, call[0])
            verdicts[type(mutant.derivation.rewrites[-1].witness), found and found.kind] += 1
            if found is None:
                try:
                    result = evaluated(program, lower(mutant).body, call)
                    for actual, wanted in zip(result, expected, strict=True):
                        np.testing.assert_array_equal(actual, wanted)
                except Exception as error:
                    error.add_note(f"seed {seed}\n{text}\n{nest.schedule}\n{lower(mutant).body}")
                    raise
