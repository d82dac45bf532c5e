"""Machines that are not at hand. A schedule made for one of them still runs here."""

import random

from tcsched.autoschedule.builder import Decisions
from tcsched.hardware.cpu import Processor
from tcsched.hardware.host import Machine

AVX2 = Processor("x86_64-unknown-linux-gnu", "haswell", "+sse2,+avx,+avx2,+fma")
AVX512 = Processor(
    "x86_64-unknown-linux-gnu", "skylake-avx512", f"{AVX2.features},+avx512f,+avx512bw,+avx512vl"
)
NEON = Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")

MACHINES = {
    "avx2": Machine(AVX2, 4, 32 << 10, 256 << 10, 8 << 20, 64),
    "avx512": Machine(AVX512, 48, 48 << 10, 2 << 20, 64 << 20, 64),
    "neon": Machine(NEON, 1, 64 << 10, 1 << 20, 32 << 20, 64),
    # Its caches are so small that little programs get blocks, packing and sliding windows.
    "tiny": Machine(AVX2, 3, 1 << 10, 4 << 10, 16 << 10, 64),
}


class RandomDecisions(Decisions):
    """Departs from the cost model's pick in about one decision of three."""

    def __init__(self, seed):
        super().__init__()
        self.rng = random.Random(seed)

    def pick(self, name, options, preferred):
        options = list(options)
        departs = options and self.rng.random() < 0.35
        return super().pick(name, options, self.rng.choice(options) if departs else preferred)
