"""Runs the manual: each ```python block, whose output must equal a ```text block just after it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tcsched.loopnest.steps import PRIMITIVES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = sorted(ROOT.glob("examples/*.py"))
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n*```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)


def text_of(name):
    return (ROOT / name).read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_code_of_a_page_runs_and_prints_what_is_shown(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    text, namespace = text_of(page), {}
    if "import torch" in text:
        pytest.importorskip("torch")
    for block in BLOCK.finditer(text):
        code, shown = block.groups()
        padding = "\n" * text.count("\n", 0, block.start(1))  # so a traceback has the page's lines
        exec(compile(padding + code, page, "exec"), namespace)
        printed = capsys.readouterr().out
        assert shown is None or printed == shown, f"{page.name}, line {len(padding)}"


def prose_of(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.S)


def leads_somewhere(link, page):
    """A heading's anchor is its text in lower case, without punctuation and with hyphens."""
    name, _, anchor = link.partition("#")
    file = page.parent / name if name else page
    if not anchor or not file.exists():
        return file.exists()
    headings = re.findall(r"^#+ (.*)", prose_of(file), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!http)([^)\s]+)", prose_of(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_a_link_to_a_missing_file_or_heading_is_noticed():
    links = ["#limits", "#limit", "docs/api.md#errors", "docs/api.md#limits", "docs/nothing.md#a"]
    assert [link for link in links if leads_somewhere(link, PAGES[0])] == links[0:3:2]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_an_example_runs(script, tmp_path):
    if "import torch" in text_of(script):
        pytest.importorskip("torch")
    done = subprocess.run(
        [sys.executable, "-W", "error", script], cwd=tmp_path, capture_output=True, timeout=300
    )
    assert (done.returncode, done.stderr.decode()) == (0, "")
    assert b"NumPy" in done.stdout or script.name in ("timing.py", "train.py")


def test_the_manual_is_complete():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in text_of(PAGES[0])] == []
    assert [name for name in PRIMITIVES if f".{name}(" not in text_of("docs/primitives.md")] == []


def test_ci_runs_the_test_command_of_the_readme():
    (command,) = re.findall(r"^python3 -m venv .*pytest.*$", text_of("README.md"), re.MULTILINE)
    assert command in text_of(".ci/run")
