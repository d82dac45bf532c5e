"""`run` on .npz files."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.tune.tuning import random

A, B = random((5, 7), (7, 3))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.fixture(autouse=True)
def files(command):
    np.save("a", A)
    np.savez("both", B=B, A=A)
    np.savez_compressed("packed", B=B.astype(">f4"), A=np.asfortranarray(A))
    np.savez("unnamed", A, B)
    np.savez("b", B=B)
    np.savez("more", A=A, B=B, notes=np.array([Trap()]))
    np.savez("extra", A=A, B=B, D=A)
    np.savez("empty")
    Path("cut.npz").write_bytes(Path("both.npz").read_bytes()[:200])
    with zipfile.ZipFile("text.npz", "w") as archive:
        archive.writestr("A", "no array at all")


@pytest.mark.parametrize(
    "words", ["both.npz", "packed.npz", "unnamed.npz", "b.npz a.npy", "B=more.npz A=more.npz"]
)
def test_hazard_49_arrays_go_by_name(command, words):
    command.output(f"run mm.tc {words} -o c.npy")
    assert np.allclose(np.load("c.npy"), A @ B, atol=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("b.npz", "got 1, and none for A"),
        ("extra.npz", "has no input 'D', only A, B"),
        ("both.npz A=a.npy", "'A' is given twice"),
        ("A=b.npz b.npz", "'b.npz' has no array 'A', only 'B'"),
        ("more.npz", "cannot read 'notes' in 'more.npz'"),
        ("empty.npz", "holds no arrays"),
        ("cut.npz", "cannot read 'cut.npz' as an .npz file"),
        ("text.npz", "cannot read 'A' in 'text.npz'"),
        ("both.npz -o both.npz", "--force"),
    ],
)
def test_hazard_49_a_bad_archive(command, words, message):
    before = sorted(os.listdir())
    assert message in command.error(f"run mm.tc {words}")
    assert sorted(os.listdir()) == before
