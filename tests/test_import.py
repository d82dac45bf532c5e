import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import tcsched as tc


def loaded_by(code):
    script = f"import sys, tcsched as tc\n{code}\nprint(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return set(run.stdout.split())


def test_importing_loads_no_compiler():
    assert "numpy" not in loaded_by("")
    compiler = {"islpy", "lark", "tcsched.loopnest.nest", "tcsched.codegen.llvm.emit"}
    assert not loaded_by("tc.define") & compiler


def test_a_call_loads_only_what_it_uses():
    loaded = loaded_by("tc.define('def f(float(N) X) -> (Y) { Y(i) = X(i) }')([1.0])")
    unused = {
        "torch",
        "sqlite3",
        "tcsched.codegen.reference.evaluator",
        "tcsched.runtime.cuda.executable",
    }
    assert "llvmlite" in loaded and not loaded & unused


def test_names_are_listed_and_others_refused():
    assert all(hasattr(tc, name) for name in dir(tc)) and "import_module" not in dir(tc)
    with pytest.raises(AttributeError, match="no attribute 'defin'"):
        _ = tc.defin


def test_importing_everything_leaves_the_standard_math_alone():
    names = {}
    exec("import math; from tcsched import *", names)
    assert names["math"].sqrt(4) == 2 and names["define"] is tc.define


def test_the_version_is_that_of_the_project():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    assert tc.__version__ == project["project"]["version"]


def test_a_schedule_is_read_before_any_nest_is_made():
    nest = tc.define("def f(float(N) X) -> (Y) { Y(i) = X(i) }").loop_nest((8,)).split("Y.i", 4)
    loaded_by(f"assert len(tc.Schedule.from_json({nest.schedule.to_json()!r})) == 1")
