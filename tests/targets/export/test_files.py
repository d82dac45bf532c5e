"""Paths, names and headers."""

import os
import struct

import pytest

import tcsched as tc
from tests.targets.export.programs import STRICT, needs_gcc, run

DOUBLE = tc.define("def f(float(N) X) -> (Y) { Y(i) = 2 * X(i) }")


@pytest.fixture(scope="module")
def kernel():
    return DOUBLE.compile((4,))


@pytest.mark.parametrize("given", ["twice", "twice.o", "twice.h"])
def test_the_files_and_the_function_are_named_after_the_path(kernel, given, tmp_path):
    assert kernel.export(str(tmp_path / given)) == (tmp_path / "twice.h", tmp_path / "twice.o")
    assert sorted(os.listdir(tmp_path)) == ["twice.h", "twice.o"]
    assert "\nint twice(" in (tmp_path / "twice.h").read_text()


def test_another_name_frees_the_path(kernel, tmp_path):
    header, code = kernel.export(tmp_path / "déjà-1.2", name="kernel")
    assert (header.name, code.name) == ("déjà-1.2.h", "déjà-1.2.o")
    assert "\nint kernel(" in header.read_text()


@pytest.mark.parametrize(
    "name",
    [
        *["", "2x", "a-b", "é", "f\n", "x" * 201, 7, "int", "class", "restrict", "main", "linux"],
        *["errno", "INT8_MAX", "size_t", "_f", "a__b", "tcsched_claim", "TCSCHED_OK", "cudaFree"],
        *["malloc", "tanh", "select", "float4"],
    ],
)
def test_a_name_that_c_cannot_have_is_refused(kernel, name, tmp_path):
    with pytest.raises(tc.ArgumentError, match="name"):
        kernel.export(tmp_path / "f", name)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("path", [None, b"f", "", ".", "a/", "a/..", "a\0", "missing/f"])
def test_a_bad_path_is_refused(kernel, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tc.ArgumentError, match=r"takes a path|cannot write 'missing/f.h'"):
        kernel.export(path, "f")
    assert os.listdir(tmp_path) == []


def test_neither_file_changes_unless_both_can(kernel, tmp_path):
    (tmp_path / "f.h").write_text("old")
    (tmp_path / "f.o").mkdir()
    with pytest.raises(tc.ArgumentError, match="Is a directory"):
        kernel.export(tmp_path / "f")
    assert sorted(os.listdir(tmp_path)) == ["f.h", "f.o"]
    assert (tmp_path / "f.h").read_text() == "old"


def test_a_file_is_replaced_through_its_link_and_keeps_its_mode(kernel, tmp_path):
    (shared := tmp_path / "shared.h").touch(0o600)
    (tmp_path / "f.h").symlink_to(shared)
    kernel.export(tmp_path / "f")
    assert "int f(" in shared.read_text() and shared.stat().st_mode & 0o777 == 0o600


def test_what_has_no_code_to_export_is_refused(tmp_path):
    with pytest.raises(tc.ArgumentError, match="no code to export"):
        DOUBLE.compile((4,), target="reference").export(tmp_path / "f")
    x = tc.Buffer("x", "float32", (tc.Var("M"),))
    nest = tc.LoopNest([tc.Compute("y", (tc.Var("N"),), lambda i: x[i])])
    with pytest.raises(tc.ArgumentError, match=r"only at some sizes.*'x' is read at"):
        tc.build(nest).export(tmp_path / "f")


@needs_gcc
def test_a_header_is_c99_and_cpp_whatever_the_names(tmp_path):
    with pytest.raises(tc.SourceError, match="cannot be a name"):  # so none can end a comment
        tc.LoopNest([tc.Compute("y", (tc.Var("*/"),), lambda i: i)])
    size = tc.Var("EOF")
    names = ["register", "NULL", "I", "größe", "int64_t", "odd", "__LINE__", "stream", "名"]
    buffers = [tc.Buffer(name, "float32", (size,)) for name in names]
    total = tc.Compute("class", (size,), lambda i: sum(buffer[i] for buffer in buffers))
    header, _ = tc.build(tc.LoopNest([total])).export(tmp_path / "odd")
    DOUBLE.compile((4,)).export(tmp_path / "twice")
    assert "größe" in header.read_text("utf-8")
    (tmp_path / "main.c").write_text(
        '#define X 1\n#include "odd.h"\n#include "twice.h"\n#include "odd.h"\n'
        "int main(void) { float x[4] = {1, 2, 3, 4}, y[4]; "
        f"return odd({'x, ' * len(names)}y, 4) || y[3] != 36 || twice(x, y) || y[3] != 8; }}\n"
    )
    for compiler, standard in (("gcc", "c99"), ("g++", "c++11")):
        run(tmp_path, compiler, f"-std={standard}", *STRICT, "main.c", "odd.o", "twice.o")
        run(tmp_path, "./a.out")


@pytest.mark.parametrize(
    ("cpu", "magic", "offset", "machine"),
    [
        ("skylake-avx512", b"\x7fELF", 18, 62),
        ("neoverse-n1", b"\x7fELF", 18, 183),
        ("apple-m1", b"\xcf\xfa\xed\xfe", 4, 12),
    ],
)
def test_an_object_is_for_the_named_processor(cpu, magic, offset, machine, tmp_path):
    _, path = DOUBLE.compile((1 << 22,), target=f"cpu:{cpu}").export(tmp_path / "f")
    code = path.read_bytes()
    assert (code[:4], *struct.unpack_from("<H", code, offset)) == (magic, machine)
    assert b"pthread_create" in code
    assert (b"sched_getaffinity" in code) == (cpu != "apple-m1")


def test_a_schedule_that_is_proved_only_at_each_call_is_not_exported(tmp_path):
    op = tc.define("def f(float(M, K) X) -> (Y) { Y(m) +=! X(m, k) }", dynamic=["M", "K"])
    with pytest.raises(tc.ScheduleError, match="only for given values of K"):
        tc.build(op.loop_nest((4, 4)).fuse("Y.m", "Y.k")).export(tmp_path / "f")
    assert os.listdir(tmp_path) == []
