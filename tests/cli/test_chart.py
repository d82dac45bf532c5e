import errno
from xml.etree import ElementTree

import pytest

import tcsched as tc
from tcsched.cli import chart
from tcsched.cli.bench_report import Measurement
from tcsched.cli.roofline import Limits, Work

pytest.importorskip("matplotlib")

LIMITS = Limits(
    {"float32": 1e11, "int8": 4e11}, ((1 << 15, 2e11), (1 << 27, 2e10)), {"L1": 1 << 16}
)
CASES = [
    Measurement("costs $1 & <$2^>", Work(10**9, 10**7, "float32"), {"tcsched": 0.02, "peer": 0.04}),
    Measurement("no arithmetic", Work(0, 10**6, "float32"), {"tcsched": 1e-4}),
    Measurement("failed", Work(10**6, 10**6, "int8"), {}),
]


def test_an_svg_has_its_labels_as_text_and_is_reproducible(tmp_path):
    for name in "a.svg", "b.SVG":
        chart.save(tmp_path / name, CASES, LIMITS, title="from $a to $b")
    data = (tmp_path / "a.svg").read_bytes()
    assert data == (tmp_path / "b.SVG").read_bytes()
    texts = [text.strip() for text in ElementTree.fromstring(data).itertext()]
    assert {"costs $1 & <$2^> [1]", "failed [3]", "from $a to $b", "peer"} <= set(texts)
    assert not any("mathdefault" in text for text in texts)


def test_a_png_of_a_case_with_no_arithmetic(tmp_path):
    chart.save(tmp_path / "a.png", CASES[1:2], LIMITS)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "cases", "message"),
    [
        ("a.jpg", CASES, "must end in .svg or .png"),
        ("missing/a.svg", CASES, "there is no folder"),
        ("folder.svg", CASES, "it is a folder"),
        ("a.svg", CASES[2:], "no case has a time"),
    ],
)
def test_refusals(tmp_path, name, cases, message):
    (tmp_path / "folder.svg").mkdir()
    with pytest.raises(tc.ArgumentError, match=message):
        chart.save(tmp_path / name, cases, LIMITS)


def test_a_full_disk_leaves_the_old_chart(tmp_path, monkeypatch):
    def fsync(handle):
        raise OSError(errno.ENOSPC, "No space")

    (path := tmp_path / "a.svg").write_text("old")
    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(tc.ArgumentError, match="No space"):
        chart.save(path, CASES[1:2], LIMITS)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
