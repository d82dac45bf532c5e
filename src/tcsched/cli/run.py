"""`tcsched run`: from .npy files, .npz files and numbers to .npy files."""

from __future__ import annotations

import itertools
import os
from argparse import Namespace
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.lib.format import write_array

from tcsched.cli.arrays import read_arrays
from tcsched.cli.files import is_same, refuse_to_replace
from tcsched.cli.problems import problem_of
from tcsched.cli.schedules import Chooser
from tcsched.codegen.faults import BAD_DATA
from tcsched.errors import ArgumentError, suggestion
from tcsched.runtime.call import as_tuple
from tcsched.support.writing import writing


def run(flags: Namespace) -> None:
    chooser, inputs = Chooser.of(flags), [*map(_named, flags.words)]
    try:
        problem = problem_of(flags, arrays=[x for word in inputs for x in _values(*word)])
    except ArgumentError as error:
        if word := next((x for x in flags.words if os.path.exists(x) and _named(x)[0]), None):
            raise ArgumentError(f"{error}; {_as_file(word)}") from None
        raise
    paths = _paths([buffer.name for buffer in problem.program.outputs], flags.output)
    if not flags.force:
        sources = [flags.operator, flags.kernel or "", *[text for _, text in inputs]]
        refuse_to_replace(paths, sources, all_new=not flags.output)
    for path in paths:  # a typo should show before a long run, not after it
        if not os.path.isdir(folder := os.path.dirname(path) or os.curdir):
            raise ArgumentError(f"cannot write {path!r}: there is no folder {folder!r}")
    kernel, arrays = chooser.kernel(problem), problem.inputs()
    try:
        results = [np.asarray(result) for result in as_tuple(kernel(*arrays))]
    except BAD_DATA as error:
        raise ArgumentError(str(error)) from None
    with writing(paths) as sinks:
        for sink, result in zip(sinks, results, strict=True):
            # The format has no bfloat16, and a float32 holds one exactly.
            plain = result.astype(np.float32) if result.dtype.name == "bfloat16" else result
            write_array(sink, plain, allow_pickle=False)
    if not flags.output:
        print(*paths, sep="\n")


def _named(word: str) -> tuple[str | None, str]:
    """Splits NAME=VALUE. A file that has such a name is written ./NAME=VALUE."""
    name, equals, value = word.partition("=")
    return (name, value) if equals and name.isidentifier() else (None, word)


def _as_file(word: str) -> str:
    return f"{word!r} is taken as NAME=VALUE, so for the file of that name write {f'./{word}'!r}"


def _values(name: str | None, text: str) -> list[tuple[str | None, Any]]:
    """The inputs that one word gives, each with its name or None."""
    if text.lower() in ("true", "false"):
        return [(name, text.lower() == "true")]
    for number in (int, float):
        with suppress(ValueError):
            return [(name, number(text))]
    return read_arrays(text, name)


def _paths(names: list[str], words: list[str]) -> list[str]:
    """The file of each output."""
    given = [*map(_named, words)] or [(name, f"{name}.npy") for name in names]
    by_name = {name: path for name, path in given if name is not None}
    for name in by_name.keys() - set(names):
        known = ", ".join(names)
        hint = suggestion(name, names) or f"; {_as_file(f'{name}={by_name[name]}')}"
        raise ArgumentError(f"there is no output {name!r}, only {known}{hint}")
    unnamed = [path for name, path in given if name is None]
    if len(given) != len(names) or len(by_name) + len(unnamed) != len(names):
        raise ArgumentError(f"give -o once for each output, or not at all: {', '.join(names)}")
    paths = [by_name[name] if name in by_name else unnamed.pop(0) for name in names]
    for a, b in itertools.combinations(paths, 2):
        if is_same(a, b) and not is_same(a, os.devnull):
            raise ArgumentError(f"two outputs would both go to {b!r}")
    return paths
