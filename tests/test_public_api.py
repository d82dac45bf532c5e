"""Pins the public surface, which no release may change. It is listed in public_api.txt.

After a deliberate addition, `python -m tests.test_public_api > tests/public_api.txt` rewrites that.
"""

import inspect
import pickle
import re
from pathlib import Path

import numpy as np

import tcsched as tc
from tcsched.runtime.cuda.device_array import DeviceArray
from tcsched.runtime.cuda.nvrtc import Usage
from tcsched.tune.db.database import Entry

ROOT = Path(__file__).parents[1]
MADE_BY_FUNCTIONS = (tc.Op, tc.Kernel)  # so their constructors are internal


def objects():
    """What calls return, each with its public members. None stands for all without a `_`."""
    op = tc.define("def f(float(N) X) -> (Y) { Y(i) = X(i) }")
    nest, buffer = op.loop_nest((8,)).split("Y.i", 4), tc.Buffer("a", "float32", (8,))
    return {
        "op": (op, None),
        "kernel": (tc.Kernel, None),
        "nest": (nest, None),
        "schedule": (nest.schedule, None),
        "step": (nest.schedule.steps[0], None),
        "evaluator": (tc.SimpleIREvaluator(nest), None),
        "access": (tc.infer_bounds(nest.root_stmt)[0], None),
        "options": (tc.Options(), None),
        "database": (tc.Database(), None),
        "entry": (Entry, None),
        "usage": (Usage, None),
        "binding": (tc.ops.gemm.bind((2, 2), (2, 2)), "inputs op source"),
        "tc.ops.conv": (tc.ops.conv, "bind"),
        "tc.ops.gemm": (tc.ops.gemm, "bind"),
        "tc.ops.pool": (tc.ops.pool, "bind"),
        "error": (tc.SourceError(""), "column line"),
        "device_array": (DeviceArray, "dtype get shape"),
        "var": (tc.Var("N"), "name"),
        "buffer": (buffer, "dtype name shape strides"),
        "tensor": (tc.Compute("t", (8,), lambda i: buffer[i]), "dtype name shape"),
        "expression": (buffer[0], "dtype"),
        "dtype": (buffer.dtype, "numpy"),
        "block": (tc.Block(), "stmts"),
        "loop": (nest.get_loop_stmts_for("Y")[0], "body kind name start stop var"),
        "store": (nest.get_loop_body_for("Y"), "buffer indices reducer value"),
    }


def surface():
    """Each public name, with its value. That of a property is the property."""
    for module in (tc, tc.mapping_options, tc.math, tc.ops, tc.testing):
        for name in dir(module):
            yield f"{module.__name__.replace('tcsched', 'tc')}.{name}", getattr(module, name)
    for label, (value, listed) in objects().items():
        kind = value if isinstance(value, type) else type(value)
        members = {*dir(value), *getattr(kind, "__dataclass_fields__", ())}
        if listed is None and any("__call__" in vars(base) for base in kind.__mro__):
            yield label, kind.__call__
        for name in listed.split() if listed else sorted(x for x in members if x[0] != "_"):
            assert name in members, f"{label}.{name} is gone"
            yield f"{label}.{name}", getattr(kind, name, None)


def line(name, value):
    if isinstance(value, type) and issubclass(value, Exception):
        return f"{name}: {' '.join(base.__name__ for base in value.__bases__)}"
    if not callable(value) or value in (*MADE_BY_FUNCTIONS, tc.ops.Binding):
        return name
    signature = inspect.signature(value)
    parameters = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    return f"{name}{inspect.Signature([x for x in parameters if x.name != 'self'])}"


def listing():
    return [line(name, value) for name, value in surface()]


def test_the_names_and_signatures_are_the_pinned_ones():
    assert listing() == (ROOT / "tests/public_api.txt").read_text("utf-8").splitlines()


def test_the_reference_has_every_name_and_optional_argument():
    code = " ".join(re.findall(r"`+([^`]+)`+", (ROOT / "docs/api.md").read_text("utf-8")))
    wanted = set(re.findall(r"(?<=\.)\w+|\w+(?==)", "\n".join(listing())))
    assert sorted(wanted - set(re.findall(r"\w+", code))) == []


def test_every_callable_has_a_docstring():
    def is_bare(value):
        text = inspect.getdoc(value) or ""
        return len(text) < 12 or re.match(r"\w+\(|Call self", text)  # Python made these up

    described = [(name, x) for name, x in surface() if callable(x) or inspect.ismodule(x)]
    assert [name for name, value in described if is_bare(value)] == []


def test_an_op_that_the_first_release_pickled_still_loads():
    """It is in every model that a user has saved."""
    stored = (
        b'ctcsched.op\n_from_key\n(V{"source": "def f(float(N) X) -> (Y) { Y(i) = 2 * X(i) }", '
        b'"name": "f", "dynamic": ["N"], "training": false, "backward": null, '
        b'"reorder_function": null, "inject_kernel": null, "cuda_code": null}\ntR.'
    )
    assert pickle.loads(stored)(np.ones(2, np.float32), target="reference").tolist() == [2, 2]


if __name__ == "__main__":
    print(*listing(), sep="\n")
