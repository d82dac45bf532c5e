"""Common subexpression elimination for strides that are long polynomials in the sizes.

An offset is a sum of products, so it would repeat such a stride for each term of its subscript.

Before `name_strides`:
    for (int i = 0; i < 3; i++) {
After:
    Define(names=[#stride0], values=[M * N + 1 - M - N]) {
      for (int i = 0; i < 3; i++) {
"""

from __future__ import annotations

from tcsched.codegen.llvm.nodes import Define
from tcsched.expr import arith
from tcsched.expr.nodes import Affine, Binary, Buffer, Expr, Load, Var
from tcsched.expr.stmt import Stmt, Store
from tcsched.expr.traverse import replace_buffers, walk
from tcsched.lower.flatten import strides_of


def name_strides(stmt: Stmt) -> Stmt:
    nodes = list(walk(stmt))
    wanted = {x: None for x in nodes if isinstance(x, Buffer) and any(map(_is_long, strides_of(x)))}
    for item in nodes:
        if isinstance(item, Load | Store) and item.buffer in wanted and _is_fused(item):
            del wanted[item.buffer]
    names: dict[Expr, Var] = {}

    def named(stride: Expr) -> Expr:
        return names.setdefault(stride, Var(f"#stride{len(names)}")) if _is_long(stride) else stride

    changed = {
        b: Buffer(b.name, b.dtype, b.shape, tuple(map(named, strides_of(b)))) for b in wanted
    }
    if not changed:
        return stmt
    return Define(tuple(names.values()), tuple(names), replace_buffers(stmt, changed))


def _is_long(stride: Expr) -> bool:
    """A linear stride stays, since reads can then be proved to lie inside their buffer."""
    if not isinstance(stride, Affine) or arith.terms_in_product([stride]) == 1:
        return False
    return any(isinstance(atom, Binary) and atom.op == "*" for atom in stride.atoms)


def _is_fused(access: Load | Store) -> bool:
    """The `/` and `%` of a fused loop cancel only against strides that are written out."""
    parts = (part for index in access.indices for part in walk(index))
    return any(isinstance(x, Binary) and x.op == "%" and x.right.variables for x in parts)
