"""The default schedule."""

from __future__ import annotations

from tcsched.expr.stage import Program
from tcsched.loopnest.nest import LoopNest
from tcsched.runtime.machine import Machine


def default_nest(program: Program, machine: Machine) -> LoopNest:
    return LoopNest(program)
