"""An object file: the C function, the kernel behind it, and the thread pool."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from pathlib import Path
from string import Template

from tcsched.codegen.llvm import abi
from tcsched.codegen.llvm.emit import emit
from tcsched.codegen.llvm.ir import I1, I32, I64, PTR, Type, Value, Writer
from tcsched.codegen.llvm.values import Values
from tcsched.expr import arith
from tcsched.expr.nodes import Expr
from tcsched.expr.stmt import Function
from tcsched.expr.types import DType
from tcsched.hardware.cpu import Processor, pinned
from tcsched.hardware.host import MAX_THREADS
from tcsched.hardware.processors import baseline, portable
from tcsched.runtime.cpu import jit, pool
from tcsched.targets.export.interface import Interface, Status, address_of
from tcsched.targets.export.support import SUPPORTED, support_test

_ENTRY = "tcsched_entry"

# RTLD_LAZY | RTLD_NOLOAD, RTLD_DEFAULT and _SC_NPROCESSORS_ONLN.
_LINUX = {"no_load": 0x1 | 0x4, "anywhere": 0, "online": 84}
_DARWIN = {"no_load": 0x1 | 0x10, "anywhere": -2, "online": 58}
_ALL_CPUS = "define internal i64 @narrowed(i64 %online) nounwind {\n  ret i64 %online\n}"


def object_file(interface: Interface, function: Function, hardware: Processor) -> bytes:
    # Only the kernel may use more than every processor has: the entry runs before its own test,
    # and the pool may come to serve another object's kernel.
    target, plain = portable(hardware), baseline(hardware)
    module = emit(function, target, polls=False)
    text, others = module.text, [_entry(interface, module, plain), support_test(target)]
    if f"@{abi.PARALLEL}(" in text:
        shared, parts = _shared_pool(plain)
        text = text.replace(f"@{abi.PARALLEL}(", f"@{shared}(")
        others += parts
    texts = [pinned(text, target), *[pinned(other, plain) for other in others]]
    return jit.linked_object(texts, target, _ENTRY, interface.name)


def _shared_pool(target: Processor) -> tuple[str, list[str]]:
    """The name of the pool's one weak symbol, and the modules behind it.

    The name is a digest of the code, so objects share a pool exactly if they agree on its insides.
    """
    is_darwin = "apple" in target.triple
    here = Path(__file__).parent
    linux = [here / "linux.ll", Path(pool.__file__).with_name("openmp.ll")]
    start = "".join(file.read_text() for file in [here / "threads.ll", *linux * (not is_darwin)])
    start += _ALL_CPUS * is_darwin
    inside = pool.source(target)
    name = f"tcsched_pool_{hashlib.sha256((inside + start).encode()).hexdigest()[:16]}"
    constants = _DARWIN if is_darwin else _LINUX
    return name, [inside, Template(start).substitute(constants, name=name, max_threads=MAX_THREADS)]


def _passed_as(dtype: DType) -> Type:
    return Type(str(dtype) if dtype.is_float and dtype.bits > 16 else f"i{dtype.bits}")


def _entry(interface: Interface, module: abi.LlvmModule, target: Processor) -> str:
    """Checks the arguments, and packs them into the words that the kernel takes."""
    program, declarations = interface.program, dict[str, str]()
    writer = Writer(declarations)
    values = Values(writer, target, [], writer.slot(abi.REPORT))
    writer.line(f"store i32 {Status.OK.value}, {values.status}")
    parameters: list[Value] = []

    def parameter(kind: Type) -> Value:
        parameters.append(Value(writer, kind, f"%argument{len(parameters)}"))
        return parameters[-1]

    def require(checks: Iterable[Expr], status: Status) -> None:
        for check in checks:
            values.fail_if(values.value(arith.unary("!", check)), status.value)

    words, fixed = [], dict(program.fixed)
    for buffer in program.inputs + program.outputs:
        if buffer in interface.arrays:
            words.append(parameter(PTR))
            values.variables[address_of(buffer)] = words[-1].convert("ptrtoint", "i64")
            continue
        kind = _passed_as(buffer.dtype)
        value = f"{kind} {fixed[buffer.name]}" if buffer.name in fixed else parameter(kind)
        words.append(writer.slot(kind, 8))
        writer.line(f"store {value}, {words[-1]}")
    variables = {var: parameter(I64) for var in interface.sizes + interface.strides}
    values.variables |= variables
    by_name = {var.name: value for var, value in variables.items()}
    words += [by_name[name] for name in module.variables]

    runs_here = writer.effect(I1, writer.call_text(SUPPORTED, I1))
    values.fail_if(~runs_here, Status.WRONG_PROCESSOR.value)
    require(interface.size_checks(), Status.BAD_SIZE)
    require(interface.pointer_checks(), Status.BAD_POINTER)
    block = writer.slot(f"[{len(words)} x i64]", 8)
    for number, word in enumerate(words):
        place = writer.effect(PTR, f"getelementptr i64, {block}, i64 {number}")
        writer.line(f"store {word}, {place}")
    outcome = writer.effect(I32, writer.call_text(abi.ENTRY, I32, block, writer.slot(abi.REPORT)))
    values.fail_if(outcome.compare("==", abi.OUT_OF_MEMORY), Status.NO_MEMORY.value)
    for number, fault in enumerate(module.checked, abi.FAILED_CHECK):
        if fault.overflow:
            values.fail_if(outcome.compare("==", number), Status.OVERFLOW.value)
    values.fail_if(outcome.compare("!=", abi.OK), Status.BAD_SUBSCRIPT.value)
    writer.line(f"ret i32 {Status.OK.value}")
    writer.label("exit")
    writer.line(f"ret {writer.effect(I32, f'load i32, {values.status}')}")
    heading = f"i32 @{_ENTRY}({', '.join(map(str, parameters))}) nounwind"
    return "\n".join([writer.finish(heading), *declarations.values()])
