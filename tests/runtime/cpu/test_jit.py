import ctypes
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.endurance import heap_bytes
from tcsched.errors import BackendError
from tcsched.hardware.cpu import Processor
from tcsched.hardware.host import host
from tcsched.runtime.cpu import jit
from tests.runtime.cpu.modules import HAS_MALLINFO, run_script

DOUBLING = """
define void @f(ptr %p) {
  %x = load <16 x float>, ptr %p, align 1
  %y = fadd <16 x float> %x, %x
  store <16 x float> %y, ptr %p, align 1
  ret void
}"""


def returning(number):
    return f"define i64 @f() {{ ret i64 {number} }}"


def value_of(library):
    return ctypes.CFUNCTYPE(ctypes.c_int64)(library["f"])()


def test_libraries_with_one_symbol_name_stay_apart_across_threads():
    with ThreadPoolExecutor(4) as threads:
        libraries = list(threads.map(lambda n: jit.load(returning(n), ["f"]), range(12)))
    assert [value_of(library) for library in libraries] == list(range(12))


def test_code_can_call_libm():
    text = """declare double @erf(double)
    define double @f(double %x) { %y = call double @erf(double %x) ret double %y }"""
    library = jit.load(text, ["f"])
    function = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(library["f"])
    assert function(0.3) == pytest.approx(math.erf(0.3))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("define nonsense", "expected type"),
        ("define i32 @f() { %x = add i32 %y, 1 %y = add i32 1, 1 ret i32 %x }", "dominate"),
        ("declare void @absent() define void @f() { call void @absent() ret void }", "load"),
    ],
)
def test_bad_ir_is_a_backend_error(text, message):
    with pytest.raises(BackendError, match=message):
        jit.load(text, ["f"])
    assert value_of(jit.load(returning(1), ["f"])) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_dropping_a_library_unmaps_its_code():
    def is_executable(address):
        lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [[int(end, 16) for end in line[0].split("-")] for line in lines if "x" in line[1]]
        return any(start <= address < stop for start, stop in spans)

    library = jit.load(returning(5), ["f"])
    address = library["f"]
    assert is_executable(address)
    del library
    assert not is_executable(address)


@pytest.mark.skipif(not HAS_MALLINFO, reason="asks glibc")
def test_dropped_libraries_leave_nothing_and_older_ones_live_on():
    kept, code = jit.load(returning(7), ["f"]), jit.object_code(returning(8), host().target)
    before = heap_bytes()
    for _ in range(320):
        assert value_of(jit.link(code, ["f"])) == 8
    assert heap_bytes() - before < 1 << 20 and value_of(kept) == 7


def test_an_interrupt_in_any_call_of_llvm_frees_nothing_twice():
    script = f"""
        import gc, itertools, sys
        from llvmlite.binding import ffi
        from tcsched.runtime.cpu import jit
        from tcsched.hardware.host import host
        call, texts = ffi._lib_fn_wrapper.__call__, [{returning(1)!r}, "@g = global i8 0"]
        def interrupted(function, *arguments):
            result = call(function, *arguments)
            # llvmlite itself would free a string twice.
            if function is not ffi.lib.LLVMPY_DisposeString and next(calls) == last:
                raise KeyboardInterrupt
            return result
        ffi._lib_fn_wrapper.__call__, sys.unraisablehook = interrupted, lambda _: None
        jit.disk.read = lambda key: None
        calls, last = itertools.count(), -1
        jit.linked_object(texts, target := host().target, "f", "h")
        gc.freeze()
        for last in range(total := next(calls)):
            calls = itertools.count()
            try:
                jit.linked_object(texts, target, "f", "h")
            except KeyboardInterrupt as error:
                error.cycle = error
            gc.collect()
        print(total > 30)
    """
    assert run_script(script, MALLOC_PERTURB_="165") == "True"


@pytest.mark.skipif(sys.platform != "linux", reason="calls __cxa_atexit")
def test_exit_waits_for_a_daemon_thread_to_leave_llvm():
    """The process lingers after LLVM's destructors, as it would in those of other libraries."""
    script = """
        import atexit, ctypes, os, threading
        libc, asked, done = ctypes.CDLL(None), threading.Event(), threading.Event()
        libc["__cxa_atexit"](libc.usleep, ctypes.c_void_p(300_000), None)
        atexit.register(lambda: (asked.set(), done.wait()))  # runs after tcsched's own
        from llvmlite.binding import ffi
        from tcsched.runtime.cpu import jit
        from tcsched.hardware.host import host
        body = "".join(f"%v{n + 1} = fdiv double %v{n}, {n}.5 " for n in range(3000))
        text = f"define double @f(double %v0) {{ {body} ret double %v3000 }}"
        emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory
        def announced(*arguments, call=emit._cfn):
            done.set()
            result = call(*arguments)
            os.write(1, b"whole")
            return result
        emit._cfn = announced
        jit._llvm()
        def compile():
            asked.wait()
            jit.assembly(text, host().target)
        threading.Thread(target=compile, daemon=True).start()
    """
    assert run_script(script) == "whole"


@pytest.mark.parametrize(
    ("target", "register", "additions"),
    [
        (Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"), "%zmm", 1),
        (Processor("x86_64-unknown-linux-gnu", "haswell", "+avx2"), "%ymm", 2),
        (Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), ".4s", 4),
    ],
)
def test_vectors_use_the_full_width_of_any_target(target, register, additions):
    lines = jit.assembly(DOUBLING, target).splitlines()
    assert sum("add" in line and register in line for line in lines) == additions


def test_stack_slots_become_registers():
    text = "define i64 @f(i64 %x) { %s = alloca i64 store i64 %x, ptr %s "
    text += "%y = load i64, ptr %s ret i64 %y }"
    assert "%rsp" not in jit.assembly(text, Processor("x86_64-unknown-linux-gnu", "", ""))


def test_an_unknown_processor_is_a_backend_error():
    with pytest.raises(BackendError, match="triple"):
        jit.assembly(DOUBLING, Processor("abacus", "", ""))


def test_objects_are_cached_by_text_and_target(tmp_path, monkeypatch):
    monkeypatch.setenv("TCSCHED_CACHE_DIR", str(tmp_path))
    targets = [Processor("x86_64-unknown-linux-gnu", "", features) for features in ("", "+avx")]
    cases = [(DOUBLING, targets[0]), (DOUBLING, targets[1]), (returning(1), targets[0])]
    objects = [jit.object_code(*case) for case in cases]
    assert len(set(objects)) == 3
    monkeypatch.delattr(jit, "_compiled")
    assert [jit.object_code(*case) for case in cases] == objects
