"""What the emitter and the scheduler need to know of a processor's instruction set."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property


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
