"""What the emitter and the scheduler need to know of a processor's instruction set."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

LINE = 64  # bytes of a cache line; where lines are longer, some prefetches are merely repeated
PAGE = 4096  # bytes

# LLVM's intrinsics that multiply 16-bit pairs and add each pair, by the number of 32-bit lanes.
PAIR_SUMS = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_ARM_DOTS = {
    ("int8", "int8"): ("dotprod", "sdot"),
    ("uint8", "uint8"): ("dotprod", "udot"),
    ("uint8", "int8"): ("i8mm", "usdot"),
}


@dataclass(frozen=True)
class Processor:
    """A processor in LLVM's terms. `features` is a list such as "+avx2,+fma,-avx512f"."""

    triple: str
    cpu: str
    features: str

    @cached_property
    def enabled(self) -> frozenset[str]:
        return frozenset(item[1:] for item in self.features.split(",") if item.startswith("+"))

    def has(self, feature: str) -> bool:
        return feature in self.enabled

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def register_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def vector_bytes(self) -> int:
        """What vector loops are cut into. LLVM could split a wider vector over registers."""
        return self.register_bytes

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    @property
    def has_pair_sums(self) -> bool:
        """Whether full vectors of 16-bit pairs can be multiplied and added in one instruction."""
        needed = {16: "sse2", 32: "avx2", 64: "avx512bw"}[self.vector_bytes]
        return self.is_x86 and self.has(needed)

    def dot_instruction(self, a: str, b: str, lanes: int) -> str | None:
        """LLVM's intrinsic that sums products of these types into 32-bit lanes. None saturates."""
        types = (b, a) if b == "uint8" else (a, b)
        if lanes not in PAIR_SUMS or 4 * lanes > self.register_bytes:
            return None
        if not self.is_x86:
            feature, name = _ARM_DOTS.get(types, ("", ""))
            return f"aarch64.neon.{name}.v4i32.v16i8" if self.has(feature) else None
        if types == ("int16", "int16"):
            return PAIR_SUMS[lanes] if self.has_pair_sums else None
        vnni = self.has("avx512vnni") or (self.has("avxvnni") and lanes < 16)
        return f"x86.avx512.vpdpbusd.{32 * lanes}" if vnni and types == ("uint8", "int8") else None

    @property
    def has_separate_adders(self) -> bool:
        """From Zen 3 on, two units add and take minima, and two others multiply and add."""
        is_zen = self.cpu.startswith("znver")
        return is_zen and self.cpu not in ("znver1", "znver2") and self.has_fma

    @property
    def converts_halves(self) -> bool:
        """Whether instructions convert between half and float."""
        return self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or not self.is_x86

    @property
    def llvm_features(self) -> str:
        """Turns off Intel's tuning for narrow vectors, which is meant for automatic ones."""
        return self.features + ",-prefer-256-bit" * self.has("avx512f")


def pinned(text: str, target: Processor) -> str:
    """IR whose functions are tuned for `target.cpu`, and use no feature but those it lists."""
    attributes = (
        f'"target-cpu"="{"x86-64" if target.is_x86 else "generic"}" "tune-cpu"="{target.cpu}" '
        f'"target-features"="{target.llvm_features}"'
    )
    return re.sub(r"^(define .*\))([^()\n]*\{)$", rf"\1 {attributes}\2", text, flags=re.MULTILINE)
