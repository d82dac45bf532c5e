"""`run` and `export`, and what they do to files."""

import errno
import os
import stat
from pathlib import Path

import numpy as np
import pytest

from tests.tune.tuning import MATMUL, random

AXPY = """def axpy(float alpha, float(N) X, float(N) Y) -> (Z, W) {
    Z(i) = alpha * X(i) + Y(i)
    W(i) = -Z(i)
}"""
A, B, X, Y = random((5, 7), (7, 3), (9,), (9,))


@pytest.fixture(autouse=True)
def files(command):
    for name, array in {"a": A, "b": B, "x": X, "y": Y}.items():
        np.save(name, array)
    Path("axpy.tc").write_text(AXPY)


def contents():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


def is_close(path, expected):
    found = np.load(path)
    return found.shape == expected.shape and np.allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "line",
    [
        "mm.tc a.npy b.npy -o c",
        "mm.tc -o C=c B=b.npy a.npy",
        "gemm a.npy --output c b.npy",
    ],
)
def test_a_product(command, line):
    assert command.output(f"run {line}") == ""
    assert is_close("c", A @ B)


@pytest.mark.parametrize(
    "words", ["-2.5e-1 x.npy y.npy", "x.npy y.npy alpha=-0.25", "s.npy x.npy y.npy"]
)
def test_scalars_and_several_outputs(command, words):
    np.save("s", np.float32(-0.25))
    assert command.output(f"run axpy.tc {words}") == "Z.npy\nW.npy\n"
    assert is_close("Z.npy", Y - X / 4) and is_close("W.npy", X / 4 - Y)


def test_any_order_of_bytes_or_axes_and_any_way_of_saving_the_source(command):
    np.save("a", np.asfortranarray(A.astype(">f4")))
    source = "# café\n" + MATMUL.replace("{ ", "{\n\t")
    for encoding in ("utf-8-sig", "cp1252"):
        Path("mm.tc").write_text(source, encoding, newline="\r\n")
        command.output("run mm.tc a.npy b.npy -o", encoding)
        assert is_close(encoding, A @ B)


def test_bfloat16_is_saved_as_float32(command):
    Path("f.tc").write_text("def f(float(N) X) -> (Y) { Y(i) = bfloat16(X(i)) }")
    command.output("run f.tc x.npy -o out")
    assert np.load("out").dtype == np.float32 and np.allclose(np.load("out"), X, 2**-8)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mm.tc a.npy none.npy", "cannot read 'none.npy': No such file"),
        ("mm.tc a.npy mm.tc", "'mm.tc' as a .npy file"),
        ("mm.tc a.npy short.npy", "'short.npy' as a .npy file"),
        ("mm.tc a.npy spoilt.npy", "'spoilt.npy' as a .npy file"),
        ("mm.tc a.npy pickle.npy", "'pickle.npy' as a .npy file"),
        ("mm.tc a.npy complex.npy", "holds complex64"),
        ("mm.tc a.npy", "takes 2 inputs"),
        ("mm.tc a.npy a.npy", "K"),
        ("mm.tc a.npy b.npy -o a.npy", "also an input"),
        ("mm.tc a.npy b.npy -o link", "also an input"),
        ("mm.tc a.npy b.npy -o ./mm.tc", "also an input"),
        ("mm.tc a.npy b.npy -o D=c", "no output 'D'"),
        ("mm.tc a.npy b.npy -o none/c", "no folder 'none'"),
        ("axpy.tc 1 x.npy y.npy", "'W.npy' exists"),
        ("axpy.tc 1 x.npy y.npy -o z", "once for each output"),
        ("axpy.tc 1 x.npy y.npy -o Z=z -o Z=w", "once for each output"),
        ("axpy.tc 1 x.npy y.npy -o z -o ./z", "two outputs"),
        ("axpy.tc 1 x.npy y.npy -o W.npy -o .", "cannot write '.': Is a directory"),
        ("take.tc x.npy at.npy -o W.npy", "out of"),
    ],
)
def test_a_failure_changes_no_file(command, line, message):
    Path("short.npy").write_bytes(Path("b.npy").read_bytes()[:-1])
    Path("spoilt.npy").write_bytes(Path("b.npy").read_bytes().replace(b"'<f4'", b"(   )"))
    np.save("pickle", np.array([Trap()]))
    np.save("complex", B.astype(np.complex64))
    np.save("at", np.int32([1, 9]))
    np.save("W", X)
    Path("link").symlink_to("b.npy")
    Path("take.tc").write_text("def f(float(N) X, int32(M) I) -> (Y) { Y(i) = X(I(i)) }")
    before = contents()
    assert message in command.error(f"run {line}")
    assert contents() == before


@pytest.mark.parametrize("name", ["lr=0.1.npy", "B=0.1.npy", "lr=b.npy", "lr=0.1"])
def test_a_file_with_an_equals_sign_in_its_name(command, name):
    assert "./" not in command.error("run mm.tc a.npy", name)
    Path(name).write_bytes(Path("b.npy").read_bytes())
    assert f"NAME=VALUE, so for the file of that name write './{name}'" in command.error(
        "run mm.tc a.npy", name
    )
    assert "write './lr=1.npy'" in command.error(f"run mm.tc a.npy ./{name} -o lr=1.npy")
    command.output(f"run mm.tc a.npy ./{name} -o ./lr=1.npy")
    assert is_close("lr=1.npy", A @ B)


def test_a_disk_that_fills_up_changes_no_file(command, monkeypatch):
    np.save("z", X)
    before, synced = contents(), []

    def fsync(handle):
        if synced:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        synced.append(handle)

    monkeypatch.setattr(os, "fsync", fsync)
    assert "'w': No space" in command.error("run axpy.tc 1 x.npy y.npy -o z.npy -o w")
    assert contents() == before


def test_force_replaces_an_input_through_its_link_and_keeps_its_mode(command):
    Path("link").symlink_to("a.npy")
    Path("a.npy").chmod(0o600)
    command.output("run mm.tc a.npy b.npy -o link --force")
    assert is_close("a.npy", A @ B) and stat.S_IMODE(os.stat("a.npy").st_mode) == 0o600


def test_pipes_are_read_and_written_in_place(command):
    (source, feed), (result, sink) = os.pipe(), os.pipe()
    with open(feed, "wb") as file:
        file.write(Path("a.npy").read_bytes())
    command.output(f"run mm.tc /dev/fd/{source} b.npy -o /dev/fd/{sink}")
    Path("c").write_bytes(os.read(result, 1 << 16))
    for handle in (source, result, sink):
        os.close(handle)
    assert is_close("c", A @ B)


def test_export_names_its_files_and_replaces_them_only_if_told(command):
    line = "export axpy.tc --shape N=9"
    assert command.output(line) == "axpy.h\naxpy.o\n"
    assert "'axpy.h' exists" in command.error(line)
    command.output(f"{line} -o axpy --name scaled --dynamic N")
    assert "scaled(" in (header := Path("axpy.h").read_text()) and "int64_t /* N */" in header
    assert command.output(f"{line} --force --target sm_80") == "axpy.h\naxpy.cu\n"
    assert "--dynamic takes sizes" in command.error(f"{line} --dynamic M")


def test_a_def_that_is_picked_is_exported_under_the_name_of_the_files(command):
    Path("two.tc").write_text(AXPY + AXPY.replace("axpy", "select"))
    command.output("export two.tc --name select --shape N=9 -o mine")
    assert "int mine(" in Path("mine.h").read_text()


@pytest.mark.parametrize("shape", ["5,4,4,1,1,1,2,2,0,0,0,1,1,1", "1,4,4,1,1,2,2,2,1,0,0,1,1,1"])
def test_no_part_of_a_shape_is_dropped_to_fit_the_arrays(command, shape):
    np.save("image", np.ones((1, 1, 4, 4)))
    assert "but they are (1, 1, 4, 4)" in command.error(f"run pool image.npy --shape {shape}")
