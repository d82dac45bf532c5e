"""Any operator as a Halide pipeline, scheduled by Halide's autoschedulers.

Halide is told every size and stride, and the machine's threads and cache. Pipelines are compiled
ahead of time, which needs `cc` to link them, and kept in a folder.
"""

import ast
import ctypes
import hashlib
import operator as python
import resource
import signal
import subprocess
import sys
import tempfile
from functools import partial, reduce
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks.work import program_of
from tcsched.expr.nodes import (
    Affine,
    Binary,
    Call,
    Cast,
    Checked,
    Compare,
    Const,
    Load,
    Select,
    Unary,
    Var,
)
from tcsched.expr.types import INDEX
from tcsched.hardware.host import host

# For one autoscheduler and the compiler. On some convolutions, Adams2019 would fill any memory.
MOST_SECONDS, MOST_BYTES = 120, 4 << 30
TOO_COSTLY = f"needs more than {MOST_SECONDS} s or {MOST_BYTES >> 30} GiB to compile"
ROOT = Path(__file__).parent.parent
OPERATIONS = (
    {"+": python.add, "-": python.sub, "*": python.mul, "/": python.truediv, "%": python.mod}
    | {"<": python.lt, "<=": python.le, ">": python.gt, ">=": python.ge}
    | {"==": python.eq, "!=": python.ne, "&&": python.and_, "||": python.or_}
)


def autoschedulers():
    """Each one's name and parameters."""
    threads = {"parallelism": str(host().threads)}
    return {
        "Adams2019": threads,
        "Mullapudi2016": threads | {"last_level_cache_size": str(host().l3)},
    }


def numpy_type(dtype):
    return np.dtype(np.int32 if dtype is INDEX else dtype.numpy)


def halide_type(hl, dtype):
    kind = numpy_type(dtype)
    if kind.kind == "b":
        return hl.Bool()
    return {"f": hl.Float, "i": hl.Int, "u": hl.UInt}[kind.kind](8 * kind.itemsize)


def functions(hl):
    """Halide's form of each operator, reducer and builtin."""
    same = ["exp", "log", "sqrt", "tanh", "erf", "sin", "cos", "pow", "floor", "min", "max"]
    renamed = {"fmax": hl.max, "fmin": hl.min, "fabs": hl.abs, "rsqrt": lambda x: 1 / hl.sqrt(x)}
    return OPERATIONS | renamed | {name: getattr(hl, name) for name in same}


def translate(hl, expr, tensors, axes):
    """An expression in Halide, whose first dimension is the innermost."""
    again, table = partial(translate, hl, tensors=tensors, axes=axes), functions(hl)
    match expr:
        case Const(value, dtype):
            return hl.cast(halide_type(hl, dtype), hl.Expr(value))
        case Var():
            return axes[expr]
        case Affine(atoms, coefs, offset):
            return sum((again(a) * c for a, c in zip(atoms, coefs, strict=True)), hl.Expr(offset))
        case Load(buffer, indices):
            element = tensors[buffer.name][[again(index) for index in indices[::-1]]]
            return hl.cast(halide_type(hl, buffer.dtype), element)
        case Checked(index, extent):
            return hl.clamp(again(index), 0, int(extent) - 1)
        case Cast(dtype, value):
            return hl.cast(halide_type(hl, dtype), again(value))
        case Select(condition, then, otherwise):
            return hl.select(again(condition), again(then), again(otherwise))
        case Unary(name, value):
            return {"-": python.neg, "abs": hl.abs, "!": hl.logical_not}[name](again(value))
        case Binary(name, left, right) | Compare(name, left, right):
            return table[name](again(left), again(right))
        case Call(name, arguments) if name in table:
            return table[name](*map(again, arguments))
    raise NotImplementedError(f"{expr} has no translation")


def define(hl, stage, tensors):
    """A reduction updates its target's Func. Any other stage is a new Func, free to inline."""
    pure = [] if stage.is_scatter else stage.indices
    axes = {var: hl.Var(f"v{n}") for n, var in enumerate(pure)}
    if rest := [axis for axis in stage.axes[::-1] if axis.var not in axes]:
        domain = hl.RDom([hl.Range(int(axis.start), int(axis.extent)) for axis in rest])
        axes |= {axis.var: domain[n] for n, axis in enumerate(rest)}
    values = {var: hl.i32(axis) for var, axis in axes.items()}
    convert = partial(translate, hl, tensors=tensors, axes=values)
    if stage.condition:
        domain.where(reduce(python.and_, map(convert, stage.condition)))
    place = [axes[index] if index in pure else convert(index) for index in stage.indices[::-1]]
    value = convert(stage.value)
    if stage.reducer:
        func = tensors[stage.target.name]
        value = functions(hl)[stage.reducer](hl.cast(value.type(), func[place]), value)
    else:
        func = tensors[stage.target.name] = hl.Func(stage.name.replace("#", "_"))
    func[place] = value


def fix_layout(parameter, buffer):
    stride = 1
    for n, extent in enumerate(map(int, buffer.shape[::-1])):
        parameter.dim(n).set_bounds(0, extent).set_stride(stride).set_estimate(0, extent)
        stride *= extent


def compile_pipeline(program, name, parameters, library):
    import halide as hl

    inputs = [hl.ImageParam(halide_type(hl, b.dtype), len(b.shape), b.name) for b in program.inputs]
    tensors = {parameter.name(): parameter for parameter in inputs}
    for parameter, buffer in zip(inputs, program.inputs, strict=True):
        fix_layout(parameter, buffer)
    for stage in program.stages:
        define(hl, stage, tensors)
    # A last, pure Func lets a sum that is the result stay in registers.
    (output,), result = program.outputs, hl.Func("result")
    place = [hl.Var(f"v{n}") for n in range(len(output.shape))][::-1]
    result[place] = tensors[output.name][place]
    result.set_estimates([hl.Range(0, int(extent)) for extent in output.shape[::-1]])
    fix_layout(result.output_buffer(), output)

    (plugin,) = Path(hl.install_dir()).glob(f"lib*/libautoschedule_{name.lower()}.*")
    hl.load_plugin(str(plugin))
    pipeline = hl.Pipeline(result)
    target = hl.get_host_target().with_feature(hl.TargetFeature.NoBoundsQuery)
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(name, parameters))
    pipeline.compile_to_object(f"{library}.o", inputs, "pipeline", target)
    subprocess.run(["cc", "-shared", f"{library}.o", "-o", library, "-lpthread"], check=True)


class HalideBuffer(ctypes.Structure):
    """`halide_buffer_t` of HalideRuntime.h."""

    _fields_ = (
        ("device", ctypes.c_uint64),
        ("device_interface", ctypes.c_void_p),
        ("host", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("dimensions", ctypes.c_int32),
        ("dim", ctypes.POINTER(ctypes.c_int32)),
        ("padding", ctypes.c_void_p),
    )


def describe(array):
    steps = zip(array.shape[::-1], array.strides[::-1], strict=True)
    words = [word for extent, step in steps for word in (0, extent, step // array.itemsize, 0)]
    kind = "iuf".index(array.dtype.kind), 8 * array.itemsize, 1
    dimensions = (ctypes.c_int32 * len(words))(*words)
    return ctypes.byref(HalideBuffer(0, None, array.ctypes.data, 0, *kind, array.ndim, dimensions))


def bind(library, program, inputs):
    """A call with no arguments. Its result is allocated once, which spares Halide some Python."""
    (output,) = program.outputs
    arrays = [*inputs, np.empty([int(extent) for extent in output.shape], numpy_type(output.dtype))]
    run = partial(ctypes.CDLL(str(library)).pipeline, *map(describe, arrays))

    def call():
        run()  # Halide ends the process if the pipeline fails
        return arrays[-1]

    return call


def build_one(source, shapes, name, parameters, folder):
    """The library's path, or as a str why there is none. Only TOO_COSTLY is not tried again."""
    key = repr((source, shapes, name, parameters, host().target.cpu, version("halide")))
    library = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"
    given_up = library.with_suffix(".costly")
    if not (library.exists() or given_up.exists()):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            made = Path(scratch, "pipeline.so")
            job = repr((source, shapes, name, parameters, str(made)))
            ended = subprocess.run(
                [sys.executable, "-m", __name__, job], capture_output=True, text=True, cwd=ROOT
            )
            if ended.returncode == 0:
                made.rename(library)
            elif ended.returncode == -signal.SIGXCPU or "bad_alloc" in ended.stderr:
                given_up.touch()
            else:
                return f"ended with {ended.returncode}: {' '.join(ended.stderr.split())[-200:]}"
    return library if library.exists() else TOO_COSTLY


def build(source, shapes, folder):
    """What `build_one` gives for each autoscheduler. A search that costs too much is narrowed."""
    folder.mkdir(parents=True, exist_ok=True)
    attempt, choices = (
        partial(build_one, source, tuple(shapes), folder=folder.resolve()),
        autoschedulers(),
    )
    built = {name: attempt(name, parameters) for name, parameters in choices.items()}
    if built.get("Adams2019") == TOO_COSTLY:
        built["Adams2019"] = attempt("Adams2019", choices["Adams2019"] | {"beam_size": "1"})
    return built


def main(source, shapes, name, parameters, library):
    """Runs in a process of its own, since Halide may take for ever, or abort."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS + 5))
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    program = program_of(source, shapes)
    compile_pipeline(program, name, parameters, library)
    pairs = zip(shapes, program.inputs, strict=True)
    bind(library, program, [np.zeros(shape, numpy_type(b.dtype)) for shape, b in pairs])()


if __name__ == "__main__":
    main(*ast.literal_eval(sys.argv[1]))
