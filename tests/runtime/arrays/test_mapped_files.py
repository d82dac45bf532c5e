"""Two maps of one file are the same memory, whatever their addresses."""

import mmap
import os
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.runtime.arrays import overlap, regions

N = 96
VALUES = np.arange(N * N, dtype=np.float32).reshape(N, N)
TRANSPOSE = tc.define("def f(float(M, N) X) -> (Y) { Y(n, m) = X(m, n) }")
BOTH = tc.define("def f(float(N) X) -> (Y, Z) { Y(i) = X(i)  Z(i) = -X(i) }")


@pytest.fixture
def path(tmp_path):
    VALUES.tofile(path := tmp_path / "a b\n.bin")
    return path


def mapped(path, mode="r+", shape=(N, N), offset=0):
    return np.memmap(path, np.float32, mode, offset, shape)


def raw(path):
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("f", (N, N))


def torch():
    return pytest.importorskip("torch")


KINDS = {
    "memmap": mapped,
    "view": lambda path: np.asarray(mapped(path))[:],
    "strided": lambda path: np.lib.stride_tricks.as_strided(mapped(path)),
    "buffer": raw,
    "frombuffer": lambda path: np.asarray(raw(path)),
    "dlpack": lambda path: np.from_dlpack(mapped(path)),
    "from_numpy": lambda path: torch().from_numpy(mapped(path)),
    "from_file": lambda path: torch().from_file(str(path), True, N * N).view(N, N),
    "numpy()": lambda path: torch().from_numpy(mapped(path)).numpy(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_hazard_39_a_transpose_within_a_file(path, kind):
    source, target = KINDS[kind](path), KINDS[kind](path)
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        pytest.skip("this NumPy imports DLPack read-only")
    VALUES.tofile(other := path.with_name("other"))
    TRANSPOSE(KINDS[kind](other), outputs=target)  # which opens the quick path
    for expected in (VALUES, VALUES.T):
        TRANSPOSE(source, outputs=target)
        assert_array_equal(mapped(path), expected)


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize("mode", ["r", "c"])
def test_hazard_39_through_a_link_to_a_deleted_file(path, mode, target):
    os.link(path, link := path.with_name("link"))
    source, result = mapped(link, mode), mapped(path)
    link.unlink()
    assert_array_equal(TRANSPOSE(source, outputs=result, target=target), VALUES.T)


def test_hazard_39_at_different_offsets(path):
    copy, step = tc.define("def f(float(N) X) -> (Y) { Y(i) = X(i) }"), mmap.PAGESIZE // 4 + 3
    count = N * N - step
    copy(mapped(path, "r", count), outputs=mapped(path, "r+", count, 4 * step))
    assert_array_equal(mapped(path).ravel()[step:], VALUES.ravel()[:count])


def test_hazard_39_shared_memory():
    first = SharedMemory(create=True, size=VALUES.nbytes)
    try:
        second = SharedMemory(first.name)
        a, b = (np.ndarray((N, N), np.float32, x.buf) for x in (first, second))
        a[...] = VALUES
        assert_array_equal(TRANSPOSE(a, outputs=b), VALUES.T)
    finally:
        first.unlink()


@pytest.mark.parametrize("kind", ["view", "from_numpy"])
def test_hazard_39_two_outputs_in_one_file(path, kind):
    a, b = (KINDS[kind](path).reshape(-1) for _ in range(2))
    x = a[:8] + 1
    BOTH(x, outputs=[a[0:16:2], b[1:17:2]])
    BOTH(x, outputs=[a[0:16:2], b[4000:4016:2]])
    with pytest.raises(tc.ArgumentError, match="'Y' and 'Z' overlap"):
        BOTH(x, outputs=[a[0:16:2], b[14:30:2]])
    assert mapped(path)[0, :4].tolist() == [1, -1, 2, -2]


def test_private_maps_and_other_files_are_apart(path):
    VALUES.tofile(other := path.with_name("other"))
    anonymous = [np.frombuffer(mmap.mmap(-1, 32), np.float32) for _ in range(2)]
    x = np.ones(8, np.float32)
    for pair in [(path, "c"), (path, "c")], [(path, "r+"), (other, "r+")]:
        for outputs in [mapped(*each, 8) for each in pair], anonymous:
            assert_array_equal(BOTH(x, outputs=outputs), [x, -x])


def test_hazard_39_a_new_map_is_not_taken_for_the_one_it_replaces(path):
    VALUES.tofile(other := path.with_name("other"))
    target = np.asarray(mapped(path))
    for name in (other, path) * 3:
        expected = np.array(mapped(name)).T
        assert_array_equal(TRANSPOSE(np.asarray(mapped(name)), outputs=target), expected)


def test_the_system_is_asked_once_for_a_map_and_never_for_ordinary_arrays(path, monkeypatch):
    asked, known = [], len(overlap._known)
    monkeypatch.setattr(overlap, "regions", lambda *ends: asked.append(ends) or ())
    for _ in range(3):
        TRANSPOSE(mapped(path), outputs=np.empty((2, N, N), np.float32)[1])
        TRANSPOSE(VALUES, outputs=mapped(path))
    assert not asked
    source, target = mapped(path), mapped(path)
    for _ in range(3):
        TRANSPOSE(source[:], outputs=target[:])
    assert len(asked) == 1
    del source, target
    assert len(overlap._known) <= known


def test_the_regions_of_macos(monkeypatch):
    def pid_info(pid, flavor, address, answer, size):
        assert (flavor, size) == (8, 1272)
        # The start, inheritance and inode of each. The offsets are those of sys/proc_info.h.
        for start, inheritance, inode in [(0x1000, 0, 7), (0x2000, 1, 0), (0x3000, 1, 7)]:
            if address < start + 0x1000:
                fields = {8: inheritance, 16: 0x400, 80: start, 88: 0x1000, 96: 5, 104: inode}
                for offset, value in fields.items():
                    answer[offset : offset + 8] = value.to_bytes(8, "little")
                return size
        return 0

    monkeypatch.setattr(regions, "_pid_info", lambda: pid_info)
    assert list(regions._on_darwin(0x1800, 0x9000)) == [
        (0x1000, 0x2000, (5, 7), 0xC00, True),
        (0x3000, 0x4000, (5, 7), 0x2C00, False),
    ]
