"""The lists of passes, their dumps, and the examples in their docstrings."""

import re
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest

import tcsched as tc
from tcsched.lower import statements
from tests.lower import samples

CPU = ["statements", "partition_loops", "simplify", "name_strides", "flatten", "expand"]
CPU += ["insert_polls"]
KERNEL = ["split_kernels", "expand_products", "lower_threads", "privatize", "double_buffer"]
KERNEL += ["insert_barriers", "partition_tiles", "preload_tiles", "widen_accesses", "pad_banks"]

_BLOCK = r"((?:\1 {4}.*\n)+)"
_EXAMPLE = re.compile(rf"^( *)Before `(\w+)`:\n{_BLOCK}\1After.*:\n{_BLOCK}", re.MULTILINE)


@cache
def dumps():
    return [sample() for sample in samples.CPU + samples.GPU]


@cache
def examples():
    root = Path(tc.__file__).parent
    files = [*root.glob("lower/*.py"), *root.glob("codegen/*/*.py")]
    found = [match for file in files for match in _EXAMPLE.findall(file.read_text())]
    return {name: (before, after) for _, name, before, after in found}


def shows(text, excerpt):
    """Whether `text` has these lines in a row, where `...` stands for anything."""
    text, excerpt = ("\n".join(map(str.strip, x.strip().splitlines())) for x in (text, excerpt))
    parts = map(re.escape, re.split(r"\n?\.\.\.\n?", excerpt))
    return re.search(".*".join(parts), text, re.DOTALL) is not None


def test_the_passes_run_in_order():
    assert [name for name, _ in samples.ragged()] == CPU
    assert [name for name, _ in samples.two_kernels()] == [
        "statements",
        "hoist_guards",
        *KERNEL * 2,
    ]


@pytest.mark.parametrize("name", [*CPU[1:], "hoist_guards", *KERNEL])
def test_the_example_of_a_pass_is_from_a_real_dump(name):
    before, after = examples()[name]
    steps = [(old, new) for x in dumps() for (_, old), (ran, new) in pairwise(x) if ran == name]
    assert any(
        shows(old, before) and shows(new, after) and not shows(old, after) for old, new in steps
    )


def test_a_dump_is_plain_text():
    for _, text in (step for dump in dumps() for step in dump):
        assert text.replace("\n", "").isprintable()
        assert text.count("{") == text.count("}")
        assert not re.search(r"\b(Var|Const|Affine|Buffer)\(", text)


def test_a_sum_across_threads_shows_its_own_statements():
    nest = samples.nest_of("def f(float(N) X) -> S { S +=! X(i) }", (64,))
    texts = dict(samples.on_gpu(nest.bind("S.i", "threadIdx.x")))
    assert "Fold(target=S, value=X[i], reducer='+', across=['threadIdx.x']);" in texts["statements"]
    assert "AllReduce(cell=total#1, reducer='+', width=64);" in texts["lower_threads"]


def test_a_ragged_tile_of_a_dynamic_size_is_marked_to_run_once():
    nest = samples.nest_of(samples.COPY, (10,), dynamic=("N",)).split("Y.i", 4)
    texts = dict(samples.on_cpu(nest.vectorize("Y.i_inner")))
    assert texts["expand"].count("// runs at most once") == 1


def test_the_example_of_the_first_pass_is_from_a_real_dump():
    assert shows(dict(samples.ragged())["statements"], statements.__doc__.rpartition(":\n")[2])
