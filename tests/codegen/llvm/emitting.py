"""Runs here what the emitter writes for another processor."""

from dataclasses import replace

from tcsched.codegen.llvm import float_mode
from tcsched.hardware.host import host
from tcsched.targets import cpu


def emit_for(target, monkeypatch):
    """Gives the machine that kernels are now written for. Only their entry is this one's."""
    machine, entry = replace(host(), target=target), float_mode.entry
    monkeypatch.setattr(cpu, "host", lambda: machine)
    monkeypatch.setattr(float_mode, "entry", lambda names, _: entry(names, host().target))
    return machine
