"""Spells expressions in C++. An index is an `int` if it cannot overflow one, else a `long long`."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tcsched.codegen.cuda import library
from tcsched.codegen.cuda.abi import Check
from tcsched.codegen.cuda.checks import check_in, may_be_empty, may_leave_storage
from tcsched.codegen.cuda.nodes import label_of
from tcsched.codegen.faults import Fault
from tcsched.codegen.sharing import shared_parts
from tcsched.expr import arith
from tcsched.expr.builtins import builtin
from tcsched.expr.facts import Facts
from tcsched.expr.nodes import (
    Affine,
    Binary,
    Call,
    Cast,
    Checked,
    Compare,
    Const,
    Expr,
    Load,
    Select,
    Unary,
    Var,
)
from tcsched.expr.printer import ATOM, BINDING, COMPARE, CONDITIONAL, PRODUCT, SUM, UNARY
from tcsched.expr.stmt import For
from tcsched.expr.types import BOOL, FLOAT32, INDEX, INT32, DType
from tcsched.lower.flatten import offset

TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float16": "tc::half",
    "bfloat16": "tc::bfloat16",
    "float32": "float",
    "float64": "double",
}
FAULT = "failed"  # a thread's own copy of the report
_INT_MAX = 2**31 - 1
FUNCTIONS = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "div",
    "%": "mod",
    "min": "min",
    "max": "max",
}


class Text(NamedTuple):
    code: str
    binding: int = ATOM
    wide: bool = False  # an index of type long long

    def within(self, binding: int) -> str:
        return f"({self.code})" if self.binding < binding else self.code

    def widened(self) -> Text:
        return self if self.wide else Text(f"(long long){self.within(UNARY)}", UNARY, True)


def identifier(name: str, number: int) -> str:
    """A name that recalls the user's, made of letters and digits, and with a number of its own."""
    letters = re.sub(r"[^A-Za-z0-9]+", "_", label_of(name))[:40].strip("_")
    if letters.isupper() and "_" in letters:
        letters = letters.lower()  # M_PI_2 is a macro wherever math.h is included
    return f"{letters if letters[:1].isalpha() else 'v' + letters}_{number}"


def type_name(dtype: DType) -> str:
    return TYPES[dtype.label]


@dataclass(frozen=True)
class Speller:
    """`facts` holds wherever the text is evaluated. `checked` grows by each kind of check."""

    facts: Facts
    variables: Mapping[Var, Text]
    arrays: Mapping[str, str]
    checked: list[Check]
    pointers: Collection[str]  # the arrays that are not declared with a size
    unrolled: frozenset[Var] = frozenset()
    shared: Mapping[Expr, Text] = field(default_factory=dict)  # the parts that have a variable

    def within(self, loop: For, text: Text) -> Speller:
        return replace(
            self,
            facts=self.facts.within(loop.var, loop.start, loop.stop),
            variables={**self.variables, loop.var: text},
            unrolled=self.unrolled if loop.kind == "serial" else self.unrolled | {loop.var},
        )

    def fits(self, *indices: Expr) -> bool:
        return all(self._magnitude(index) <= _INT_MAX for index in indices)

    def _magnitude(self, index: Expr) -> float:
        return float(max(abs(self.facts.lower(index)), abs(self.facts.upper(index))))

    def __call__(self, expr: Expr) -> str:
        return self._scope(expr).code

    def _scope(self, expr: Expr) -> Text:
        """A lambda holds the variables, so that they are computed only where `expr` is."""
        if not (parts := shared_parts(expr, self.shared)):
            return self.spell(expr)
        names, code = dict(self.shared), ""
        inner = replace(self, shared=names)
        for part in parts:
            name = f"part{len(names)}"
            code += f"const {type_name(part.dtype)} {name} = {inner.spell(part).code}; "
            names[part] = Text(name)
        return Text(f"([&] {{ {code}return {inner.spell(expr).code}; }}())")

    def element(self, element: Load) -> str:
        """An element as a variable. It exists if `absent` gives None or a false condition."""
        indices = tuple(
            Binary("max", Binary("min", index, arith.sub(extent, 1)), arith.ZERO)
            if may_leave_storage(index, extent)
            else index
            for index, extent in zip(element.indices, element.buffer.shape, strict=True)
        )
        array, place = self.arrays[element.buffer.name], offset(element.buffer, indices)
        terms, _ = arith.terms_of(place)
        moving = {a: c for a, c in terms.items() if not a.variables <= self.unrolled}
        if element.buffer.name in self.pointers and 0 < len(moving) < len(terms):
            # What unrolling makes constant is written apart, so it goes into the instruction.
            base = arith.from_terms(moving)
            return f"({array} + {self.spell(base).within(PRODUCT)})[{self(arith.sub(place, base))}]"
        return f"{array}[{self(place)}]"

    def absent(self, element: Load) -> tuple[str, str] | None:
        """When a checked access has no element to fall back on, and what then reports it."""
        dims = zip(element.indices, element.buffer.shape, strict=True)
        empty = [dim for dim in dims if may_be_empty(*dim, self.facts)]
        if not empty or (check := check_in(empty[0][0])) is None:
            return None
        # These are calls, since two assignments in one expression would be unsequenced. The last
        # is sure to fail, and those before it find the subscript that is to blame.
        calls = [f"(void)({self(index)})" for index, _ in empty]
        calls.append(f"(void)checked<int>(0, 0, {self._fault(check)}, {FAULT})")
        condition = self(arith.any_of(arith.less(extent, 1) for _, extent in empty))
        return condition, ", ".join(calls)

    def _fault(self, check: Checked) -> int:
        if (kind := (Fault(check.tensor, check.overflow), check.extent)) not in self.checked:
            self.checked.append(kind)
        return (self.checked.index(kind) + 1) * (-1 if check.overflow else 1)

    def spell(self, expr: Expr) -> Text:
        if self.shared and expr in self.shared:
            return self.shared[expr]
        match expr:
            case Const(value, dtype):
                return _literal(value, dtype)
            case Var():
                return self.variables[expr]
            case Affine():
                return self._sum(expr)
            case Binary(op, left, right):
                return self._binary(op, left, right)
            case Compare():
                op, left, right = expr.balanced()
                sides = (self.spell(side).within(SUM) for side in (left, right))
                return Text(f" {op} ".join(sides), COMPARE)
            case Unary(op, value) if op == "!" or (op == "-" and value.dtype.is_float):
                return Text(op + self.spell(value).within(ATOM), UNARY)
            case Unary(op, value):
                return Text(f"tc::{'neg' if op == '-' else op}({self.spell(value).code})")
            case Select(condition, then, otherwise):
                test, a, b = self.spell(condition), self._scope(then), self._scope(otherwise)
                code = f"{test.within(1)} ? {a.within(1)} : {b.code}"
                return Text(code, CONDITIONAL, a.wide or b.wide)
            case Cast(dtype, value) if dtype is INDEX:
                text = self._scope(value)
                if value.dtype.bits < 32:
                    return Text(f"(int){text.within(UNARY)}", UNARY)
                return text if value.dtype is INT32 else text.widened()
            case Cast(dtype, value):
                return Text(f"tc::cast<{type_name(dtype)}>({self.spell(value).code})")
            case Call(name, args):
                arguments = ", ".join([self.spell(arg).code for arg in args])
                return Text(f"{function(name, expr.dtype)}({arguments})")
            case Checked(index, extent):
                wide = not self.fits(extent)
                arguments = f"{self(index)}, {self(extent)}, {self._fault(expr)}, {FAULT}"
                return Text(f"checked<{_index_type(wide)}>({arguments})", ATOM, wide)
            case Load():
                if (absent := self.absent(expr)) is None:
                    return Text(self.element(expr))
                nothing = f"({absent[1]}, {self(arith.const(0, expr.dtype))})"
                return Text(f"{absent[0]} ? {nothing} : {self.element(expr)}", CONDITIONAL)
        raise TypeError(f"cannot emit {type(expr).__name__}")

    def _binary(self, op: str, left: Expr, right: Expr) -> Text:
        is_lazy = op in ("&&", "||")
        a, b, dtype = self.spell(left), (self._scope if is_lazy else self.spell)(right), right.dtype
        wide = a.wide or b.wide
        if dtype is INDEX:
            is_positive = op in "/%" and self.facts.lower(left) >= 0 < self.facts.lower(right)
            if op == "*" and not self.fits(Binary(op, left, right)):
                a, wide = a.widened(), True
            if op != "*" and not is_positive:
                code = f"tc::{FUNCTIONS[op]}<{_index_type(wide)}>({a.code}, {b.code})"
                return Text(code, ATOM, wide)
        elif op in FUNCTIONS and not (dtype.is_float and op in "+-*/"):
            return Text(f"tc::{FUNCTIONS[op]}<{type_name(dtype)}>({a.code}, {b.code})")
        own = BINDING[op]
        return Text(f"{a.within(own)} {op} {b.within(own + 1)}", own, wide)

    def _sum(self, expr: Affine) -> Text:
        """The small terms come first, and are added as `int`s."""
        terms = [
            (abs(c) * self._magnitude(a), a, c) for a, c in zip(expr.atoms, expr.coefs, strict=True)
        ]
        terms += [(abs(expr.offset), arith.ONE, expr.offset)] if expr.offset else []
        if sum(size for size, _, _ in terms) <= _INT_MAX:
            terms.sort(key=lambda term: (term[2] < 0, term[1] is arith.ONE, -abs(term[2])))
        else:
            terms.sort(key=lambda term: term[0])
        code, total, wide = "", 0.0, False
        for size, atom, coef in terms:
            total += size
            text = _literal(abs(coef), INDEX) if atom is arith.ONE else self.spell(atom)
            if total > _INT_MAX:
                text = text.widened()
            part = text.within(PRODUCT if code or coef > 0 else UNARY)
            if abs(coef) != 1 and atom is not arith.ONE:
                part += f" * {_literal(abs(coef), INDEX).code}"
            wide = wide or text.wide or abs(coef) > _INT_MAX
            code += f" {'-' if coef < 0 else '+'} {part}" if code else "-" * (coef < 0) + part
        return Text(code, SUM, wide)


def function(name: str, dtype: DType) -> str:
    """What to call for a builtin: a library's function, or else a lambda that has its formula."""
    if known := library.function(name, dtype):
        return known
    parameters, formula = builtin(name).expansion(dtype)
    names = {x: Text(f"x{n}") for n, x in enumerate(parameters)}
    declared = ", ".join(f"{type_name(dtype)} {x.code}" for x in names.values())
    value = Speller(Facts(), {}, {}, [], (), shared=names)(formula)
    return f"([]({declared}) {{ return {value}; }})"


def _index_type(wide: bool) -> str:
    return "long long" if wide else "int"


def _literal(value: float, dtype: DType) -> Text:
    if dtype is BOOL:
        return Text(str(bool(value)).lower())
    if dtype.is_float and dtype.bits < 32:
        return Text(f"tc::cast<{type_name(dtype)}>({_literal(value, FLOAT32).code})")
    if dtype.is_float:
        sign, size = "-" * (math.copysign(1, value) < 0), abs(value)
        if not math.isfinite(value):
            code = f"tc::{'nan' if math.isnan(value) else 'infinity'}<{type_name(dtype)}>()"
        else:
            code = f"{dtype.numpy.type(size)!s}f" if dtype is FLOAT32 else repr(float(size))
        return Text(sign + code, SUM if sign else ATOM)
    wide = abs(value) > _INT_MAX
    code = "-9223372036854775807LL - 1" if value == -(2**63) else f"{value}{'LL' * wide}"
    if dtype is INDEX or (dtype is INT32 and not wide):
        return Text(code, SUM if value < 0 else ATOM, wide)
    return Text(
        f"({type_name(dtype)})({value}ULL)" if value >= 2**63 else f"({type_name(dtype)})({code})",
        UNARY,
    )
