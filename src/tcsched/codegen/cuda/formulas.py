"""Device functions for the builtins that are defined by a formula."""

from __future__ import annotations

import re
from itertools import product

from tcsched.codegen.cuda import library
from tcsched.codegen.cuda.values import Speller, Text, type_name
from tcsched.expr.builtins import BUILTINS, STRONG, builtin
from tcsched.expr.facts import Facts
from tcsched.expr.types import FLOAT32, FLOAT64, DType


def with_definitions(text: str) -> str:
    """`text` after the functions that it names as `tc::name`, and those that they use.

    No others are defined, since an export would be warned of each that it does not call.
    """
    defined: dict[str, str] = {}

    def define(caller: str) -> None:
        called = set(re.findall(r"\btc::(\w+)", caller))
        for name, dtype in product([*BUILTINS, *STRONG], (FLOAT32, FLOAT64)):
            if called & {name, f"{name}f"} and library.is_formula(name):
                symbol = library.function(name, dtype).removeprefix("tc::")
                if symbol in called and symbol not in defined:
                    define(function := _function(symbol, name, dtype))
                    defined[symbol] = f"namespace tc {{\n{function}}}\n\n"

    define(text)
    text = "".join(defined.values()) + text
    return library.prelude(text) + text


def _function(symbol: str, name: str, dtype: DType) -> str:
    record, kind = builtin(name), type_name(dtype)
    names = {x: Text(f"x{n}") for n, x in enumerate(record.parameters(dtype))}
    parameters = ", ".join(f"{kind} {x.code}" for x in names.values())
    value = Speller(Facts(), {}, {}, [], (), shared=names)(record.expansion(dtype))
    return f"__device__ __forceinline__ {kind} {symbol}({parameters}) {{\n  return {value};\n}}\n"
