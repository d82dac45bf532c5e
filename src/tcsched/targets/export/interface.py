"""What an exported function takes, what it checks, and what it returns."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import combinations, cycle, islice, product, repeat

from tcsched.errors import ArgumentError
from tcsched.expr import arith
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Affine, Binary, Buffer, Const, Expr, Var
from tcsched.expr.stage import Program
from tcsched.expr.traverse import substitute, walk
from tcsched.frontend.tc.limits import ELEMENTS
from tcsched.loopnest.state import ScheduledProgram
from tcsched.verify.reads import out_of_bounds

# Where a proof has to wait for the sizes, it is made at these: around and past any tile.
SAMPLES = (1, 3, 64, 257, 100_003)


class Status(IntEnum):
    """Programs are compiled with these numbers, so they never change."""

    OK = 0
    BAD_SIZE = 1
    BAD_POINTER = 2
    BAD_SUBSCRIPT = 3
    NO_MEMORY = 4
    WRONG_PROCESSOR = 5
    CUDA_ERROR = 6
    OVERFLOW = 7


@dataclass(frozen=True)
class Interface:
    """The function takes `inputs`, the program's outputs, `sizes` and `strides`, in that order.

    Sizes run from 0 to `greatest`, and must meet `conditions`. The schedule is proved for only
    some values of those in `sampled`.
    """

    name: str
    program: Program
    inputs: tuple[Buffer, ...]
    sizes: tuple[Var, ...]
    strides: tuple[Var, ...]
    greatest: int
    conditions: tuple[Expr, ...]
    sampled: tuple[Var, ...]

    @property
    def arrays(self) -> tuple[Buffer, ...]:
        """What is passed by address. An input with no dimensions is passed by value."""
        return (*[buffer for buffer in self.inputs if buffer.shape], *self.program.outputs)

    def size_checks(self, temporaries: Iterable[Buffer] = ()) -> list[Expr]:
        """None of them overflows if those before it hold."""
        checks = [arith.nonnegative(var) for var in self.sizes]
        checks += [arith.at_least(self.greatest, var) for var in self.sizes]
        checks += self.conditions
        for buffer in (*self.inputs, *[s.target for s in self.program.stages], *temporaries):
            if math.prod(max(_magnitude(x, self.greatest), 1) for x in buffer.shape) > ELEMENTS:
                checks += _count_checks(buffer)
        return _needed(checks)

    def pointer_checks(self, alignment: int = 1) -> list[Expr]:
        """They are on `address_of` each array, and need sizes that have passed their checks."""
        checks = []
        for buffer in self.arrays:
            address = address_of(buffer)
            checks.append(arith.any_of([_is_empty(buffer), arith.compare("!=", address, Const(0))]))
            checks.append(arith.compare("==", arith.mod(address, alignment), Const(0)))
        for a, b in combinations(filter(is_dense, self.arrays), 2):
            if b in self.program.outputs:
                apart = [_ends_before(a, b), _ends_before(b, a)]
                checks.append(arith.any_of(dict.fromkeys([*apart, _is_empty(a), _is_empty(b)])))
        return _needed(checks)


def interface_of(state: ScheduledProgram, name: str) -> Interface:
    program, assumptions = state.program, state.tree.assumptions
    if state.reads_depend_on_sizes:
        raise ArgumentError(
            "these loops stay inside their arrays only at some sizes, which exported code cannot "
            f"check: {out_of_bounds(program, assumptions)}; use fewer symbolic sizes"
        )
    buffers = program.inputs + program.outputs
    sizes = _variables([*[extent for b in buffers for extent in b.shape], *program.sizes])
    strides = _variables([stride for buffer in buffers for stride in buffer.strides or ()])
    conditions, greatest = list(assumptions), ELEMENTS
    if guard := program.guard:
        conditions, greatest = [*guard.conditions, *conditions], guard.greatest
    formulas = {item for condition in conditions for item in walk(condition)}
    while greatest > 1 and any(_magnitude(item, greatest) >> 63 for item in formulas):
        greatest //= 2
    facts = Facts(map(arith.nonnegative, sizes))
    conditions = _needed([condition for condition in conditions if not facts.proves(condition)])
    fixed = dict(program.fixed)
    return Interface(
        name,
        program,
        tuple([buffer for buffer in program.inputs if buffer.name not in fixed]),
        sizes,
        tuple([var for var in strides if var not in sizes]),
        greatest,
        tuple(conditions),
        _prove_at_samples(state, conditions),
    )


def _variables(formulas: Iterable[Expr]) -> tuple[Var, ...]:
    """In the order of their first appearance."""
    found = [var for x in formulas for var in sorted(x.variables, key=lambda var: var.name)]
    return tuple(dict.fromkeys(found))


def _needed(checks: Iterable[Expr]) -> list[Expr]:
    return [check for check in dict.fromkeys(checks) if check != arith.TRUE]


def _magnitude(formula: object, greatest: int) -> int:
    """A bound on the absolute value of an index, if no size is above `greatest`."""
    match formula:
        case Var():
            return greatest
        case Const(value):
            return abs(int(value))
        case Affine(atoms, coefs, offset):
            terms = zip(atoms, coefs, strict=True)
            return abs(offset) + sum(abs(coef) * _magnitude(x, greatest) for x, coef in terms)
        case Expr():
            parts = [_magnitude(part, greatest) for part in formula.children()]
            is_product = isinstance(formula, Binary) and formula.op == "*"
            return math.prod(parts) if is_product else max(parts, default=0)
    return 0


def _prove_at_samples(state: ScheduledProgram, conditions: Sequence[Expr]) -> tuple[Var, ...]:
    """Returns the sizes whose values the proof of some step depends on."""
    if sampled := state.unproved_sizes():
        for first, step in product(range(len(SAMPLES)), (0, 1)):  # all equal, and all unlike
            values = islice(cycle(SAMPLES), first, None) if step else repeat(SAMPLES[first])
            sizes = dict(zip(state.program.sizes, values, strict=False))
            known = {var: Const(value) for var, value in sizes.items()}
            if all(substitute(condition, known) == arith.TRUE for condition in conditions):
                state.check_sizes(sizes)
    return sampled


def _count_checks(buffer: Buffer) -> Iterator[Expr]:
    """Holds the elements to the language's limit, with one more factor in each check."""
    constant = math.prod(max(int(x), 1) for x in buffer.shape if not x.variables)
    room = arith.add(ELEMENTS // constant)
    for extent in (extent for extent in buffer.shape if extent.variables):
        yield arith.at_least(room, extent)
        room = arith.div(room, arith.maximum(extent, 1))


def address_of(buffer: Buffer) -> Var:
    return Var(f"{buffer.name}:address")


def bytes_of(buffer: Buffer) -> Expr:
    """With a sum inside a `max`, the product is not multiplied out into terms that overflow."""
    extents = [x if isinstance(x, Var) else arith.maximum(x, 0) for x in buffer.shape]
    return arith.product([buffer.dtype.size, *extents])


def _is_empty(buffer: Buffer) -> Expr:
    return arith.at_least(0, bytes_of(buffer))


def _ends_before(first: Buffer, second: Buffer) -> Expr:
    return arith.at_least(address_of(second), arith.add(address_of(first), bytes_of(first)))


def is_dense(buffer: Buffer) -> bool:
    """Whether the elements fill the memory that starts at the first, in any order of dimensions."""
    if buffer.strides is None:
        return True
    dims = zip(buffer.strides, buffer.shape, strict=True)
    left, step = [dim for dim in dims if dim[1] != arith.ONE], arith.add(1)
    while found := [dim for dim in left if dim[0] == step]:
        left.remove(found[0])
        step = arith.mul(*found[0])
    return not left
