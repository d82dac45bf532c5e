import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tcsched.hardware.cpu import Processor
from tcsched.hardware.host import host
from tcsched.runtime.cpu import jit, pool
from tcsched.runtime.cpu.entry import NativeCode
from tests.runtime.cpu.modules import RANGES, assert_covers, parallel_module, run_script

COUNTS = [0, 1, 2, 3, 7, 64, 1000, 2**32 + 5, 2**63 - 1]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def with_threads(threads, script):
    imports = "from tests.runtime.cpu.modules import *; import resource, threading\nif True:\n"
    return run_script(imports + script, TCSCHED_NUM_THREADS=str(threads))


@pytest.mark.parametrize("count", COUNTS)
def test_ranges_cover_the_count_once(count):
    code = NativeCode(RANGES)
    for _ in range(50):
        assert_covers(code, count)


@pytest.mark.parametrize("threads", [1, 23, 250])
def test_every_thread_takes_part_whether_it_was_spinning_or_asleep(threads):
    script = f"""
        code = NativeCode(RANGES)
        for pause in [0, 0, 0.0001, 0.02]:
            time.sleep(pause)
            ids = meeting({threads}, "%id = call i64 @pthread_self() store i64 %id, ptr %mine",
                          "declare i64 @pthread_self()")
            assert len(set(ids)) == {threads} and threading.get_ident() in ids
            for count in {COUNTS}:
                assert_covers(code, count)
        print("done")
    """
    assert with_threads(threads, script) == "done"


def test_the_caller_finishes_the_shares_that_workers_leave():
    script = """
        caller = f"%mine = icmp eq i64 %id, {threading.get_ident()}"
        leave = f"%id = call i64 @pthread_self() {caller} br i1 %mine, label %claim, label %done"
        text = RANGES.text.replace("br label %claim", leave, 1)
        code = NativeCode(LlvmModule(text + "declare i64 @pthread_self()", ("count",), ()))
        for count in 17, 100, 1000:
            assert_covers(code, count)
        print("done")
    """
    assert with_threads(100, script) == "done"


@linux_only
def test_an_iteration_keeps_its_thread_and_spare_workers_sleep_on():
    script = """
        def owners(count):
            out = np.zeros(count + 1, np.int64)
            hold = f'''%id = call i32 @gettid()
              %place = getelementptr i64, ptr %out, i64 %end
              store i32 %id, ptr %place
              {arrival(count)}'''
            extra = "declare i32 @gettid()"
            code = NativeCode(parallel_module(on_range=hold, extra=extra))
            code.bind({"count": count})((), (out,))
            return out[1:].tolist()

        def switches_when_asleep(thread):
            while "S (sleeping)" not in Path(f"/proc/{thread}/status").read_text():
                time.sleep(0.001)
            return Path(f"/proc/{thread}/status").read_text().split("voluntary_ctxt_switches:")[1]

        everyone = owners(70)
        assert len(set(everyone)) == 70 and owners(70) == everyone
        time.sleep(0.05)
        before = [switches_when_asleep(thread) for thread in everyone[5:]]
        assert owners(5) == everyone[:5]
        print(before == [switches_when_asleep(thread) for thread in everyone[5:]])
    """
    assert with_threads(70, script) == "True"


def test_calls_from_several_threads_at_once():
    code = NativeCode(RANGES)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda count: assert_covers(code, count), range(1000)))


def test_nested_calls():
    inner = RANGES.text.partition("define internal void @task")[2]
    module = parallel_module(
        extra=f"define internal void @inner{inner}",
        on_range="""
          %size = sub i64 %end, %begin
          call void @tcsched_parallel(ptr @inner, ptr %out, i64 %size)""",
    )
    out = np.zeros(1 << 16, np.int64)
    NativeCode(module).bind({"count": 500})((), (out,))
    assert (out[2::2] - out[1:-1:2]).sum() == 500


def test_a_task_that_gives_up_leaves_nothing_for_the_next_call():
    quitter = NativeCode(parallel_module(on_range="ret void\n unreached:"))
    code = NativeCode(RANGES)
    for count in range(1, 40):
        quitter.bind({"count": 1000})((), (np.zeros(1),))
        assert_covers(code, count)


def test_workers_have_a_large_stack_and_the_default_rounding():
    upward = 0x800 if host().target.is_x86 else 0x400000
    script = f"""
        import ctypes
        code, libm = NativeCode(RANGES), ctypes.CDLL(None)
        assert libm.fesetround({upward}) == 0
        assert_covers(code, 10)
        libm.fesetround(0)
        print(meeting(3, '''
            %big = alloca [2000000 x i8]
            call void @llvm.memset.p0.i64(ptr %big, i8 1, i64 2000000, i1 true)
            %one = load volatile i8, ptr %big
            %x = uitofp i8 %one to double
            %sum = fadd double %x, 0x3000000000000000
            %same = fcmp oeq double %sum, 1.0
            %word = zext i1 %same to i64
            store i64 %word, ptr %mine'''))
    """
    assert with_threads(3, script) == "[1, 1, 1]"


@linux_only
def test_workers_start_late_then_sleep_with_signals_blocked():
    script = """
        code, before = NativeCode(RANGES), set(os.listdir("/proc/self/task"))
        assert_covers(code, 1)
        assert set(os.listdir("/proc/self/task")) == before
        meeting(4)
        workers = set(os.listdir("/proc/self/task")) - before
        for worker in workers:
            while "S (sleeping)" not in (status := Path(f"/proc/{worker}/status").read_text()):
                time.sleep(0.001)
            blocked = int(status.split("SigBlk:")[1].split()[0], 16)
            assert blocked >> (signal.SIGINT - 1) & 1
        print(len(workers), signal.SIGINT in signal.pthread_sigmask(signal.SIG_BLOCK, []))
    """
    assert with_threads(4, script) == "3 False"


def test_a_child_forked_during_calls_and_compilations_gets_its_own_workers():
    script = """
        def call(run=NativeCode(parallel_module()).bind({"count": 100})):
            while True:
                run((), (np.zeros(1),))

        def compile():
            for n in range(10**6):
                NativeCode(parallel_module(extra=f"; {os.getpid()} {n}"))
                time.sleep(0.001)

        for job in call, compile:
            threading.Thread(target=job, daemon=True).start()
        for _ in range(5):
            time.sleep(0.01)
            if (child := os.fork()) == 0:
                signal.alarm(30)
                meeting(3)
                assert_covers(NativeCode(RANGES), 100)
                os._exit(0)
            print(os.waitpid(child, 0)[1], end="", flush=True)
    """
    assert with_threads(3, script) == "00000"


@linux_only
def test_idle_workers_take_no_processor_time():
    script = """
        others = thread_ids()
        meeting(4)
        files = [Path(f"/proc/self/task/{worker}/status") for worker in thread_ids() - others]
        def states():  # which count each time that a thread leaves a processor
            lines = [line for file in files for line in file.read_text().splitlines()]
            return [line for line in lines if "State:" in line or "switches" in line]
        wait_until(lambda: str(states()).count("sleeping") == 3)
        time.sleep(0.02)
        before = states()
        time.sleep(0.2)
        print(states() == before)
    """
    assert with_threads(4, script) == "True"


@linux_only
def test_a_process_forks_with_none_of_our_threads_and_both_sides_start_new_ones():
    """From Python 3.12, fork() warns if the process has a second thread."""
    script = """
        import warnings
        warnings.simplefilter("always")
        others = thread_ids()
        # This runs after the pool's own hook. A joined thread stays listed for a moment.
        os.register_at_fork(before=lambda: wait_until(lambda: thread_ids() <= others))
        for pause in 0, 0.01, 0:
            meeting(7)
            time.sleep(pause)
            print(in_child(lambda: meeting(7)), end="")
    """
    assert with_threads(7, script) == "000"


def test_a_child_forked_in_c_gets_its_own_workers():
    script = """
        meeting(3)
        os.fork = ctypes.PyDLL(None).fork
        print(in_child(lambda: meeting(3)))
    """
    assert with_threads(3, script) == "0"


@linux_only
@pytest.mark.parametrize("asked", ["", "3"])
def test_workers_keep_to_the_mask_of_the_process(asked):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    script = f"""
        from tcsched.hardware import host as machine
        machine.cpu_quota = lambda: 99
        os.sched_setaffinity(0, {cpus})
        code = NativeCode(RANGES)

        def check(mask):
            os.sched_setaffinity(0, mask)
            time.sleep(0.001)
            assert_covers(code, 100)
            threads = int({asked!r} or len(mask))
            wait_until(lambda: len(thread_ids() - others) == threads - 1)
            assert all(os.sched_getaffinity(x) == set(mask) for x in thread_ids() - others)
            meeting(threads)

        def pinned():
            os.sched_setaffinity(0, {cpus[:1]})
            assert_covers(code, 100)

        others = thread_ids()
        (first := threading.Thread(target=pinned)).start()
        first.join()
        for mask in {cpus}, {cpus[1:]}, {cpus}:
            check(mask)
        def child():
            others.add(os.getpid())
            check({cpus[:1]})
        print(in_child(child))
    """
    assert with_threads(asked, script) == "0"


@linux_only
@pytest.mark.parametrize("stacks", [0, 2])
def test_the_pool_makes_do_with_the_threads_that_the_system_gives(stacks):
    script = f"""
        code, others = NativeCode(RANGES), thread_ids()
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + ({stacks} * 8 + 4 << 20), -1))
        for count in {COUNTS}:
            assert_covers(code, count)
        print(len(thread_ids() - others), in_child(lambda: assert_covers(code, 1000)))
    """
    assert with_threads(20, script) == f"{stacks} 0"


@pytest.mark.parametrize(
    ("triple", "pause"),
    [
        ("x86_64-unknown-linux-gnu", "pause"),
        ("x86_64-apple-darwin", "pause"),
        ("aarch64-unknown-linux-gnu", "isb"),
        ("arm64-apple-darwin", "isb"),
    ],
)
def test_the_pool_compiles_for_every_platform(triple, pause):
    target = Processor(triple, "", "")
    assert f"\t{pause}" in jit.assembly(pool.source(target, "stop.ll"), target)
