import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import tcsched
from tcsched.support.fingerprint import file_state


def install(path, text):
    """As an installer that gives every file one date."""
    path.write_text(text)
    os.utime(path, (1, 1))


def test_another_file_of_the_same_size_and_date(tmp_path):
    install(path := tmp_path / "a.py", "x = 1")
    before, changed = file_state(str(path)), path.stat().st_ctime_ns
    assert file_state(str(path)) == before
    while path.stat().st_ctime_ns == changed:  # the clock of files has ticks
        install(path, "x = 2")
    assert file_state(str(path)) != before


def test_an_image_in_which_all_times_are_fixed(tmp_path, monkeypatch):
    states, fixed = [], SimpleNamespace(st_size=5, st_mtime_ns=10**9, st_ctime_ns=10**9)
    for text in "x = 1", "x = 2", "x = 1":
        install(tmp_path / "a.py", text)
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", lambda _: fixed)
            states.append(file_state(str(tmp_path / "a.py")))
    assert states[0] == states[2] != states[1]


def test_an_edit_counts_once_the_process_may_have_read_it(tmp_path):
    shutil.copytree(Path(tcsched.__file__).parent, tmp_path / "tcsched")
    script = """
import os
from tcsched.support.fingerprint import is_unedited
def after(path, module="os"):
    if not os.fork():
        before = is_unedited()
        with open("tcsched/" + path, "a") as file:
            print(file=file)
        __import__(module)
        print(before, is_unedited(), is_unedited(), flush=True)
        os._exit(0)
    os.wait()
after("expr/limits.py")
after("errors.py", "tcsched.errors")
after("runtime/__init__.py", "tcsched.runtime")
after("runtime/cpu/entry.ll")
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", script]
    found = subprocess.check_output(command, text=True, env=environment, cwd=tmp_path)
    assert found.splitlines() == ["True True True", *["True False False"] * 3]
