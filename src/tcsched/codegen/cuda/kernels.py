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

from collections.abc import Callable, Iterator
from itertools import groupby

from tcsched.codegen.cuda.abi import Launch, Repeat, Step
from tcsched.codegen.cuda.nodes import Names
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Expr
from tcsched.expr.stmt import BLOCK_AXES, EMPTY, Allocate, For, If, Stmt, sequence
from tcsched.expr.traverse import replace_buffers
from tcsched.lower.traverse import inner_statements, items_of, map_statements, statements_in, when

Blocks = tuple[For, ...]  # a kernel's block loops, whose own bodies mean nothing
Compile = Callable[[Blocks, Stmt, Facts], list[Launch]]  # gives none for an empty kernel


def _distinct_storage(stmt: Stmt, names: Names) -> Stmt:
    """Gives each allocation a buffer of its own, since copies of a loop allocate equal ones."""
    stmt = map_statements(stmt, lambda inner: _distinct_storage(inner, names))
    if not isinstance(stmt, Allocate):
        return stmt
    own = {old: Buffer(names(old.name), old.dtype, old.shape) for old in stmt.buffers}
    return replace_buffers(stmt, own)


def _has_blocks(stmt: Stmt) -> bool:
    return any(isinstance(x, For) and x.kind in BLOCK_AXES for x in statements_in(stmt))


def split_kernels(
    program: Stmt, facts: Facts, names: Names, temporaries: list[Buffer], compile: Compile
) -> tuple[Step, ...]:
    """The launches and host loops. `temporaries` gets each global buffer before its first kernel.

    Block loops are distributed over the kernels inside them, and sink into serial loops. Both are
    legal because their iterations are independent.
    """

    def steps(stmt: Stmt, facts: Facts, blocks: Blocks, guard: list[Expr]) -> Iterator[Step]:
        for has_blocks, run in groupby(items_of(stmt), _has_blocks):
            if not has_blocks:
                yield from compile(blocks, when(guard, sequence(run)), facts)
            for item in run if has_blocks else ():
                match item:
                    case Allocate(buffers, body):
                        temporaries.extend(buffers)
                        yield from steps(body, facts, blocks, guard)
                    case If(condition, then, otherwise):
                        assert otherwise == EMPTY
                        yield from steps(then, facts, blocks, [*guard, condition])
                    case For(body=body, kind=kind) if kind in BLOCK_AXES:
                        yield from steps(body, facts, (*blocks, item), guard)
                    case For(var, start, stop, body):
                        inside = facts.within(var, start, stop)
                        yield Repeat(var, start, stop, tuple(steps(body, inside, blocks, guard)))

    # The outermost storage is in global memory even if the program has no block loop.
    stmt, guard = _distinct_storage(program, names), []
    while isinstance(stmt, Allocate | If):
        temporaries += stmt.buffers if isinstance(stmt, Allocate) else ()
        guard += [stmt.condition] if isinstance(stmt, If) else []
        stmt = inner_statements(stmt)[0]
    return tuple(steps(stmt, facts, (), guard))
