"""The header of an exported function, which is both C99 and C++."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

from tcsched.codegen.cuda.abi import ALIGNMENT
from tcsched.expr.nodes import Buffer
from tcsched.expr.types import DType
from tcsched.hardware.cpu import Processor
from tcsched.hardware.gpu import Gpu
from tcsched.hardware.processors import portable
from tcsched.targets.export.interface import Interface, Status

_MEANINGS = {
    Status.OK: "the call succeeded",
    Status.BAD_SIZE: "the sizes break a rule; nothing ran",
    Status.BAD_POINTER: "an array is null, misaligned or overlaps an output; nothing ran",
    Status.BAD_SUBSCRIPT: "a subscript was out of range; the outputs are undefined",
    Status.NO_MEMORY: "memory ran out; on the CPU, nothing was written",
    Status.WRONG_PROCESSOR: "this processor lacks an instruction; nothing ran",
    Status.CUDA_ERROR: "a CUDA call failed, and cudaGetLastError() says why",
    Status.OVERFLOW: "a result does not fit in its type; the outputs are undefined",
}


def header_file(interface: Interface, hardware: Processor | Gpu) -> str:
    on_gpu = isinstance(hardware, Gpu)
    guard = f"TCSCHED_EXPORTED_{interface.name}"
    # Users' names are identifiers, so in a comment they are text, even a keyword or a macro's name.
    declared = [f"{kind} /* {name} */" for kind, name in parameters(interface, on_gpu)]
    lines = [
        "/* Written by tcsched. */",
        f"#ifndef {guard}",
        f"#define {guard}",
        "",
        "#include <stdbool.h>",
        "#include <stdint.h>",
        "",
        *_statuses([x for x in Status if x < Status.OVERFLOW]),
        *_statuses([Status.OVERFLOW]),  # apart, as this header may follow one that lacks it
        "",
        "#ifdef __cplusplus",
        'extern "C" {',
        "#endif",
        "",
        *["struct CUstream_st; /* a cudaStream_t points to one */", ""] * on_gpu,
        "/*",
        *[f" * {line}".rstrip() for line in _manual(interface, hardware)],
        " */",
        f"int {interface.name}(" + ",".join(f"\n    {item}" for item in declared) + ");",
        "",
        "#ifdef __cplusplus",
        "}",
        "#endif",
        "",
        "#endif",
    ]
    return "\n".join(lines) + "\n"


def _statuses(group: list[Status]) -> list[str]:
    lines = [f"#define TCSCHED_{x.name:15} {x.value} /* {_MEANINGS[x]} */" for x in group]
    return [f"#ifndef TCSCHED_{group[0].name}", *lines, "#endif"]


def c_type(dtype: DType) -> str:
    if dtype.is_short_float:
        return "uint16_t"
    return f"{dtype}_t" if dtype.is_integer else str(dtype)


def parameters(interface: Interface, on_gpu: bool) -> Iterator[tuple[str, str]]:
    """The C type and the user's name of each."""
    for buffer in interface.inputs:
        kind = c_type(buffer.dtype)
        yield f"const {kind} *" if buffer.shape else kind, buffer.name
    yield from [(f"{c_type(b.dtype)} *", b.name) for b in interface.program.outputs]
    yield from [("int64_t", var.name) for var in interface.sizes + interface.strides]
    yield from [("struct CUstream_st *", "stream")] * on_gpu


def _manual(interface: Interface, hardware: Processor | Gpu) -> Iterator[str]:
    program = interface.program
    width = max(len(buffer.name) for buffer in interface.inputs + program.outputs)
    for buffer in interface.inputs + program.outputs:
        role = "in" if buffer in interface.inputs else "out"
        role = "in, out" if buffer in program.accumulated else role
        yield f"{buffer.name:{width}}  {role:7}  {_layout(buffer)}"
    for paragraph in _paragraphs(interface, hardware):
        yield from ["", *textwrap.wrap(paragraph, 96)]


def _layout(buffer: Buffer) -> str:
    kind = f"{buffer.dtype} (its 16 bits)" if buffer.dtype.is_short_float else str(buffer.dtype)
    if not buffer.shape:
        return kind
    order = "row-major" if buffer.strides is None else f"strides ({_listed(buffer.strides)})"
    return f"{kind}, shape ({_listed(buffer.shape)}), {order}"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _paragraphs(interface: Interface, hardware: Processor | Gpu) -> Iterator[str]:
    program = interface.program
    yield (
        "A pointer is to element (0, ..., 0), and strides count elements. No output may overlap "
        "itself or any other array. It returns TCSCHED_OK or another status from above."
    )
    for name, value in program.neutral.items():
        yield f"The result is folded into what {name} holds. Fill it with {value} to start afresh."
    if program.fixed:
        yield f"Compiled in: {_listed(f'{name} = {value}' for name, value in program.fixed)}."
    if interface.sizes:
        rules = [f"0 <= {_listed(interface.sizes)} <= {interface.greatest}"]
        rules += map(str, interface.conditions)
        yield f"Sizes: {'; '.join(rules)}; at most 2^56 elements in a tensor."
    if interface.sampled:
        yield f"The schedule was proved at sample values of {_listed(interface.sampled)}, not all."
    if isinstance(hardware, Gpu):
        yield (
            f"For sm_{hardware.architecture}. Arrays are on the current device, at multiples of "
            f"{ALIGNMENT} bytes. The work is queued on the stream. The call waits for it only if "
            "subscripts must be checked."
        )
    else:
        needs = _listed(sorted(portable(hardware).enabled))
        yield (
            f"For {hardware.triple}, tuned for {hardware.cpu}. It needs {needs}. Link with "
            "-pthread -lm. Parallel loops use the CPUs that the process may run on, up to "
            "OMP_NUM_THREADS, or else TCSCHED_NUM_THREADS threads if that is set. Any thread may "
            "call it, and so may the child of a fork."
        )
