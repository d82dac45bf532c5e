"""`tcsched dump`: a kernel's loops, schedule, lowering passes or code."""

from __future__ import annotations

import re
from argparse import Namespace

from tcsched.cli.parser import UsageError
from tcsched.cli.problem import Problem
from tcsched.cli.problems import problem_of
from tcsched.cli.schedules import Chooser
from tcsched.codegen.llvm.abi import ENTRY
from tcsched.errors import ArgumentError
from tcsched.loopnest.nest import nest_of

_FOR_CPU, _FOR_GPU = ("llvm", "asm"), ("cuda", "ptx")


def dump(flags: Namespace) -> None:
    form = flags.format
    chooser = Chooser.of(flags, "cuda" if form in _FOR_GPU else "cpu")
    if not chooser.target.is_gpu and form in _FOR_GPU:
        raise UsageError(f"--format {form} is for a GPU; give --target sm_75 or later")
    if chooser.target.is_gpu and form in _FOR_CPU:
        raise UsageError(f"--format {form} is for a CPU; a GPU's code is --format cuda or ptx")
    print(_text(form, chooser, problem_of(flags)).rstrip("\n"))


def _text(form: str, chooser: Chooser, problem: Problem) -> str:
    if form == "loops":
        return str(nest_of(chooser.scheduled(problem)))
    if form == "schedule":
        return chooser.schedule(problem).to_json()
    if form == "params":
        return str(chooser.params(problem))
    if form == "passes":
        passes = chooser.target.passes(chooser.scheduled(problem))
        return "\n\n".join(f"// after {name}\n{text.rstrip()}" for name, text in passes)
    kernel = chooser.kernel(problem)
    code = kernel.ptx if form == "ptx" else kernel.assembly if form == "asm" else kernel.source
    return code if problem.name is None else _renamed(code, form, problem.name, kernel.source)


def _renamed(code: str, form: str, name: str, source: str) -> str:
    """With `name` for its entry point, or NAME_0, NAME_1 and so on for several."""
    from tcsched.targets.export.names import checked_name

    # Mach-O puts an underscore before a symbol, and PTX names parameters after their kernel.
    entry = rf"{ENTRY}()\b" if form in _FOR_CPU else r"\bkernel([0-9]+)(?=\b|_param_)"
    if re.search(rf"(@|namespace ){checked_name(name)}\b", re.sub(entry, "", source)):
        raise ArgumentError(f"the code has its own {name!r}; give the kernel another name")
    is_alone = len(set(re.findall(entry, code))) == 1
    return re.sub(entry, name if is_alone else rf"{name}_\1", code)
