"""Measures the most that the machine can do: its multiply-add rate and its bandwidth."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from functools import partial

import numpy as np

from tcsched.codegen.llvm import abi
from tcsched.errors import BackendError
from tcsched.hardware.cpu import Processor
from tcsched.hardware.host import host
from tcsched.runtime.cpu import jit, pool
from tcsched.support.timing import Timed, samples

DTYPES = ("float32", "float64", "int8")

# Streams read, streams written, and whether the writes bypass the caches. No one of these is
# the fastest at every level.
_PATTERNS = ((4, 0, False), (1, 1, False), (0, 2, False), (2, 2, True), (3, 1, True))
_STEP = 128  # the bytes that a stream moves in one iteration
_LEAST_MOVED = 4 << 20  # by a thread in one sample, which hides the cost of a call
_MOST_PROBED = 2 << 30
_PEAK_ITERATIONS = 40_000
_SWEEPS = 3
_PAIR_SUMS = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}


@dataclass(frozen=True)
class Work:
    """A multiply-add is two operations. `bytes` counts each input and output once."""

    operations: int
    bytes: int
    dtype: str


@dataclass(frozen=True)
class Limits:
    """Operations a second by dtype, (working set, bytes a second) pairs, and the caches' sizes."""

    peaks: dict[str, float]
    bandwidths: tuple[tuple[int, float], ...]
    caches: dict[str, int]

    @property
    def levels(self) -> dict[str, int]:
        """A working set that is typical of each cache, and of memory."""
        typical = {name: size // 2 for name, size in self.caches.items()}
        return typical | {"memory": self.bandwidths[-1][0]}

    def measured_below(self, nbytes: int) -> int:
        return max((size for size, _ in self.bandwidths if size <= nbytes), default=0)

    def bandwidth(self, nbytes: int) -> float:
        """The best rate of any working set from the one measured just below `nbytes` upwards."""
        start = self.measured_below(nbytes)
        return max(rate for size, rate in self.bandwidths if size >= start)

    def seconds(self, work: Work) -> float:
        """The least time that the work can take."""
        moving = work.bytes / self.bandwidth(work.bytes)
        return max(work.operations / self.peaks[work.dtype], moving)

    def __str__(self) -> str:
        peaks = [f"{rate / 1e9:,.0f} {dtype}" for dtype, rate in self.peaks.items()]
        rates = [f"{self.bandwidth(size) / 1e9:,.0f} {name}" for name, size in self.levels.items()]
        return f"Gop/s: {', '.join(peaks)}; GB/s: {', '.join(rates)}"


def measure(device: str = "cpu") -> Limits:
    """The limits of all the threads that tcsched uses, or of a GPU. Takes about a second."""
    if device == "cpu":
        return _cpu_limits()
    try:
        import torch
    except ImportError:
        raise BackendError("measuring a GPU's limits needs PyTorch") from None
    if not (device.partition(":")[0] == "cuda" and torch.cuda.is_available()):
        raise BackendError(f"cannot measure the limits of {device!r}: PyTorch has no such GPU")
    cache = torch.cuda.get_device_properties(device).L2_cache_size
    return library_limits(device, partial(torch.cuda.synchronize, device), cache, side=4096)


def _doublings(first: int, last: int) -> list[int]:
    return [first << n for n in range((last // first).bit_length())]


def library_limits(device: str, wait: Timed, cache: int, side: int) -> Limits:
    """The rates of PyTorch's square matrix product and its copy. `wait` waits for the device."""
    import torch

    def seconds(call: Timed, batch: int) -> float:
        def queue() -> None:
            for _ in range(batch):
                call()

        return min(samples(queue, at_least=4, wait=wait)) / batch

    peaks = {}
    for dtype in DTYPES:
        a = torch.ones((side, side), dtype=getattr(torch, dtype), device=device)
        product = torch._int_mm if dtype == "int8" else torch.mm
        peaks[dtype] = 2 * side**3 / seconds(partial(product, a, a.T), 2)
    bandwidths = []
    for size in _doublings(cache // 2, 8 * cache):
        source, target = torch.ones((2, size // 8), device=device)
        bandwidths.append((size, size / seconds(partial(target.copy_, source), 50)))
    return Limits(peaks, tuple(bandwidths), {"L2": cache})


def _multiply_add(target: Processor, dtype: str) -> tuple[str, str, int]:
    """The accumulator's type, IR that makes `%b{n}` of `%a{n}` and `%x`, and its multiply-adds."""
    size = target.vector_bytes
    if dtype != "int8":
        lanes, name = (size // 4, "float") if dtype == "float32" else (size // 8, "double")
        kind = f"<{lanes} x {name}>"
        call = f"call {kind} @llvm.fmuladd.v{lanes}f{dtype[-2:]}"
        return kind, f"%b{{n}} = {call}({kind} %a{{n}}, {kind} %x, {kind} %a{{n}})", lanes
    kind, pairs, quads = f"<{size // 4} x i32>", f"<{size // 2} x i16>", f"<{size} x i8>"
    if target.has("avx512vnni" if size == 64 else "avxvnni") or target.has("dotprod"):
        name = f"x86.avx512.vpdpbusd.{8 * size}" if target.is_x86 else "aarch64.neon.sdot"
        text = f"""%q{{n}} = bitcast {kind} %x to {quads}
          %b{{n}} = call {kind} @llvm.{name}({kind} %a{{n}}, {quads} %q{{n}}, {quads} %q{{n}})"""
        return kind, text, size
    # The multiplier sets the limit; other units can do the additions.
    if target.has_pair_sums:
        text = f"""%p{{n}} = bitcast {kind} %a{{n}} to {pairs}
          %b{{n}} = call {kind} @llvm.x86.{_PAIR_SUMS[size]}({pairs} %p{{n}}, {pairs} %p{{n}})"""
        return kind, text, size // 2
    return pairs, f"%b{{n}} = mul {pairs} %a{{n}}, %x", size // 2


def _chains(target: Processor) -> int:
    """Independent sums, enough to cover the latency of every unit."""
    return target.vector_registers * 3 // 4


def _peak_probe(target: Processor, dtype: str) -> str:
    kind, step, _ = _multiply_add(target, dtype)
    chains = range(_chains(target))
    # Volatile, so that LLVM can neither drop a sum nor merge two.
    lines = [f"define internal void @{dtype}(ptr %data, i64 %count) nounwind {{", "entry:"]
    lines += [f"%x = load volatile {kind}, ptr %data"]
    lines += [f"%z{n} = load volatile {kind}, ptr %data" for n in chains]
    lines += ["br label %loop", "loop:", "%i = phi i64 [0, %entry], [%next, %loop]"]
    lines += [f"%a{n} = phi {kind} [%z{n}, %entry], [%b{n}, %loop]" for n in chains]
    lines += [step.format(n=n) for n in chains]
    lines += ["%next = add i64 %i, 1", "%more = icmp slt i64 %next, %count"]
    lines += ["br i1 %more, label %loop, label %exit", "exit:"]
    lines += [f"store volatile {kind} %b{n}, ptr %data" for n in chains]
    return "\n".join([*lines, "ret void }"])


def _stream_probe(target: Processor, name: str, reads: int, writes: int, bypass: bool) -> str:
    """Passes once over `reads + writes` streams of `%count` bytes each."""
    kind, streams = f"<{target.vector_bytes // 4} x float>", range(reads + writes)
    lines = [f"define internal void @{name}(ptr %data, i64 %count) nounwind {{", "entry:"]
    for n in streams:
        lines += [f"%o{n} = mul i64 %count, {n}", f"%s{n} = getelementptr i8, ptr %data, i64 %o{n}"]
    lines += ["br label %loop", "loop:", "%i = phi i64 [0, %entry], [%next, %loop]"]
    for n in streams:
        lines += [f"%p{n} = getelementptr i8, ptr %s{n}, i64 %i"]
        for offset in range(0, _STEP, target.vector_bytes):
            at, hint = f"%p{n}.{offset}", ", !nontemporal !{i32 1}" * bypass
            lines += [f"{at} = getelementptr i8, ptr %p{n}, i64 {offset}"]
            read = f"load volatile {kind}, ptr {at}"
            lines += [read if n < reads else f"store {kind} splat (float 1.0), ptr {at}{hint}"]
    lines += [f"%next = add i64 %i, {_STEP}", "%more = icmp slt i64 %next, %count"]
    return "\n".join([*lines, "br i1 %more, label %loop, label %exit", "exit:", "ret void }"])


def _on_every_thread(probe: str) -> str:
    """`@probe.all`, whose words are: the data, the bytes of a thread's part, count and repeats."""
    return f"""
    define internal void @{probe}.task(ptr %words, ptr %worker) nounwind {{
    entry:
      %range = alloca [2 x i64]
      %end.at = getelementptr i64, ptr %range, i64 1
      %all = load {{ptr, i64, i64, i64}}, ptr %words
      %data = extractvalue {{ptr, i64, i64, i64}} %all, 0
      %part = extractvalue {{ptr, i64, i64, i64}} %all, 1
      %count = extractvalue {{ptr, i64, i64, i64}} %all, 2
      %repeats = extractvalue {{ptr, i64, i64, i64}} %all, 3
      br label %claim
    claim:
      %some = call i1 @{abi.CLAIM}(ptr %worker, ptr %range)
      br i1 %some, label %start, label %exit
    start:
      %begin = load i64, ptr %range
      %end = load i64, ptr %end.at
      %first = mul i64 %begin, %repeats
      %past = mul i64 %end, %repeats
      br label %loop
    loop:
      %i = phi i64 [%first, %start], [%next, %loop]
      %thread = udiv i64 %i, %repeats
      %offset = mul i64 %thread, %part
      %mine = getelementptr i8, ptr %data, i64 %offset
      call void @{probe}(ptr %mine, i64 %count)
      %next = add i64 %i, 1
      %more = icmp slt i64 %next, %past
      br i1 %more, label %loop, label %claim
    exit:
      ret void
    }}
    define void @{probe}.all(ptr %words, i64 %threads) nounwind {{
      call void @{abi.PARALLEL}(ptr @{probe}.task, ptr %words, i64 %threads)
      ret void
    }}"""


def probes(target: Processor) -> tuple[str, list[str]]:
    """A module of loops that do nothing but multiply and add, or move data; and their names."""
    texts = {dtype: _peak_probe(target, dtype) for dtype in DTYPES}
    for n, pattern in enumerate(_PATTERNS):
        texts[f"stream{n}"] = _stream_probe(target, f"stream{n}", *pattern)
    head = f"declare void @{abi.PARALLEL}(ptr, ptr, i64)\ndeclare i1 @{abi.CLAIM}(ptr, ptr)"
    return "\n".join([head, *texts.values(), *map(_on_every_thread, texts)]), list(texts)


def _cpu_limits() -> Limits:
    machine = host()
    target, threads = machine.target, machine.threads
    caches = {"L1": machine.l1 * threads, "L2": machine.l2 * threads, "L3": machine.l3}
    # A large processor has several L3 caches, of a few megabytes for each core.
    largest = min(max(4 * machine.l3, threads << 23), _MOST_PROBED)
    text, names = probes(target)
    library = jit.load(text, [f"{name}.all" for name in names], pool.symbols())
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    memory = np.zeros(largest + 4096, np.uint8)
    data = -(-memory.ctypes.data // 4096) * 4096

    def seconds(name: str, part: int, count: int, repeats: int, runs: int) -> float:
        words = (ctypes.c_int64 * 4)(data, part, count, repeats)
        probe = partial(signature(library[f"{name}.all"]), words, threads)
        return min(samples(probe, at_least=runs))

    def peak(dtype: str) -> float:
        each = 2 * _multiply_add(target, dtype)[2] * _chains(target) * _PEAK_ITERATIONS
        return threads * each / seconds(dtype, 4096, _PEAK_ITERATIONS, 1, runs=150)

    def bandwidth(size: int, n: int) -> float:
        streams, part = sum(_PATTERNS[n][:2]), size // threads // _STEP * _STEP
        # An odd number of steps keeps the streams in different sets of the caches.
        count = ((part // streams // _STEP - 1) | 1) * _STEP
        repeats = max(_LEAST_MOVED // part, 1)
        runs = 3 if size > machine.l3 else 8
        moved = threads * streams * count * repeats
        return moved / seconds(f"stream{n}", part, count, repeats, runs)

    def sweep() -> list[float]:
        peaks = [peak(dtype) for dtype in DTYPES]
        return peaks + [max(bandwidth(size, n) for n in patterns(size)) for size in sizes]

    def patterns(size: int) -> list[int]:
        return [n for n, (*_, bypass) in enumerate(_PATTERNS) if size > caches["L2"] or not bypass]

    edges = [size * part // 4 for size in caches.values() for part in (4, 5)]
    sizes = _doublings(caches["L1"] // 2, largest)
    sizes = sorted({*sizes, *(edge for edge in edges if sizes[0] < edge < largest)})
    # A page that was never written is one shared page, and a page lies near its first writer.
    bandwidth(largest, _PATTERNS.index((0, 2, False)))
    # Several sweeps, so that a moment's disturbance lowers no limit.
    best = np.max([sweep() for _ in range(_SWEEPS)], axis=0).tolist()
    bandwidths = tuple(zip(sizes, best[len(DTYPES) :], strict=True))
    return Limits(dict(zip(DTYPES, best, strict=False)), bandwidths, caches)
