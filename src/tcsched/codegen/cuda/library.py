"""The device functions that emitted kernels call. Their text is in library.cuh."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from tcsched.expr.builtins import Trait, builtin
from tcsched.expr.types import FLOAT64, DType
from tcsched.hardware.gpu import WARP


@dataclass(frozen=True)
class _Part:
    defines: frozenset[str]
    condition: frozenset[str]
    mentions: frozenset[str]
    text: str


@cache
def _parts() -> tuple[_Part, ...]:
    source = files(__package__).joinpath("library.cuh").read_text()
    parts = []
    for piece in source.split("\n//: ")[1:]:
        heading, _, text = piece.partition("\n")
        defines, _, condition = (frozenset(words.split()) for words in heading.partition(" if "))
        mentions = frozenset(re.findall(r"\w+", re.sub(r'//.*|".*?"', "", text)))
        parts.append(_Part(defines, condition, mentions, text.strip()))
    return tuple(parts)


def prelude(text: str) -> str:
    """The parts of the library that `text` names as `tc::name`, and the parts that those use."""
    wanted = set(re.findall(r"\btc::(\w+)", text))
    chosen = []
    for part in reversed(_parts()):
        if part.defines & wanted and part.condition <= wanted:
            chosen.append(part.text)
            wanted |= part.mentions
    if not chosen:
        return ""
    opening = "#define TC_INLINE __device__ __forceinline__\nnamespace tc {"
    return "\n\n".join([opening, *reversed(chosen), "}  // namespace tc\n\n"])


def function(name: str, dtype: DType) -> str | None:
    """The C++ name of a builtin on floats or doubles, if this library or CUDA's has it."""
    if any(name in part.defines for part in _parts()):
        return f"tc::{name}"
    return name + "f" * (dtype is not FLOAT64) if Trait.IN_CUDA in builtin(name).traits else None


def scratch_elements(width: int, threads: int) -> int:
    """How much shared memory `tc::reduce` needs for runs of `width` in a block of `threads`."""
    if WARP % width == 0:
        return 0
    return threads // WARP if width % WARP == 0 else threads
