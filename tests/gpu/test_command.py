"""scripts/gpu_check.py, on a small project with an index of its own."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytest.importorskip("pip")

PROJECT = """
[project]
name = "small"
dependencies = ["Needed_One>=1", "present"]
optional-dependencies = { cuda = [], test = [] }
"""
FILES = {
    "pyproject.toml": PROJECT,
    "src/tcsched/__init__.py": "",
    "src/tcsched/targets.py": "import os\ndef target_named(_):\n"
    "    return type('Target', (), {'hardware': os.environ['GPU']})",
    "test_it.py": "import pytest, indirect\n@pytest.mark.gpu\ndef test(): 0\ndef test_b(): 1/0",
    "benchmarks/gpu.py": "import needed_one; print('measured')",
}


def wheel(folder, name, version, needs=()):
    info = f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", "")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
        fields += [f"Requires-Dist: {need}" for need in needs]
        archive.writestr(f"{info}/METADATA", "\n".join(fields))


def test_gather_and_then_run(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    shutil.copytree(Path(__file__).parents[2] / "scripts", tmp_path / "scripts")
    wheel(tmp_path / "index", "needed_one", "2", ["indirect", "present"])
    wheel(tmp_path / "index", "indirect", "1")
    wheel(tmp_path / "index", "present", "1")
    wheel(tmp_path / ".whl", "needed_one", "1")
    wheel(tmp_path / ".whl", "home_made", "1")

    def command(*arguments, **variables):
        variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path / "index")}
        arguments = [sys.executable, tmp_path / "scripts" / "gpu_check.py", *arguments]
        return subprocess.run(arguments, env=os.environ | variables, capture_output=True, text=True)

    assert command("gather", "--python", "3.12", "--have", "present==1").returncode == 0
    names = sorted(path.name.partition("-py3")[0] for path in (tmp_path / ".whl").iterdir())
    assert names == ["home_made-1", "indirect-1", "needed_one-2"]
    done = command("run", "--workers", "0", GPU="a GPU")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 passed, 1 deselected" in done.stdout
    assert done.stdout.endswith("measured\n")
    done = command("run")  # with no GPU
    assert (done.returncode, done.stdout) == (1, "")
