"""Instruction selection for a warp's matrix product: fragment loads and `mma`.

A register of a fragment holds 4 bytes of consecutive terms. Lane `4 * g + p` has the p-th such
group of rows g and g + 8 (or of column g), first in the lower half of the terms, then in the upper.

Before `expand_products`:
    Product(operands=[A[i_outer * 8 + lane / 4, k], B[lane % 4 * 2 + j_inner, k]], ...
After:
    half fragment#1[8];
    ...
      fragment#1[e#2] = A[lane / 4, lane % 4 * 2 + e#2];
    ...
    tc::mma(C[lane / 4, lane % 4 * 2], ..., &fragment#1[0], &fragment#3[0]);
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tcsched.codegen.cuda.nodes import Fold, Intrinsic, Names
from tcsched.expr import arith
from tcsched.expr.arith import coefficient
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import Buffer, Checked, Expr, Load, Var, node
from tcsched.expr.stmt import EMPTY, For, If, Stmt, Store, allocated, sequence
from tcsched.expr.traverse import substitute, walk
from tcsched.expr.warp_tile import GROUP, PAIR, WarpTile
from tcsched.hardware.gpu import MMA_TERM_BYTES, WARP
from tcsched.lower.likely import throughout
from tcsched.lower.traverse import assigned, element_of, map_statements, nested, when

_ROW_BYTES = MMA_TERM_BYTES // 2  # of one of ldmatrix's rows, and of half of an operand's terms


@node
class Product(Stmt):
    """`fold`, where `guard` holds, at every point of the tile's loops but the lane's.

    Its value is the product of `operands`, which no guard has simplified out of their form.
    """

    fold: Stmt
    operands: tuple[Expr, ...]
    guard: tuple[Expr, ...]
    tile: WarpTile


def expand_products(stmt: Stmt, on_chip: Collection[str], names: Names) -> Stmt:
    """Each product takes along the unrolled loops directly around it that move one operand."""
    around: list[For] = []
    inner = stmt
    while isinstance(inner, For) and inner.kind == "unrolled":
        around.append(inner)
        inner = inner.body
    if isinstance(inner, For) and isinstance(inner.body, Product):
        warp = _Warp(inner.body, on_chip, names)
        if all(sum(x.var in side.value.variables for side in warp.sides) == 1 for x in around):
            return For(inner.var, 0, WARP, warp.statement(around), inner.kind)
    return map_statements(stmt, lambda item: expand_products(item, on_chip, names))


@dataclass(frozen=True)
class _Side:
    """An operand at row (or column) GROUP + 8 * half, where `mask` holds."""

    value: Expr
    mask: Expr
    halves: int


class _Warp:
    def __init__(self, product: Product, on_chip: Collection[str], names: Names) -> None:
        self.product, self.tile, self.on_chip, self.names = product, product.tile, on_chip, names
        fold, tile = product.fold, product.tile
        assert isinstance(fold, Store | Fold)
        self.fold = fold
        self.target = fold.target if isinstance(fold, Fold) else element_of(fold)
        a, b = product.operands
        if not (tile.by_rows(a) and tile.by_columns(b)):
            a, b = b, a
        self.terms = MMA_TERM_BYTES // a.dtype.size
        facts = Facts().within(GROUP, 0, 8)
        turned = {PAIR: arith.div(GROUP, 2), tile.column: arith.mod(GROUP, 2)}

        def by_column(expr: Expr) -> Expr:
            return facts.simplify(substitute(tile.apart(expr), turned))

        rows = arith.all_of(tile.apart(c) for c in product.guard if tile.by_rows(c))
        columns = arith.all_of(by_column(c) for c in product.guard if tile.by_columns(c))
        self.sides = _Side(tile.apart(a), rows, 2), _Side(by_column(b), columns, 1)

    def statement(self, around: list[For]) -> Stmt:
        tile, guard = self.tile, self.product.guard
        ranges = [(tile.lane, WARP), (tile.half, 2), (tile.column, 2), (tile.term, self.terms)]
        loops = [*around, *(For(var, 0, extent, EMPTY) for var, extent in ranges)]
        whole = [throughout(condition, loops) for condition in guard]
        known = [condition for condition in whole if condition is not None]
        if not guard:
            return self._unmasked(around)
        masked = nested(around, self._masked())
        if len(known) < len(whole):
            return masked
        return If(arith.all_of(known), self._unmasked(around), masked)

    def _unmasked(self, around: list[For]) -> Stmt:
        made = []
        for side in self.sides:
            loops = [loop for loop in around if loop.var in side.value.variables]
            made.append(self._fragment(replace(side, mask=arith.TRUE), loops))
        (a, first), (b, second) = made
        if isinstance(self.fold, Store):
            results = [self._at(self.target, number) for number in range(4)]
            multiply: Stmt = _mma(results, a, b)
        else:
            multiply = self._via_temporary(a, b, ())
        return allocated([a.buffer, b.buffer], sequence([first, second, nested(around, multiply)]))

    def _masked(self) -> Stmt:
        (a, first), (b, second) = (self._fragment(side, []) for side in self.sides)
        guard = tuple(c for c in self.product.guard if self.tile.term not in c.variables)
        multiply = self._via_temporary(a, b, guard)
        return allocated([a.buffer, b.buffer], sequence([first, second, multiply]))

    def _at(self, element: Load, number: int) -> Load:
        place = {self.tile.half: arith.add(number // 2), self.tile.column: arith.add(number % 2)}
        return substitute(element, place)

    def _via_temporary(self, a: Load, b: Load, guard: tuple[Expr, ...]) -> Stmt:
        """Sums the tile apart from its target, and then folds in the elements that exist."""
        tile = self.tile
        sums = Buffer(self.names("sums"), self.target.dtype, (2, 2))
        own = Load(sums, (tile.half, tile.column))

        def each(body: Stmt) -> Stmt:
            return For(tile.half, 0, 2, For(tile.column, 0, 2, body, "unrolled"), "unrolled")

        clear = each(assigned(own, arith.const(0, sums.dtype)))
        multiply = _mma([self._at(own, number) for number in range(4)], a, b)
        finish = each(when(guard, replace(self.fold, value=own)))
        return allocated([sums], sequence([clear, multiply, finish]))

    def _fragment(self, side: _Side, loops: list[For]) -> tuple[Load, Stmt]:
        """The first element of an operand's fragment, and what loads it for each of `loops`."""
        tile, dtype = self.tile, side.value.dtype
        per_register, half_terms = 4 // dtype.size, self.terms // 2
        shape = (*(int(loop.stop) for loop in loops), 2 * side.halves * per_register)
        fragment = Buffer(self.names("fragment"), dtype, shape)
        outer = tuple(loop.var for loop in loops)
        start = Load(fragment, (*outer, arith.ZERO))
        if (load := self._by_matrices(side, start)) is not None:
            return start, nested(loops, load)
        element = Var(self.names("e"))
        value = arith.select(side.mask, side.value, arith.const(0, dtype))
        stores = []
        for register in range(2 * side.halves):
            first = arith.mul(arith.mod(tile.lane, 4), per_register)
            place = {
                GROUP: arith.div(tile.lane, 4),
                tile.half: arith.add(register % side.halves),
                tile.term: arith.add(register // side.halves * half_terms, first, element),
            }
            index = arith.add(register * per_register, element)
            store = Store(fragment, (*outer, index), substitute(value, place))
            stores.append(For(element, 0, per_register, store, "vector"))
        return start, nested(loops, sequence(stores))

    def _by_matrices(self, side: _Side, start: Load) -> Stmt | None:
        """One `ldmatrix`, if the operand lies in shared memory in aligned rows of 16 bytes."""
        tile, source = self.tile, side.value
        if not isinstance(source, Load) or source.buffer.name not in self.on_chip:
            return None
        if side.mask != arith.TRUE or any(isinstance(x, Checked) for x in walk(source)):
            return None
        span, lane = _ROW_BYTES // source.dtype.size, tile.lane
        matrix = arith.mod(arith.div(lane, 8), 2 * side.halves)
        upper, row = arith.mul(arith.div(matrix, side.halves), span), arith.mod(lane, 8)
        half = {tile.half: arith.mod(matrix, side.halves)}
        ways = [(tile.term, {GROUP: row, tile.term: upper}, "false")]
        if span == 8:  # only 16-bit elements can be transposed on the way
            ways.append((GROUP, {GROUP: arith.ZERO, tile.term: arith.add(upper, row)}, "true"))
        for along, place, transposed in ways:
            *others, last = source.indices or (arith.ZERO,)
            if coefficient(last, along) != 1 or any(along in x.variables for x in others):
                continue
            first = substitute(source, place | half)
            terms, offset = arith.terms_of(first.indices[-1])
            if not any(number % span for number in (offset, *terms.values())):
                call = f"tc::load_matrices<{2 * side.halves}, {transposed}>(&{{}}, &{{}})"
                return Intrinsic(call, (start,), (first,), span, by_warp=True)
        return None


def _mma(results: Sequence[Load], a: Load, b: Load) -> Stmt:
    return Intrinsic("tc::mma({}, {}, {}, {}, &{}, &{})", tuple(results), (a, b), by_warp=True)
