"""Signals reach Python while a kernel runs, and a handler that raises stops it."""

import ctypes
import textwrap

import numpy as np
import pytest

import tcsched as tc
from tcsched.codegen.llvm import polling
from tcsched.codegen.llvm.emit import emit
from tcsched.codegen.llvm.work import Meter
from tcsched.expr import arith
from tcsched.expr.nodes import Var
from tcsched.expr.stmt import Block, For
from tcsched.hardware.host import host
from tcsched.loopnest.nest import state_of
from tcsched.runtime.cpu.entry import NativeCode
from tests.devices import machine_for
from tests.runtime.cpu.modules import HAS_MALLINFO, run_script

# Each kernel here would run for hours, so one that is not stopped ends its process by an alarm.
PRELUDE = """
import os, signal, sys, threading
import numpy as np, pytest, tcsched as tc
from tcsched.runtime.cpu import entry

entry._PATIENCE_NS = 2_000_000
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.alarm(40)

def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)

def is_in_a_kernel(frame):
    return (frame.f_code.co_filename, frame.f_code.co_name) == (entry.__file__, "run")

def once_in_a_kernel(action):
    def watch(main=threading.main_thread().ident):
        while not is_in_a_kernel(sys._current_frames()[main]):
            threading.Event().wait(0.002)
        threading.Event().wait(0.01)
        action()
    (thread := threading.Thread(target=watch)).start()
    return thread

def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)

def interrupt(call, *inputs, **keywords):
    thread = once_in_a_kernel(ctrl_c)
    with pytest.raises(KeyboardInterrupt) as caught:
        call(*inputs, **keywords)
    thread.join()
    assert caught.traceback[-1].name == "run"

PAIRS = "def f(float(N) X) -> (Y) { Y(i) +=! abs(X(i) - X(j) + 1) }"
"""


def run(script):
    return run_script(PRELUDE + textwrap.dedent(script), TCSCHED_NUM_THREADS="3")


def test_hazard_40_ctrl_c_stops_any_nest():
    run("""
    n = 10**7
    interrupt(tc.define(PAIRS).compile((n,)), np.ones(n, np.float32))
    op = tc.define(PAIRS, dynamic=["N"])
    loops = lambda: op.loop_nest((9,))
    for nest in [
        None,
        loops(),
        loops().parallel("Y.i"),
        loops().reorder("Y.j", "Y.i").parallel("Y.i").split("Y.j", 4).unroll("Y.j_inner"),
    ]:
        kernel = op.compile((9,), schedule=nest and nest.schedule)
        interrupt(kernel, np.ones(n, np.float32))
        assert kernel(np.ones(999, np.float32)).tolist() == [999] * 999

    # One loop, of a constant length, and then of one that was not known when it was compiled.
    line = tc.define("def f(float(N) X) -> (s) { s max=! X(i) * i }")
    interrupt(line.compile(ones(2**45), schedule=tc.Schedule()), ones(2**45))
    x = tc.Buffer("X", "float32", (tc.Var("M"), tc.Var("N")))
    rows = tc.Reduce("Y", x.shape[:1], tc.Sum, lambda m, k: x[m, k], x.shape[1:])
    for nest in tc.LoopNest([rows]), tc.LoopNest([rows]).parallel("Y.m"):
        kernel = tc.build(nest, schedule=tc.Schedule())
        assert kernel(ones(2, 5)).tolist() == [5, 5]
        interrupt(kernel, ones(2, 2**45))
    """)


def test_hazard_40_the_caller_listens_while_it_waits_for_a_worker():
    run("""
    from tests.runtime.cpu.modules import parallel_module, arrival
    from tcsched.runtime.cpu.entry import NativeCode
    # The caller leaves the task at once, and the worker stays until it is told to stop.
    module = parallel_module(extra="@report = global ptr null", on_start=arrival(2) + '''
      %report = load ptr, ptr @report
      %place = getelementptr ptr, ptr %worker, i64 1
      store ptr %report, ptr %place
      %number = load i64, ptr %worker
      %poll.at = getelementptr ptr, ptr %report, i64 3
      %poll = load ptr, ptr %poll.at
      %is.caller = icmp eq i64 %number, 0
      br i1 %is.caller, label %done, label %stay
    stay:
      %stop = call i1 %poll(ptr %report)
      br i1 %stop, label %done, label %stay
    never:''')
    text = module.text.replace("%arguments) {", "%arguments, ptr %r) { store ptr %r, ptr @report")
    text = text.replace("ret i32 0", "%status = load i32, ptr %r  ret i32 %status")
    code = NativeCode(type(module)(text, module.variables, ()))
    interrupt(code.bind({"count": 2}), (), (np.zeros(1, np.int64),))
    """)


def test_hazard_40_a_handler_that_returns_costs_no_result():
    run("""
    op = tc.define("def f(float(N) X) -> (Y) { Y(i) max=! X(i) - X(j) }", dynamic=["N"])
    op = tc.build(op.loop_nest((9,)).parallel("Y.i").vectorize("Y.j"))
    small, seen = np.float32([1, 3]), []
    op(small)

    def handler(number, frame):
        with np.errstate(all="ignore"):
            np.float32(np.inf) - np.ones(3, np.float32)  # NumPy clears the processor's flags
        seen.append((is_in_a_kernel(frame), op(small).tolist()))

    signal.signal(signal.SIGPROF, handler)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    x = np.arange(8000, dtype=np.float32)
    while seen.count((True, [0, 2])) < 3:  # a call that runs no handler inside gives one at most
        seen.clear()
        x = np.arange(len(x) * 3 // 2, dtype=np.float32)
        assert (op(x) == x).all()
    signal.setitimer(signal.ITIMER_PROF, 0)
    """)


def test_hazard_40_other_threads_finish_their_kernels():
    run("""
    op, results, is_over = tc.define(PAIRS), [], threading.Event()
    x, endless = np.ones(20_000, np.float32), np.ones(10**7, np.float32)
    op(x)

    def work():
        while not is_over.is_set():
            results.append((op(x) == len(x)).all())

    (thread := threading.Thread(target=work, daemon=True)).start()
    for _ in range(2):
        interrupt(op, endless)
    is_over.set()
    thread.join()
    assert results and all(results)
    """)


@pytest.mark.skipif(not HAS_MALLINFO, reason="needs glibc")
def test_hazard_40_an_interrupt_leaks_nothing_and_undoes_what_can_fail():
    run("""
    from benchmarks.endurance import heap_bytes
    op = tc.define('''def f(float(N) X, int32(K) G) -> (float(4) S) {
        S(G(k)) += 1
        T(i, j) = X(i) * X(j)
        U(i) +=! T(i, j)
        S(G(k)) += U(i)
    }''')
    x, g, s = np.ones(4 * 10**6, np.float32), np.int32([0, 1]), np.full(4, 100, np.float32)
    kernel = tc.build(op.loop_nest(x, g).compute_at("T", "U.i").parallel("U.i"))
    interrupt(kernel, x, g, outputs=s)
    before = heap_bytes()
    for _ in range(3):
        interrupt(kernel, x, g, outputs=s)
    assert heap_bytes() - before < x.nbytes // 2 and s.tolist() == [100] * 4
    """)


def test_hazard_40_an_interrupt_spares_totals_and_inputs():
    run("""
    x, y = np.ones(10**6, np.float32), np.full(10**6, 100, np.float32)
    for _ in range(2):  # the second kernel comes from the disk
        op = tc.define(PAIRS.replace("+=!", "+="))
        interrupt(op, x, outputs=y)
        assert (y == 100).all()
    interrupt(tc.define(PAIRS), y, outputs=y)
    assert (y == 100).all()
    """)


def polls_of(nest, inputs, **sizes):
    """The results of a nest, and how many times it polled."""
    calls = []
    poll = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(lambda _: calls.append(0) or False)
    code = NativeCode(emit(state_of(nest).lower_for_cpu(), host().target))
    output = tc.build(nest, "reference").prepare_outputs(*inputs)
    words = [x.ctypes.data for x in (*inputs, output)] + [sizes[x] for x in code.object.variables]
    report = np.int64([0, 0, 0, ctypes.cast(poll, ctypes.c_void_p).value])
    kernel = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    arguments = np.int64(words)
    assert kernel(code._library["kernel"])(arguments.ctypes.data, report.ctypes.data) == 0
    return output, len(calls)


@pytest.mark.parametrize("dynamic", [(), ("M", "K")])
@pytest.mark.parametrize("shape", [(2_000_001, 3), (6001, 1000)])
def test_polls_are_about_a_chunk_of_work_apart(shape, dynamic):
    op = tc.define("def f(int8(M, K) A) -> (Y) { Y(m) +=! A(m, k) }", dynamic=dynamic)
    a = np.random.default_rng(0).integers(-9, 9, shape, np.int8)
    result, count = polls_of(op.loop_nest(a), [a], M=shape[0], K=shape[1])
    assert (result == a.sum(1)).all()
    assert 1 <= count * polling.CHUNK / a.size <= 30


def test_small_kernels_and_inner_loops_do_not_poll():
    text = "def f(float(M, K) A, float(K, N) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) }"
    target = machine_for("cpu:haswell").target

    def sites(size, dynamic=()):
        nest = tc.define(text, dynamic=dynamic).loop_nest((size, size), (size, size))
        return emit(state_of(nest).lower_for_cpu(), target).text.count(".poll:")

    assert (sites(40), sites(1000), sites(40, ["M", "K"])) == (0, 1, 1)


@pytest.mark.parametrize("dynamic", [(), ("N",)])
@pytest.mark.parametrize("mask", ["k < i * j", "k < i / (j + 1)", "k >= i % (j + 1)"])
def test_a_loop_that_ends_at_a_product_or_a_quotient_of_indices_does_not_poll(mask, dynamic):
    body = f"Y(i, j, k) = {mask} ? X(k) : 0 where i in 0:N, j in 0:200, k in 0:N"
    op = tc.define(f"def f(float(N) X) -> Y {{ {body} }}", dynamic=dynamic)
    nest = op.loop_nest((300,)).vectorize("Y.k")
    code = emit(state_of(nest).lower_for_cpu(), machine_for("cpu:haswell").target)
    assert code.text.count(".poll:") == 1


@pytest.mark.parametrize(("op", "most"), [("*", 900 * 30), ("/", 900), ("%", 29)])
def test_the_meter_counts_every_iteration_up_to_a_product_or_a_quotient(op, most):
    i, j, k = map(Var, "ijk")
    meter, around = Meter(frozenset()), {i: (0, 900), j: (0, 30)}
    loop = For(k, arith.ZERO, arith.binary(op, i, j), Block(()))
    assert int(meter.trips(loop, around)) == most
