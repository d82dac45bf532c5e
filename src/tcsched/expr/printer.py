"""The layout of C-like text. Each node spells itself with a `Printer`, in `spell` or `lines`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Protocol

from tcsched.expr.types import BOOL, FLOAT32, DType

CONDITIONAL, COMPARE, SUM, PRODUCT, UNARY, ATOM = 0, 3, 4, 5, 6, 7
BINDING = {"||": 1, "&&": 2, "+": SUM, "-": SUM, "*": PRODUCT, "/": PRODUCT, "%": PRODUCT}

Spelling = tuple[str, int]  # a text, and how tightly it binds


class Spellable(Protocol):
    def spell(self, out: Printer) -> Spelling: ...


def shortened(name: str) -> str:
    """`i` for the variable `T.i`."""
    return name.rpartition(".")[2]


class Printer:
    """`names` has the text of the variables in scope. Any other is shortened."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self.names = names

    def variable(self, name: str) -> str:
        return self.names.get(name) or shortened(name)

    def declaring(self, name: str) -> Printer:
        """For the body of the loop `T.i`, which is `i`, or `T_i` inside another loop called `i`."""
        text, taken = shortened(name), self.names.values()
        if text in taken:
            text = name.replace("#", "_").replace(".", "_")
        while text in taken:
            text += "_"
        return Printer({**self.names, name: text})

    def text(self, expr: Spellable, binding: int = 0) -> str:
        """`expr`, in parentheses if it binds more loosely than `binding`."""
        text, own = expr.spell(self)
        return f"({text})" if own < binding else text

    def call(self, name: object, *args: Spellable) -> Spelling:
        return f"{name}({', '.join(map(self.text, args))})", ATOM

    def element(self, name: str, indices: tuple[Spellable, ...]) -> str:
        return f"{name}[{', '.join(map(self.text, indices))}]" if indices else name

    def sum(self, parts: Iterable[tuple[Spellable, int]], offset: int) -> Spelling:
        """Positive terms first, and within a sign the larger coefficients."""
        terms = []
        for atom, coef in parts:
            text = self.text(atom, PRODUCT) + (f" * {abs(coef)}" if abs(coef) != 1 else "")
            terms.append((coef < 0, -abs(coef), text))
        if offset:
            terms.append((offset < 0, 0, str(abs(offset))))
        terms.sort()
        text = "".join(f" {'-' if negative else '+'} {text}" for negative, _, text in terms)
        if terms[0][0] and not terms[0][2].replace("_", "").isalnum():
            return "0" + text, SUM  # `-x / 2` would negate first
        return text.removeprefix(" + ").replace(" - ", "-", terms[0][0]), SUM


def literal(value: float, dtype: DType) -> str:
    if dtype is BOOL:
        return str(value).lower()
    if not dtype.is_float:
        return str(value)
    if not math.isfinite(value):
        return str(value).upper().replace("INF", "INFINITY")
    return str(dtype.numpy.type(value)) + ("f" if dtype is FLOAT32 else "")


def highlighted(text: str) -> str:
    """C-like text as HTML, for notebooks."""
    from pygments import highlight
    from pygments.formatters import HtmlFormatter
    from pygments.lexers import CLexer

    return str(highlight(text, CLexer(), HtmlFormatter(noclasses=True, nobackground=True)))
