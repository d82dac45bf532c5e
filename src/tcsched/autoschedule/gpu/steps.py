"""Runs of steps that every kind of kernel takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress

from tcsched.autoschedule.builder import ScheduleBuilder
from tcsched.expr import arith
from tcsched.expr.lookup import facts_at, stages_of
from tcsched.expr.stage import Role, Stage
from tcsched.expr.tree import Loop, Tree
from tcsched.expr.tree import loops as all_loops
from tcsched.loopnest.refusal import Refusal
from tcsched.support.memo import bounded_cache

THREADS, VECTOR_BYTES = 256, 16
BLOCK_X, THREAD_X, THREAD_Y = "blockIdx.x", "threadIdx.x", "threadIdx.y"


def loops_of(builder: ScheduleBuilder, stage: str, inside: str | None = None) -> list[Loop]:
    """The loops around a stage, or those of them within the loop `inside`."""
    path = builder.place(stage)[0]
    names = [loop.name for loop in path]
    return list(path[names.index(inside) + 1 :] if inside else path)


def extent_of(builder: ScheduleBuilder, stage: str, loop: str) -> int | None:
    return arith.constant(builder.extent(stage, loop))


def launch(builder: ScheduleBuilder, loop: str, threads: int, axis: str = THREAD_X) -> None:
    """Splits a loop into blocks of `threads` threads, and binds both parts."""
    block, thread = loop, None
    if threads > 1:
        block, thread = builder.split(block, threads)
    builder.do("bind", block, BLOCK_X)
    if thread:
        builder.do("bind", thread, axis)


def unroll(builder: ScheduleBuilder, loops: Iterable[str], vector: str | None = None) -> None:
    for name in loops:
        builder.do("vectorize" if name == vector else "unroll", name)


@bounded_cache(4096)
def thread_box(
    extents: tuple[int, ...], threads: int, most: int = 1024, fewest: int = 8
) -> tuple[int, tuple[int, ...]]:
    """The fewest turns in which threads cover a box, and how many of them go along each side.

    The threads form a box too, so a turn only adds a constant to each thread's addresses. Up to
    `most` of them go along a row, and if possible `fewest`, so that their accesses coalesce.
    """
    if not extents:
        return 1, ()
    *outer, last = extents
    most = min(threads, max(most, threads // math.prod(outer)))
    least, options = -(-last // most), []
    for turns in (*range(least, least + 4), 8 * least, last):
        count = min(last, most) if turns == least and last % turns else -(-last // turns)
        if turns == least or count >= fewest:
            more, counts = thread_box(tuple(outer), threads // count, fewest=1)
            options.append((more * -(-last // count), (*counts, count)))
    return min(options, key=lambda option: option[0])


def share(
    builder: ScheduleBuilder,
    stage: str,
    loops: Sequence[str],
    block: tuple[int, int],
    vector: int,
    most: int = 1024,
) -> None:
    """Has the threads of a `block` (x, y) run these loops, the last one in vectors."""
    names, lanes = list(loops), list[str]()
    if vector > 1:
        names[-1], *lanes = builder.split(names[-1], vector)
    extents = tuple(max(extent_of(builder, stage, name) or 1, 1) for name in names)
    turns, threads = [], []
    counts = thread_box(extents, block[0] * block[1], most)[1]
    for name, extent, count in zip(names, extents, counts, strict=True):
        if count == extent:
            threads.append(name)
        elif count == 1 and name != names[-1]:
            turns.append(name)
        else:
            turn, thread = builder.split(name, count)
            turns.append(turn)
            threads.append(thread)
    builder.reorder(stage, [*threads, *turns, *lanes])
    thread = builder.fuse(*threads)
    if block[1] > 1:
        row, thread = builder.split(thread, block[0])
        builder.do("bind", row, THREAD_Y)
    builder.do("bind", thread, THREAD_X)
    unroll(builder, [*turns, *lanes], lanes[0] if lanes else None)


def unrolled_depth(extents: Sequence[int | None], room: float) -> tuple[int, int]:
    """How many of the innermost of these loops fit `room` whole, and by what to unroll the next."""
    for depth, extent in enumerate(reversed(extents)):
        if extent is None:
            return depth, 1
        if extent > max(room, 1):
            return depth, max(n for n in range(1, 9) if extent % n == 0 and n <= max(room, 1))
        room /= max(extent, 1)
    return len(extents), 1


def fuse_epilogues(builder: ScheduleBuilder, epilogues: Iterable[Stage], loop: str) -> None:
    for epilogue in epilogues:
        builder.fuse_into(epilogue.name, loop)


def finish(builder: ScheduleBuilder, stage: Stage, epilogues: Sequence[Stage], loop: str) -> None:
    """Completes each element within `loop`, in registers, so that it is stored only once."""
    fuse_epilogues(builder, epilogues, loop)
    updated = [s.target for s in (stage, *epilogues) if s.reducer or s.role is not Role.DEFINITION]
    for target in dict.fromkeys(updated):
        storages = (w.buffer for x in builder.place(stage.name)[0] for w in x.storages)
        if target not in storages:
            with suppress(Refusal):  # it may continue from values that are stored already
                hold(builder, target.name, loop)


def hold(builder: ScheduleBuilder, tensor: str, loop: str) -> None:
    """Gives a tensor a local result at `loop`, if that has a constant size and can be started."""
    writers = (s for s in stages_of(builder.tree) if s.target.name == tensor)
    first = next((s for s in writers if builder.is_inside(s.name, loop)), None)
    if first and needs_terms(builder, first):
        return
    before, count = builder.tree, len(builder.history)
    builder.do("cache_write", tensor, loop)
    if unsized(builder.tree) - unsized(before):
        builder.rewind(count)


def needs_terms(builder: ScheduleBuilder, stage: Stage) -> bool:
    """Whether a reduction has an extent that is simpler where it has terms: `H - max(R - 1, 0)`.

    Its subscripts are then right only there, so no partial result can start outside its terms.
    """
    outside = facts_at(builder.tree, ())
    inside = outside.assume(*(arith.less(0, axis.extent) for axis in stage.reduction_axes))
    extents = (axis.extent for axis in stage.axes if axis.extent.variables)
    return any(inside.simplify(extent) != outside.simplify(extent) for extent in extents)


def unsized(tree: Tree) -> set[str]:
    """The tensors that are stored at a loop and have a symbolic size, so may fit no kernel."""
    storages = (storage for _, loop in all_loops(tree.body) for storage in loop.storages)
    return {w.buffer.name for w in storages if any(extent.variables for extent in w.extent)}
