"""A CUDA source file: the kernels, and a C function that checks its arguments and launches them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tcsched.codegen.cuda.abi import ALIGNMENT, CudaModule, Launch, Repeat, Step
from tcsched.codegen.cuda.emit import emit
from tcsched.errors import BackendError
from tcsched.expr import arith
from tcsched.expr.nodes import Affine, Binary, Compare, Const, Expr, Select, Var
from tcsched.expr.stmt import BLOCK_AXES
from tcsched.expr.tree import Tree
from tcsched.hardware.gpu import MAX_EXTENTS, Gpu
from tcsched.targets.export.header import c_type, header_file, parameters
from tcsched.targets.export.interface import Interface, address_of, bytes_of

_FUNCTIONS = {"/": "quotient", "%": "modulo", "min": "least", "max": "greatest"}


def source_file(interface: Interface, tree: Tree, gpu: Gpu) -> str:
    module, number = emit(tree, gpu), gpu.architecture
    given = list(parameters(interface, on_gpu=True))
    declared = ",".join(
        f"\n    {kind} argument{n} /* {name} */" for n, (kind, name) in enumerate(given)
    )
    passed = ", ".join(f"argument{n}" for n in range(len(given)))
    # The named namespace keeps our names from the function's, and the unnamed from other files'.
    lines = [
        f"// Build with: nvcc -std=c++17 -arch=sm_{number} -c FILE.cu",
        "// The header comes first, so that this file builds wherever it is moved to.",
        "",
        header_file(interface, gpu),
        "#include <cuda_runtime.h>",
        "",
        f"#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < {10 * number}",
        f'#error "this kernel needs -arch=sm_{number} or later"',
        "#endif",
        "#ifdef __NVCC_DIAG_PRAGMA_SUPPORT__",
        "#pragma nv_diag_suppress 177, 550  // not every kernel uses every helper",
        "#endif",
        "",
        "namespace tcsched_code {\nnamespace {\n",
        module.text.replace('extern "C" __global__', "__global__"),
        Path(__file__).with_name("launcher.cuh").read_text(),
        f"int run({declared}) {{",
        *[f"  {line}" for line in _body(interface, module)],
        "}\n",
        "}  // namespace\n}  // namespace tcsched_code\n",
        f'extern "C" int {interface.name}({declared}) {{',
        f"  return tcsched_code::run({passed});",
        "}",
    ]
    return "\n".join(lines) + "\n"


def _body(interface: Interface, module: CudaModule) -> Iterator[str]:
    program, launches = interface.program, module.launches
    buffers = interface.inputs + program.outputs
    variables = interface.sizes + interface.strides
    given = {item: f"argument{n}" for n, item in enumerate(buffers + variables)}
    names = {var: given[var] for var in variables}
    names |= {address_of(buffer): f"(long long){given[buffer]}" for buffer in interface.arrays}
    grids = [
        arith.at_least(MAX_EXTENTS[axis], extent)
        for step in module.steps
        if isinstance(step, Launch)
        for axis, extent in zip(BLOCK_AXES, step.grid, strict=True)
    ]
    for status, checks in (
        ("BAD_SIZE", [*interface.size_checks(module.temporaries), *dict.fromkeys(grids)]),
        ("BAD_POINTER", interface.pointer_checks(ALIGNMENT)),
    ):
        for check in (check for check in checks if check != arith.TRUE):
            yield f"if (!{_spelt(check, names)}) return TCSCHED_{status};"

    fixed, used = dict(program.fixed), {name for launch in launches for name in launch.buffers}
    places = {buffer.name: given[buffer] for buffer in interface.arrays}
    made = {}
    for buffer in (b for b in program.inputs if b.name in used and not b.shape):
        value = given.get(buffer) or f"({c_type(buffer.dtype)}){fixed[buffer.name] % 2**64}ULL"
        made[buffer.name] = f"holding({value})"
    made |= {b.name: f"allocate({_spelt(bytes_of(b), names)})" for b in module.temporaries}
    has_checks = any(launch.checks for launch in launches)
    yield f"Queue<{len(made) + has_checks}> queue(argument{len(given)});"
    for number, (name, making) in enumerate(made.items()):
        places[name] = f"memory{number}"
        yield f"void* {places[name]} = queue.{making};"
    yield f"void* fault = {'queue.holding(Report{})' if has_checks else 'nullptr'};"
    yield from _steps(module.steps, places, names)
    yield "return queue.finish(fault);"


def _steps(
    steps: Sequence[Step], places: Mapping[str, str], names: Mapping[Var, str]
) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Repeat):
            i, start, stop = f"i{len(names)}", _spelt(step.start, names), _spelt(step.stop, names)
            yield f"for (long long {i} = {start}; {i} < {stop} && queue.is_sound(); {i}++) {{"
            inside = _steps(step.body, places, {**names, step.var: i})
            yield from [*[f"  {line}" for line in inside], "}"]
            continue
        words = [places[name] for name in step.buffers] + [names[var] for var in step.scalars]
        addresses = ", ".join(f"&{word}" for word in words + ["fault"] * step.checks)
        grid = ", ".join(_spelt(extent, names) for extent in step.grid)
        yield "{"
        yield f"  void* arguments[] = {{{addresses or 'nullptr'}}};"
        shape = f"{grid}, dim3{step.block}, {step.dynamic_shared}"
        yield f"  queue.launch({step.name}, {shape}, arguments);"
        yield "}"


def _spelt(formula: Expr, names: Mapping[Var, str]) -> str:
    """A formula of sizes as host code that needs no parentheses around it."""
    parts = [_spelt(part, names) for part in formula.children() if isinstance(part, Expr)]
    match formula:
        case Var():
            return names[formula]
        case Const(value):
            return f"{int(value)}LL"
        case Affine(_, coefs, offset):
            terms = [x if c == 1 else f"{c}LL * {x}" for x, c in zip(parts, coefs, strict=True)]
            return f"({' + '.join(terms + [f'{offset}LL'] * bool(offset))})".replace("+ -", "- ")
        case Binary(op) if op in _FUNCTIONS:
            return f"{_FUNCTIONS[op]}({', '.join(parts)})"
        case Binary(op):
            return f"({f' {op} '.join(parts)})"
        case Compare():
            op, left, right = formula.balanced()
            return f"({_spelt(left, names)} {op} {_spelt(right, names)})"
        case Select():
            return "({} ? {} : {})".format(*parts)
    raise BackendError(f"the size {formula} cannot be exported")
