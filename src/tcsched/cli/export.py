"""`tcsched export`: a kernel as files for a C program."""

from __future__ import annotations

import re
import sys
from argparse import Namespace

from tcsched.cli.files import refuse_to_replace
from tcsched.cli.parser import UsageError
from tcsched.cli.problem import Problem
from tcsched.cli.problem_ops import READY
from tcsched.cli.problems import problem_of
from tcsched.cli.schedules import Chooser
from tcsched.errors import ArgumentError, SourceError
from tcsched.loopnest.nest import state_of
from tcsched.op import define, operator_of


def export(flags: Namespace) -> None:
    if flags.dynamic is not None and flags.operator in READY:
        raise UsageError(f"--dynamic is for a .tc file, not for {flags.operator}")
    chooser, problem = Chooser.of(flags), problem_of(flags)
    if flags.dynamic is not None:
        _free_sizes(problem, [name.strip() for name in flags.dynamic.split(",")])
    path = (problem.name or problem.op.name) if flags.output is None else flags.output
    if not flags.force:
        stem = re.sub(r"\.(h|o|cu)$", "", path)
        code = ".cu" if chooser.target.is_gpu else ".o"
        sources = [flags.operator, flags.kernel or ""]
        refuse_to_replace([stem + ".h", stem + code], sources, all_new=flags.output is None)
    print(*chooser.kernel(problem).export(path, problem.name), sep="\n")
    if problem.note:
        print(problem.note, file=sys.stderr)


def _free_sizes(problem: Problem, names: list[str]) -> None:
    try:
        problem.op = define(operator_of(problem.op).definition.text, problem.op.name, dynamic=names)
    except SourceError as error:
        raise ArgumentError(str(error).replace("dynamic=", "--dynamic")) from None
    problem.unscheduled = state_of(problem.op.loop_nest(*problem.shapes))
