"""Small kernels written directly in LLVM IR, and ways to run code in a process of its own."""

import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

import numpy as np

from tcsched.codegen.llvm.abi import LlvmModule
from tcsched.runtime.cpu.entry import NativeCode


def parallel_module(on_start="", on_range="", extra=""):
    """A kernel with one output, %out, that runs a task over the variable `count`."""
    text = f"""
    declare void @tcsched_parallel(ptr, ptr, i64)
    declare i1 @tcsched_claim(ptr, ptr)
    declare i32 @sched_yield()
    {extra}
    define i32 @kernel(ptr %arguments) {{
      %out = load ptr, ptr %arguments
      %count.at = getelementptr i64, ptr %arguments, i64 1
      %count = load i64, ptr %count.at
      call void @tcsched_parallel(ptr @task, ptr %out, i64 %count)
      ret i32 0
    }}
    define internal void @task(ptr %out, ptr %worker) {{
      %range = alloca [2 x i64]
      %end.at = getelementptr i64, ptr %range, i64 1
      {on_start}
      br label %claim
    claim:
      %more = call i1 @tcsched_claim(ptr %worker, ptr %range)
      br i1 %more, label %work, label %done
    work:
      %begin = load i64, ptr %range
      %end = load i64, ptr %end.at
      {on_range}
      br label %claim
    done:
      ret void
    }}"""
    return LlvmModule(text, ("count",), ())


# out[0] counts the ranges, which follow as (begin, end).
RANGES = parallel_module(
    on_range="""
      %n = atomicrmw add ptr %out, i64 1 monotonic
      %record = getelementptr [2 x i64], ptr %out, i64 %n
      %first = getelementptr i64, ptr %record, i64 1
      %second = getelementptr i64, ptr %record, i64 2
      store i64 %begin, ptr %first
      store i64 %end, ptr %second"""
)


def assert_covers(code, count):
    out = np.zeros(8192, np.int64)
    code.bind({"count": count})((), (out,))
    ranges = sorted(out[1 : 1 + 2 * out[0]].reshape(-1, 2).tolist())
    assert all(begin < end for begin, end in ranges)
    assert [0] + [end for _, end in ranges] == [begin for begin, _ in ranges] + [count]


def arrival(threads):
    """IR that counts this thread in out[0], as %seat, and waits for the others."""
    return f"""
      %seat = atomicrmw add ptr %out, i64 1 seq_cst
      br label %wait
    wait:
      call i32 @sched_yield()
      %present = load atomic i64, ptr %out seq_cst, align 8
      %all = icmp sge i64 %present, {threads}
      br i1 %all, label %met, label %wait
    met:
    """


def meeting(threads, then="", extra=""):
    """Runs a kernel that ends only once `threads` threads are inside its task at one time.

    Each gets the address of its word of the result, %mine.
    """
    module = parallel_module(
        extra=extra,
        on_start=f"""{arrival(threads)}
          %seats = getelementptr i64, ptr %out, i64 1
          %mine = getelementptr i64, ptr %seats, i64 %seat
          {then}""",
    )
    out = np.zeros(threads + 1, np.int64)
    NativeCode(module).bind({"count": 1000})((), (out,))
    assert out[0] == threads
    return out[1:].tolist()


def thread_ids():
    return set(map(int, os.listdir("/proc/self/task")))


def wait_until(condition):
    while not condition():
        time.sleep(0.001)


def in_child(job):
    """Runs `job` in a forked child, and gives its exit code, or minus the signal that ended it."""
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        signal.alarm(50)
        try:
            job()
            sys.stdout.flush()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


HAS_MALLINFO = hasattr(ctypes.CDLL(None), "mallinfo2")


def run_script(script, **environment):
    """What the script prints. It must end cleanly, and say nothing on stderr."""
    done = subprocess.run(
        [sys.executable, "-W", "ignore:This process", "-c", textwrap.dedent(script)],
        env=os.environ | environment,
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()
