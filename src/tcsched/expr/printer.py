"""Prints expressions and statements as C-like text."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tcsched.expr import arith
from tcsched.expr.nodes import (
    Affine,
    Binary,
    Buffer,
    Call,
    Cast,
    Checked,
    Compare,
    Const,
    Expr,
    Load,
    Node,
    Select,
    Unary,
    Var,
    structure,
)
from tcsched.expr.stage import owner_name, short_name
from tcsched.expr.stmt import EMPTY, Allocate, Block, For, Function, If, Prefetch, Stmt, Store
from tcsched.expr.traverse import walk
from tcsched.expr.types import BOOL, FLOAT32, INDEX

CONDITIONAL, COMPARE, SUM, PRODUCT, UNARY, ATOM = 0, 3, 4, 5, 6, 7
BINDING = {"||": 1, "&&": 2, "+": SUM, "-": SUM, "*": PRODUCT, "/": PRODUCT, "%": PRODUCT}


def show(root: Node) -> str:
    if isinstance(root, Expr):
        return _Printer({}).text(root)
    if isinstance(root, Function):
        root = root.body
    if isinstance(root, Buffer):
        return _Printer({}).declaration(root)
    if not isinstance(root, Stmt):
        return structure(root)
    nodes = list(walk(root))
    bound = {item.var for item in nodes if isinstance(item, For)}
    outside = {item: short_name(item) for item in nodes if isinstance(item, Var)}
    names = {var: name for var, name in outside.items() if var not in bound}
    return "\n".join(_Printer(names).lines(root, ""))


def represent(root: Node) -> str:
    """Like `show`, but an expression names its variables in full."""
    if isinstance(root, Expr):
        return _Printer({var: var.name for var in root.variables}).text(root)
    return f"<Buffer {root}>" if isinstance(root, Buffer) else show(root)


def highlighted(text: str) -> str:
    """C-like text as HTML, for notebooks."""
    from pygments import highlight
    from pygments.formatters import HtmlFormatter
    from pygments.lexers import CLexer

    return str(highlight(text, CLexer(), HtmlFormatter(noclasses=True, nobackground=True)))


def _literal(number: Const) -> str:
    value, dtype = number.value, number.dtype
    if dtype is BOOL:
        return str(value).lower()
    if not dtype.is_float:
        return str(value)
    if not math.isfinite(value):
        return str(value).upper().replace("INF", "INFINITY")
    return str(dtype.numpy.type(value)) + ("f" if dtype is FLOAT32 else "")


class _Printer:
    def __init__(self, names: dict[Var, str]) -> None:
        self.names = names

    def text(self, expr: Expr, binding: int = 0) -> str:
        """`expr`, in parentheses if it binds more loosely than `binding`."""
        text, own = self._spell(expr)
        return f"({text})" if own < binding else text

    def _list(self, exprs: tuple[Expr, ...]) -> str:
        texts = []
        for expr in exprs:  # a comprehension would cost a frame for each level
            texts.append(self.text(expr))
        return ", ".join(texts)

    def _spell(self, expr: Expr) -> tuple[str, int]:
        match expr:
            case Const():
                return _literal(expr), UNARY if expr.value < 0 else ATOM
            case Var():
                return self.names.get(expr, short_name(expr)), ATOM
            case Affine():
                return self._sum(expr)
            case Binary(op, left, right) if op in BINDING:
                own = BINDING[op]
                return f"{self.text(left, own)} {op} {self.text(right, own + 1)}", own
            case Compare(op, left, right):
                if left.dtype is INDEX:
                    op, left, right = balanced(op, left)
                return f"{self.text(left, SUM)} {op} {self.text(right, SUM)}", COMPARE
            case Unary("-" | "!" as op, value):
                return op + self.text(value, ATOM), UNARY
            case Select(condition, then, otherwise):
                parts = self.text(condition, 1), self.text(then, 1), self.text(otherwise)
                return "{} ? {} : {}".format(*parts), CONDITIONAL
            case Cast(dtype, value) if dtype is INDEX:
                return self._spell(value)
            case Cast(dtype, value):
                return f"{dtype}({self.text(value)})", ATOM
            case Binary(name, left, right):
                return f"{name}({self._list((left, right))})", ATOM
            case Unary(name, value):
                return f"{name}({self.text(value)})", ATOM
            case Call(name, args):
                return f"{name}({self._list(args)})", ATOM
            case Checked(index):
                return f"checked({self.text(index)})", ATOM
            case Load(buffer, indices):
                return self._element(buffer, indices), ATOM
        return structure(expr), ATOM

    def _sum(self, expr: Affine) -> tuple[str, int]:
        terms = []
        for atom, coef in zip(expr.atoms, expr.coefs, strict=True):
            text = self.text(atom, PRODUCT) + (f" * {abs(coef)}" if abs(coef) != 1 else "")
            terms.append((coef < 0, -abs(coef), text))
        if expr.offset:
            terms.append((expr.offset < 0, 0, str(abs(expr.offset))))
        terms.sort()
        text = "".join(f" {'-' if negative else '+'} {text}" for negative, _, text in terms)
        if terms[0][0] and not terms[0][2].replace("_", "").isalnum():
            return "0" + text, SUM  # `-x / 2` would negate first
        return text.removeprefix(" + ").replace(" - ", "-", terms[0][0]), SUM

    def _element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> str:
        return f"{buffer.name}[{self._list(indices)}]" if indices else buffer.name

    def declaration(self, buffer: Buffer) -> str:
        return f"{buffer.dtype} {self._element(buffer, buffer.shape)}"

    def _fresh_name(self, var: Var) -> str:
        """`i` for the loop `T.i`, or `T_i` inside another loop that is called `i`."""
        taken = self.names.values()
        if short_name(var) not in taken:
            return short_name(var)
        name = var.name.replace("#", "_").replace(".", "_")
        while name in taken:
            name += "_"
        return name

    def lines(self, stmt: Stmt, indent: str) -> Iterator[str]:
        pending = [stmt]  # each temporary nests the rest, so recursion would not do
        while pending:
            match pending.pop():
                case Block(stmts):
                    pending += reversed(stmts)
                case Allocate(buffer, body):
                    yield f"{indent}{self.declaration(buffer)};"
                    pending.append(body)
                case other:
                    yield from self._statement(other, indent)

    def _statement(self, stmt: Stmt, indent: str) -> Iterator[str]:
        deeper = indent + "  "
        match stmt:
            case Store(buffer, indices, value, reducer, streamed):
                target = self._element(buffer, indices)
                indent += "stream " * streamed
                if reducer in ("min", "max"):
                    yield f"{indent}{target} = {reducer}({target}, {self.text(value)});"
                else:
                    yield f"{indent}{target} {reducer or ''}= {self.text(value)};"
            case For(var, start, stop, body, kind):
                name = self._fresh_name(var)
                head = f"int {name} = {self.text(start)}; {name} < {self.text(stop, SUM)}; {name}++"
                prefix = "" if kind == "serial" else f"{kind} "
                note = f"  // {var.name}" if "#" in var.name or name != short_name(var) else ""
                yield f"{indent}{prefix}for ({head}) {{{note}"
                yield from _Printer(self.names | {var: name}).lines(body, deeper)
                yield indent + "}"
            case If(condition, then, otherwise):
                yield f"{indent}if ({self.text(condition)}) {{"
                yield from self.lines(then, deeper)
                if otherwise != EMPTY:
                    yield indent + "} else {"
                    yield from self.lines(otherwise, deeper)
                yield indent + "}"
            case Prefetch(buffer, indices):
                yield f"{indent}prefetch({self._element(buffer, indices)});"
            case _:
                yield indent + structure(stmt)


def balanced(op: str, difference: Expr) -> tuple[str, Expr, Expr]:
    """`difference op 0` with the loop variables on the left and no leading minus."""
    terms, _ = arith.terms_of(difference)
    loops = [atom for atom in terms if any(map(owner_name, atom.variables))]
    if not loops:
        loops = [atom for atom, coef in terms.items() if coef < 0] or list(terms)
    left = arith.from_terms({atom: terms[atom] for atom in loops})
    if any(terms[atom] > 0 for atom in loops):
        return op, left, arith.sub(left, difference)
    right = arith.add(arith.sub(difference, left), int(op == ">="))
    return "<" if op == ">=" else op, arith.mul(left, -1), right
