"""Turns LLVM IR into machine code, and loads that into this process."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, Protocol

import llvmlite.binding

from tcsched.errors import BackendError
from tcsched.hardware.cpu import Processor
from tcsched.hardware.host import host
from tcsched.runtime import cache as disk
from tcsched.support.lock import COMPILING, hold_at_exit, hold_at_fork

# An engine keeps 10 KB for each library that it ever loaded, and ends with the last that is alive.
_LIBRARIES_PER_ENGINE = 16
_library_numbers = itertools.count()
_open_contexts: dict[int, list[Any]] = {}


class Library(Protocol):
    """Loaded code, which is unmapped when this object is dropped."""

    def __getitem__(self, symbol: str) -> int:
        """The address of an exported symbol."""

    def detach(self) -> None:
        """Leaves the code mapped for as long as the process lives."""


@cache
def _llvm() -> Any:
    llvm = llvmlite.binding
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()  # without it, inline assembly aborts the process
    lock = llvmlite.binding.ffi.lib._lock
    hold_at_fork(lock)  # any thread takes this one when it drops a Library
    hold_at_exit(lock)  # exit() destroys tables that a daemon thread may be using
    return llvm


@cache
def _target_machine(target: Processor) -> Any:
    if target.triple != host().target.triple:
        _llvm().initialize_all_targets()
        _llvm().initialize_all_asmprinters()
    backend, features = _llvm().Target.from_triple(target.triple), target.llvm_features
    return backend.create_target_machine(target.cpu, features, reloc="pic", codemodel="small")


@lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    return _llvm().create_lljit_compiler(use_jit_link=True, suppress_errors=True)


@cache
def _passes() -> Any:
    passes = _llvm().create_new_module_pass_manager()  # llvmlite never frees one
    passes.add_sroa_pass()
    return passes


@contextmanager
def _reported(action: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise BackendError(f"LLVM could not {action}: {str(error).strip()}") from None


def _header(target: Processor) -> str:
    layout = _target_machine(target).target_data
    return f'target triple = "{target.triple}" target datalayout = "{layout}" '


@contextmanager
def _parser(target: Processor) -> Iterator[Callable[[str], Any]]:
    """Parses modules into a context of their own, since one keeps every constant that it has seen.

    A context frees its modules. After an interrupt, it is not known which were freed already, so
    the context is leaked: closing it could free a module twice.
    """
    context, modules = _llvm().create_context(), list[Any]()
    _open_contexts[id(modules)] = [context, modules]

    def parse(text: str) -> Any:
        modules.append(_llvm().parse_assembly(_header(target) + text, context))
        return modules[-1]

    def close() -> None:
        for resource in *modules, context:
            resource.close()
        del _open_contexts[id(modules)]

    try:
        yield parse
    except RuntimeError:
        close()
        raise
    close()


def _compiled(text: str, target: Processor, form: str) -> Any:
    """The "object" or "assembly" of a module whose stack slots were turned into registers."""
    with COMPILING, _reported("compile the kernel"), _parser(target) as parse:
        llvm, machine, module = _llvm(), _target_machine(target), parse(text)
        module.verify()
        # A builder cannot serve twice: a run leaves it pointers into that run's stack.
        with (
            llvm.create_pipeline_tuning_options() as options,
            llvm.create_pass_builder(machine, options) as builder,
        ):
            _passes().run(module, builder)
        return machine.emit_object(module) if form == "object" else machine.emit_assembly(module)


def assembly(text: str, target: Processor) -> str:
    """The assembly of a module for any target, as it would be compiled there."""
    return str(_compiled(text, target, "assembly"))


def version() -> str:
    return f"{llvmlite.__version__} {llvmlite.binding.llvm_version_info}"


def object_code(text: str, target: Processor) -> bytes:
    """A module as an object file, from the cache if it is there."""
    key = disk.key(text, target.triple, target.cpu, target.features, version())
    code = disk.read(key)
    if code is None:
        code = bytes(_compiled(text, target, "object"))
        disk.write(key, code)
    return code


def linked_object(texts: Sequence[str], target: Processor, entry: str, name: str) -> bytes:
    """Several modules as one object file, whose one strong symbol is `entry`, renamed to `name`."""
    with COMPILING, _reported("compile the kernel"), _parser(target) as parse:
        module = parse(texts[0])
        for text in texts[1:]:
            module.link_in(parse(text))
        main = module.get_function(entry)
        for value in [*module.functions, *module.global_variables]:
            if not (value.is_declaration or value.name == entry or "weak" in value.linkage.name):
                value.name, value.linkage = f"{name}.{value.name}", "internal"
        main.name = name
        whole = str(module)
    return object_code(whole, target)


def load(text: str, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> Library:
    """Compiles a module for the host. It may call `imports` and whatever the process has loaded."""
    return link(object_code(text, host().target), exports, imports)


def link(code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> Library:
    with COMPILING, _reported("load the kernel"):
        builder = _llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        number = next(_library_numbers)
        library: Library = builder.link(_engine(number // _LIBRARIES_PER_ENGINE), f"tc{number}")
    return library
