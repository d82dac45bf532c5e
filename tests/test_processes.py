"""Operators among threads, across fork(), at exit, and when memory runs out."""

import inspect
import itertools
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from benchmarks.endurance import kinds_of_call, repeat, small_objects
from tcsched.op import operator_of
from tcsched.runtime.cpu import entry
from tcsched.support import table
from tcsched.support.lock import COMPILING
from tests.helpers import numbers
from tests.runtime.cpu.modules import HAS_MALLINFO, run_script

ROWS = "def rows(float(M,K) X) -> (Y) { Y(m) +=! X(m,k) }"
START = f"""
        import numpy as np, tcsched as tc, threading
        from tests.runtime.cpu.modules import *
        op, x = tc.define({ROWS!r}), np.ones((512, 512), np.float32)
        parallel = op.loop_nest(x).parallel("Y.m").schedule
        def check(rows=512):
            assert op(x[:rows], schedule=parallel).tolist() == [512] * rows
"""


def run_with_op(script):
    return run_script(START + script, TCSCHED_NUM_THREADS="3")


@pytest.fixture
def hasty_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_threads_define_build_and_call_at_once(hasty_threads, monkeypatch):
    """The table is so small that kernels are dropped while other threads use them."""
    monkeypatch.setattr(table, "LIMIT", 2)
    shared, start = tc.define(ROWS), threading.Barrier(6)

    def job(number):
        x, n = numbers(300 + number % 3, 100), 3 + number
        start.wait()
        for op in [shared] * 10 + [tc.define(ROWS, dynamic=("M",))]:
            assert_array_equal(op(x), x.sum(1))
            assert_array_equal(op(x, outputs=np.empty(len(x), np.float32)), x.sum(1))
        eye = tc.Compute("eye", (n, n), lambda i, j: tc.where(i == j, 1.0, 0.0))
        assert_array_equal(tc.build(tc.LoopNest([eye]))(), np.eye(n))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(job, range(6)))


def test_only_the_thread_inside_a_formula_gets_symbolic_comparisons():
    def formula(i):
        with ThreadPoolExecutor(1) as threads:
            assert threads.submit(lambda: (i == i + 0, i == i + 1)).result() == (True, False)
        return tc.where(i == 1, 5.0, 0.0)

    nest = tc.LoopNest([tc.Compute("Y", (3,), formula)])
    assert tc.build(nest, "reference")().tolist() == [0, 5, 0]


def test_threads_that_want_one_kernel_compile_it_once():
    op, start = tc.define(ROWS), threading.Barrier(4)
    with ThreadPoolExecutor(4) as threads:
        kernels = list(threads.map(lambda _: (start.wait(), op.compile((9, 9)))[1], range(4)))
    assert len(set(kernels)) == 1


def test_a_kernel_that_is_evicted_as_it_starts_stays_mapped(monkeypatch):
    monkeypatch.setattr(table, "LIMIT", 1)
    op, x, enter = tc.define(ROWS), numbers(5, 7), entry._builtin()

    def evicting(*arguments):
        if len(arguments[1][0]) == 5:
            assert_array_equal(op(x[:3]), x[:3].sum(1))
        return enter(*arguments)

    monkeypatch.setattr(entry, "_builtin", lambda: evicting)
    assert_array_equal(op(x), x.sum(1))
    assert len(operator_of(op).kernels) == 1


def test_a_call_while_another_thread_is_importing_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", type(sys)("torch"))
    assert tc.define(ROWS)([[1, 2]], target="reference").tolist() == [3]


def test_an_interrupted_compilation_leaves_the_op_usable(monkeypatch):
    def interrupt(frame, event, _):
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            return  # it may be closing, and Python ignores an exception there
        if event == "call" and "tcsched" in frame.f_code.co_filename and next(calls) == last:
            raise KeyboardInterrupt

    def is_free():
        return COMPILING.acquire(timeout=30) and not COMPILING.release()

    op = tc.define(ROWS)
    op(numbers(40, 30))
    for number in itertools.count():
        x, calls, last = numbers(41 + number, 30), itertools.count(), 3 * 4**number
        sys.setprofile(interrupt)
        try:
            op(x)
            break
        except KeyboardInterrupt:
            with ThreadPoolExecutor(1) as threads:
                assert threads.submit(is_free).result()
        finally:
            sys.setprofile(None)
        assert_array_equal(op(x), x.sum(1))
    assert number > 3


def test_hazard_18_calls_before_and_after_a_fork():
    script = """
        check()
        child = os.fork()
        signal.alarm(10)
        check()
        if not child:
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run_with_op(script) == "0"


def test_a_child_forked_while_other_threads_compile_and_call():
    script = """
        def repeat(job):
            for n in range(1, 500):
                job(n)
                time.sleep(0.001)
        check()
        for job in check, lambda n: [check() for _ in range(50)]:
            threading.Thread(target=repeat, args=[job], daemon=True).start()
        for rows in range(500, 504):
            time.sleep(0.01)
            print(in_child(lambda: (check(), check(rows), meeting(3))), end="")
    """
    assert run_with_op(script) == "0000"


def test_a_child_forked_while_another_thread_waits_to_bind_its_kernel():
    script = """
        from tcsched.support.lock import COMPILING
        kernel = op.compile(x)
        kernel(x.T, outputs=np.empty(1024, np.float32)[::2])
        with COMPILING:
            (thread := threading.Thread(target=kernel, args=[x.T])).start()
            wait_until(lambda: "remember" in (stack := str(traceback.extract_stack(
                sys._current_frames()[thread.ident]))) or "lock.py" in stack)
            print(in_child(check))
    """
    assert run_with_op(script) == "0"


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_pools_of_processes(method):
    script = f"""
        import functools, multiprocessing
        check()
        with multiprocessing.get_context({method!r}).Pool(2) as pool:
            results = pool.map(functools.partial(op, schedule=parallel), [x, 2 * x])
            results.append(pool.apply(op.compile(x, schedule=parallel), [3 * x]))
        check()
        print([set(result.tolist()) for result in results])
    """
    assert run_with_op(script) == "[{512.0}, {1024.0}, {1536.0}]"


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:This process")
def test_the_workers_of_a_data_loader():
    torch = pytest.importorskip("torch")
    op, x = tc.define(ROWS), torch.ones(512, 512)
    parallel = op.loop_nest(x).parallel("Y.m").schedule

    def sums(batch):
        return op(x[: batch[0]], schedule=parallel)

    sums([512])
    how = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    loader = torch.utils.data.DataLoader([512, 100, 512], collate_fn=sums, **how)
    assert [y.tolist() for y in loader] == [[512] * 512, [512] * 100, [512] * 512]


def test_exit_with_daemon_threads_in_kernels_and_calls_from_atexit():
    script = """
        import atexit
        def forever():
            while True:
                check()
        check()
        threading.Thread(target=forever, daemon=True).start()
        threading.Thread(target=meeting, args=[99], daemon=True).start()  # which never ends
        atexit.register(lambda: (check(), check(7), print("at exit")))
        time.sleep(0.05)
    """
    assert run_with_op(script) == "at exit"


@pytest.mark.skipif(not HAS_MALLINFO, reason="asks glibc")
def test_a_failed_allocation_is_a_memory_error_and_leaks_nothing():
    script = """
        import resource
        from benchmarks.endurance import heap_bytes
        n = 1 << 24
        fill = f"T(i) = X(0) where i in 0:{n}"
        result = tc.define(f"def f(float(N) X) -> (T) {{ {fill} }}")
        temporary = tc.define(f'''def f(float(N) X) -> (Y) {{
            S(i) = X(0) where i in 0:{n // 16} {fill} Y = S(int32(X(0))) + T(int32(X(0))) }}''')
        scratch = tc.define(f'''def f(float(N) X) -> (Y) {{
            T(j,i) = X(j) where i in 0:{n} Y(j) max=! T(j,i) }}''')
        ones, big = np.ones(3, np.float32), np.ones(n, np.float32)
        local = scratch.loop_nest(ones).compute_at("T", "Y.j").parallel("Y.j").schedule
        shift = tc.define("def f(float(N) X) -> (Y) { Y(i) = X(i) }")
        calls = [
            lambda: result(ones)[-1],
            lambda: temporary(ones, schedule=tc.Schedule()) - 1,
            lambda: scratch(ones, schedule=local)[-1],
            lambda: shift(big[1:], outputs=big[:-1])[0],
        ]
        def failures():
            count = 0
            for call in calls * 10:
                try:
                    call()
                except MemoryError:
                    count += 1
            return count
        print(*[int(call()) for call in calls])
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (32 << 20), -1))
        before = heap_bytes()
        print(failures(), heap_bytes() - before < 1 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        print(*[int(call()) for call in calls])
    """
    assert run_with_op(script).splitlines() == ["1 1 1 1", "40 True", "1 1 1 1"]


def test_repeated_calls_of_each_kind_keep_no_objects():
    calls = kinds_of_call()
    for call in calls.values():
        repeat(call, 600)
    before = small_objects()
    for call in calls.values():
        repeat(call, 600)
    assert small_objects() - before < 300
