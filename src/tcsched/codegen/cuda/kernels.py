"""Kernel outlining: cuts a program into kernels, since only a kernel's end synchronizes blocks.

Each allocation gets a name of its own. Those outside the block loops are in global memory.

Before `split_kernels`:
    float T[8];
    blockIdx.x for (int i = 0; i < 8; i++) {
      T[i] = X[i];
    }
    blockIdx.x for (int i = 0; i < 8; i++) {
After, the first of two kernels:
    blockIdx.x for (int i = 0; i < 8; i++) {
      T#1[i] = X[i];
    }
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

from tcsched.codegen.cuda.nodes import Names, holds
from tcsched.expr.nodes import Buffer, Expr, Node
from tcsched.expr.stmt import BLOCK_AXES, EMPTY, Allocate, For, If, Stmt, sequence
from tcsched.expr.traverse import replace_buffers
from tcsched.lower.traverse import items_of, map_statements, when


@dataclass(frozen=True)
class Grid:
    """`body` runs once for each point of the `blocks` loops, whose own bodies mean nothing."""

    blocks: tuple[For, ...]
    body: Stmt


@dataclass(frozen=True)
class HostLoop:
    loop: For
    body: tuple[Grid | HostLoop, ...]


def _distinct_storage(stmt: Stmt, names: Names) -> Stmt:
    """Gives each allocation a buffer of its own, since copies of a loop allocate equal ones."""
    stmt = map_statements(stmt, lambda inner: _distinct_storage(inner, names))
    if not isinstance(stmt, Allocate):
        return stmt
    own = {old: Buffer(names(old.name), old.dtype, old.shape) for old in stmt.buffers}
    return replace_buffers(stmt, own)


def _has_blocks(stmt: Stmt) -> bool:
    def is_block(item: Node) -> bool:
        return isinstance(item, For) and item.kind in BLOCK_AXES

    return holds(stmt, is_block)


def cut(program: Stmt, names: Names) -> tuple[list[Grid | HostLoop], list[Buffer]]:
    """The kernels in order, and the temporaries in global memory."""
    stmt, temporaries, guard = _distinct_storage(program, names), list[Buffer](), []
    while isinstance(stmt, Allocate | If):
        if isinstance(stmt, Allocate):
            temporaries += stmt.buffers
            stmt = stmt.body
        else:
            guard.append(stmt.condition)
            stmt = stmt.then
    return _cut(stmt, temporaries, (), tuple(guard)), temporaries


def _cut(
    stmt: Stmt, temporaries: list[Buffer], blocks: tuple[For, ...], guard: tuple[Expr, ...]
) -> list[Grid | HostLoop]:
    """Distributes block loops over the kernels inside them, and sinks them into serial loops.

    Both are legal because a block loop's iterations are independent.
    """
    steps: list[Grid | HostLoop] = []
    for has_blocks, run in groupby(items_of(stmt), _has_blocks):
        if not has_blocks:
            steps.append(Grid(blocks, when(guard, sequence(run))))
            continue
        for item in run:
            match item:
                case Allocate(buffers, body):
                    temporaries += buffers
                    steps += _cut(body, temporaries, blocks, guard)
                case If(condition, then, otherwise):
                    assert otherwise == EMPTY
                    steps += _cut(then, temporaries, blocks, (*guard, condition))
                case For(kind=kind) if kind in BLOCK_AXES:
                    steps += _cut(item.body, temporaries, (*blocks, item), guard)
                case For():
                    steps.append(HostLoop(item, tuple(_cut(item.body, temporaries, blocks, guard))))
    return steps
