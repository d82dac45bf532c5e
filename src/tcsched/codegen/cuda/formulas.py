"""Device functions for the builtins that are defined by a formula."""

from __future__ import annotations

import re

from tcsched.codegen.cuda import library
from tcsched.codegen.cuda.values import Speller, Text, type_name
from tcsched.expr.builtins import BUILTINS, STRONG, builtin
from tcsched.expr.facts import Facts
from tcsched.expr.types import FLOAT32, FLOAT64, DType


def with_definitions(text: str) -> str:
    """`text` after the functions that it names as `tc::name`, and those that they use."""
    defined: dict[str, str] = {}

    def define(caller: str) -> None:
        for name in sorted(set(re.findall(r"\btc::(\w+)", caller)) & {*BUILTINS, *STRONG}):
            if name not in defined and library.is_formula(name):
                define(overloads := _function(name, FLOAT32) + _function(name, FLOAT64))
                defined[name] = f"namespace tc {{\n{overloads}}}\n\n"

    define(text)
    text = "".join(defined.values()) + text
    return library.prelude(text) + text


def _function(name: str, dtype: DType) -> str:
    record, kind = builtin(name), type_name(dtype)
    names = {x: Text(f"x{n}") for n, x in enumerate(record.parameters(dtype))}
    parameters = ", ".join(f"{kind} {x.code}" for x in names.values())
    value = Speller(Facts(), {}, {}, [], (), shared=names)(record.expansion(dtype))
    return f"__device__ __forceinline__ {kind} {name}({parameters}) {{\n  return {value};\n}}\n"
