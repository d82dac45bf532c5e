import sys
import threading

import numpy as np
import pytest

from tcsched.codegen.faults import Fault
from tcsched.codegen.llvm.abi import LlvmModule
from tcsched.runtime.call import spans_of
from tcsched.runtime.cpu.entry import NativeCode

# Copies its five argument words into the third array, and returns the last one.
ECHO = """
define i32 @kernel(ptr %arguments) {
  %words = load <5 x i64>, ptr %arguments, align 8
  %out.at = getelementptr ptr, ptr %arguments, i64 2
  %out = load ptr, ptr %out.at
  store <5 x i64> %words, ptr %out, align 8
  %last = extractelement <5 x i64> %words, i32 4
  %status = trunc i64 %last to i32
  ret i32 %status
}"""


def echo(status):
    return NativeCode(
        LlvmModule(ECHO, ("n", "status"), (Fault("A"), Fault("B", "too large")))
    ).bind({"status": status, "n": -7})


def test_a_kernel_gets_addresses_then_variables():
    arrays = np.arange(9.0)[::-2], np.array(1, np.int8), np.zeros(5, np.int64)
    before = [sys.getrefcount(array) for array in arrays]
    echo(0)(arrays[:2], arrays[2:])
    assert arrays[2].tolist() == [array.ctypes.data for array in arrays] + [-7, 0]
    assert [sys.getrefcount(array) for array in arrays] == before


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [(1, MemoryError, "memory"), (2, IndexError, "'A'"), (3, OverflowError, "^too large$")],
)
def test_statuses_become_exceptions(status, error, message):
    with pytest.raises(error, match=message):
        echo(status)((np.zeros(1), np.zeros(1)), (np.zeros(5),))


def test_python_runs_while_a_kernel_does():
    """The kernel sets a flag and waits, though not for ever, until another thread answers."""
    text = """
    declare i32 @usleep(i32)
    define i32 @kernel(ptr %arguments) {
    entry:
      %flag = load ptr, ptr %arguments
      store volatile i8 1, ptr %flag
      br label %wait
    wait:
      %tries = phi i32 [0, %entry], [%more, %again]
      call i32 @usleep(i32 1000)
      %seen = load volatile i8, ptr %flag
      %answered = icmp eq i8 %seen, 2
      br i1 %answered, label %done, label %again
    again:
      %more = add i32 %tries, 1
      %tired = icmp eq i32 %more, 20000
      br i1 %tired, label %fail, label %wait
    done:
      ret i32 0
    fail:
      ret i32 1
    }"""
    flag = np.zeros(1, np.int8)

    def answer():
        while not flag[0]:
            pass
        flag[0] = 2

    run = NativeCode(LlvmModule(text, (), ())).bind({})
    thread = threading.Thread(target=answer)
    thread.start()
    run((), (flag,))
    thread.join()
    assert flag[0] == 2


def test_addresses_stand_for_arrays_and_a_null_one_runs_nothing():
    out = np.zeros(5, np.int64)
    assert not echo(0)((8, 0), (out,)) and not out.any()
    assert echo(0)((8, 1 << 40), (out.ctypes.data,))
    assert out[:2].tolist() == [8, 1 << 40]


@pytest.mark.parametrize("step", [1, -1])
def test_nothing_runs_if_an_output_meets_another_span(step):
    run = echo(0)
    for start in range(12):
        block = np.zeros(16, np.int64)
        arrays = block[6:9][::step], block[6:8], block[start : start + 5]
        apart = not np.shares_memory(arrays[0], arrays[2])
        assert run(arrays[:2], arrays[2:], spans_of(arrays)) == apart == block.any()
