"""Measures the error of each builtin of the CPU backend against mpmath, as a Markdown table.

    python -m benchmarks.accuracy [--samples N] [--no-fma] [NAME ...]
    python -m benchmarks.accuracy --sweep STEP [--no-fma] NAME ...

The tests of the math library use the functions of this file too.
"""

import argparse
import ctypes
import itertools
import math
from functools import cache

import llvmlite.binding as llvm
import mpmath as mp
import numpy as np
import scipy.special

from benchmarks import special_values
from tcsched.codegen.llvm.ir import I64, PTR, Type, Value, Writer
from tcsched.codegen.llvm.math import builtin
from tcsched.hardware.cpu import Processor
from tests.builtin_truths import TRUTHS

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

HOST = Processor(
    llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
)
SSE2 = Processor(HOST.triple if HOST.is_x86 else "x86_64-unknown-linux-gnu", "x86-64", "")
SCALARS = {np.float32: "float", np.float64: "double"}
_library_numbers = itertools.count()


def write_loop(name, type, target, last=None):
    """`void run(ptr a, ptr b, ..., ptr out, i64 steps)`; `last` fixes the last argument."""
    declarations = {}
    writer = Writer(declarations)
    pointers = [Value(writer, PTR, f"%p{k}") for k in range(TRUTHS[name].arity + (last is None))]
    stride = max(type.lanes, 1)
    with writer.loop(writer.const(0, I64), Value(writer, I64, "%steps")) as step:
        *sources, out = [
            writer.effect(PTR, f"getelementptr {type.scalar}, {pointer}, {step * stride}")
            for pointer in pointers
        ]
        args = [writer.effect(type, f"load {type}, {source}, align 4") for source in sources]
        args += [] if last is None else [writer.const(last, type)]
        writer.line(f"store {builtin(name, args, target)}, {out}, align 4")
    writer.line("ret void")
    body = writer.finish(f"void @run({', '.join(map(str, pointers))}, i64 %steps)")
    return "\n".join([*declarations.values(), body])


def prepare(text, target):
    """A target machine, and the module after the one pass that kernels get."""
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine, module


@cache
def _jit():
    return llvm.create_lljit_compiler()


def compiled(name, dtype, lanes=8, target=HOST, last=None):
    """The builtin as a function of one-dimensional arrays."""
    machine, module = prepare(write_loop(name, Type(SCALARS[dtype], lanes), target, last), target)
    builder = llvm.JITLibraryBuilder().add_object_img(machine.emit_object(module))
    builder.add_current_process().export_symbol("run")
    library = builder.link(_jit(), f"accuracy{next(_library_numbers)}")
    stride = max(lanes, 1)

    def run(*args):
        count = len(args[0])
        arrays = [np.pad(np.asarray(arg, dtype), (0, -count % stride)) for arg in args]
        arrays.append(np.empty_like(arrays[0]))
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays), ctypes.c_int64)
        signature(library["run"])(*[a.ctypes.data for a in arrays], len(arrays[0]) // stride)
        return arrays[-1][:count]

    return run


def domain(name, dtype):
    """The open interval to sample: where the function is real, to a little past its overflow."""
    info = np.finfo(dtype)
    most, reach = float(info.max), 1.2 * math.log(info.max)
    truth = TRUTHS[name]
    low, high = truth.span(reach) if truth.span else truth.domain
    return max(low, -most), min(high, most)


def sample(name, dtype, count, seed=0):
    """About `count` points: of every magnitude, of everyday size, and near the domain's ends."""
    rng, info, part = np.random.default_rng(seed), np.finfo(dtype), count // 5
    low, high = domain(name, dtype)

    def draw():
        sizes = np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp, part))
        near = np.exp2(rng.uniform(-info.nmant, 0, part))
        start, stop = max(low, -2000), min(high, 2000)
        parts = [
            sizes * rng.choice([-1, 1] if low < 0 else [1], part),
            rng.uniform(max(low, -2), min(high, 2), part),
            rng.uniform(max(low, -12), min(high, 12), part),
            rng.uniform(start, stop, part),
            np.choose(rng.integers(4, size=part), [start + near, stop - near, 1 + near, near]),
        ]
        return np.concatenate(parts).astype(dtype)

    args = [draw() for _ in range(TRUTHS[name].arity)]
    if name == "pow":  # exponents that spread the results over the whole range
        with np.errstate(all="ignore"):
            args[1] = (rng.uniform(-1.2, 1.2, 5 * part) * info.maxexp / np.log2(args[0])).astype(
                dtype
            )
    keep = (low < args[0]) & (args[0] < high) & np.isfinite(args[-1]) & (args[-1] != 0)
    return [arg[keep] for arg in args]


def exact_values(name, dtype, args):
    def next_after(a, b):
        return float(np.nextafter(dtype(a), dtype(b)))

    function = next_after if name == "nextafter" else TRUTHS[name].exact
    with mp.workprec(120):
        return [
            mp.mpf(function(*[mp.mpf(float(x)) for x in point]))
            for point in zip(*args, strict=True)
        ]


def ulp_errors(values, exact):
    """The distances in units of the last place. Infinity counts as the next power of two."""
    info = np.finfo(values.dtype)
    beyond, errors = mp.ldexp(1, info.maxexp), []
    for value, truth in zip(values.tolist(), exact, strict=True):
        if math.isnan(value):
            errors.append(math.inf)
            continue
        value, truth = (max(-beyond, min(beyond, x)) for x in (value, truth))
        exponent = min(mp.frexp(truth)[1], info.maxexp) - 1 if truth else info.minexp
        errors.append(float(mp.ldexp(abs(value - truth), info.nmant - max(exponent, info.minexp))))
    return np.array(errors)


def sampled_error(name, dtype, count, target):
    args = sample(name, dtype, count)
    values = compiled(name, dtype, target=target)(*args)
    return ulp_errors(values, exact_values(name, dtype, args)).max()


@cache
def special_cases(name, dtype):
    """Special arguments, and the result at each: a float if it is exact, else an mpmath number."""
    with np.errstate(all="ignore"):
        args = special_values.points(name, dtype, compiled(name, dtype))
        return args, [_special_result(name, point) for point in zip(*args, strict=True)]


def _special_result(name, point):
    if (result := special_values.by_rule(name, point)) is not None:
        if not (result and np.isfinite(result)):
            return float(result)
        top, bottom = np.longdouble(result).as_integer_ratio()
        return mp.fdiv(top, bottom, prec=120)
    (result,) = exact_values(name, None, np.array(point)[:, None])
    if result:
        return result
    return math.copysign(0, point[0]) if TRUTHS[name].keeps_sign else 0.0


def special_errors(name, values, exact):
    """As `ulp_errors`. A wrong NaN, infinity or sign, or a missed overflow, is infinitely wrong."""
    most, errors = float(np.finfo(values.dtype).max), []
    for n, (value, truth) in enumerate(zip(values.tolist(), exact, strict=True)):
        if isinstance(truth, float):
            signs = math.copysign(1, value) == math.copysign(1, truth) or name in ("fmax", "fmin")
            right = math.isnan(value) if math.isnan(truth) else value == truth and signs
            errors.append(0 if right else math.inf)
        elif math.copysign(1, value) != mp.sign(truth) or abs(truth) / 1.001 > most >= abs(value):
            errors.append(math.inf)
        else:
            errors.append(ulp_errors(values[n : n + 1], [truth])[0])
    return np.array(errors)


def special_error(name, dtype, target):
    """The worst of scalar and of vector code."""
    args, exact = special_cases(name, dtype)
    results = (compiled(name, dtype, lanes, target)(*args) for lanes in (0, 8))
    return max(special_errors(name, values, exact).max() for values in results)


def swept_error(name, step, target):
    """The worst error over every `step`-th float, against NumPy's or SciPy's float64 result."""
    run = compiled(name, np.float32, target=target)
    truth = getattr(np, name, None) or getattr(scipy.special, name)
    worst, beyond, chunk = 0.0, 2.0**128, step << 13
    offsets = np.arange(0, chunk, step, dtype=np.uint32)
    for start in range(0, 1 << 32, chunk):
        x = (offsets + start).view(np.float32)
        with np.errstate(all="ignore"):
            values, exact = run(x).astype(float), truth(x.astype(float))
        values, exact = values.clip(-beyond, beyond), exact.clip(-beyond, beyond)
        if (np.isnan(values) != np.isnan(exact)).any():
            return math.inf
        binade = (exact.view(np.int64) & 0x7FF << 52).view(float).clip(2.0**-126, 2.0**127)
        worst = np.fmax.reduce(abs(values - exact) / binade, initial=worst)
    return worst * 2**23


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every builtin")
    parser.add_argument("--samples", type=int, default=5000)
    parser.add_argument("--no-fma", action="store_true", help="compile for plain SSE2 (x86 only)")
    parser.add_argument(
        "--sweep", type=int, metavar="STEP", help="try every STEP-th float; 1 is slow"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(TRUTHS):
        parser.error(f"not a builtin: {', '.join(sorted(unknown))}")
    target = SSE2 if options.no_fma else HOST
    if options.sweep:
        for name in options.names:
            print(f"{name}: {swept_error(name, options.sweep, target):.2f} ulp", flush=True)
        return
    print("| builtin | float | double | special float | special double |\n| --- |" + " ---: |" * 4)
    for name in options.names or sorted(TRUTHS):
        errors = [sampled_error(name, dtype, options.samples, target) for dtype in SCALARS]
        errors += [special_error(name, dtype, target) for dtype in SCALARS]
        print(f"| `{name}` | " + " | ".join(f"{x:.1f}" for x in errors) + " |", flush=True)


if __name__ == "__main__":
    main()
