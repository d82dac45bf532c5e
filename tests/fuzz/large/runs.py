"""Compiles a large case for one processor, checks its code, and runs it where that can be done."""

import math
import random
import re
import time
import warnings

import numpy as np

import tcsched as tc
from tcsched.hardware.processors import NAMES, check_runs_here
from tcsched.loopnest.nest import state_of
from tests.autoschedule.machines import RandomDecisions
from tests.devices import machine_for
from tests.fuzz.large import emulator
from tests.fuzz.large.cases import draw_case
from tests.fuzz.views import Placed
from tests.helpers import nest_for

TARGETS = ["cpu", *(f"cpu:{name}" for name in NAMES)]
SAMPLED = 4  # times as long as the default schedule may take to compile
# Instructions that add up the products or differences of bytes across lanes. LLVM's own use of
# them has lost terms. Each stands beside the name by which the emitter would ask for it.
ACROSS_LANES = {
    r"vpdpb[su]+ds?": "vpdpbusd",
    r"v?pmaddubsw": None,
    r"v?(db|m)?psadbw": None,
    r"sdot": "neon.sdot",
    r"udot": "neon.udot",
    r"(us|su)dot": "neon.usdot",
    r"[su]+mmla": None,
}


def unasked(assembly, source):
    """The dot and absolute-difference instructions in a kernel's assembly, but not its source."""
    used = set(re.findall(r"^\s+(?:\{vex\}\s+)?(\w+)", assembly, re.M))
    return {
        name
        for pattern, intrinsic in ACROSS_LANES.items()
        for name in used
        if re.fullmatch(pattern, name) and not (intrinsic and intrinsic in source)
    }


def way_to_run(target):
    """How this computer can run code for the target, if it can."""
    processor = machine_for(target).target
    try:
        check_runs_here(processor)
    except tc.BackendError:
        is_emulated = emulator.IS_INSTALLED and processor.triple.startswith("aarch64")
        return "under QEMU" if is_emulated else None
    return "natively"


def check_case(seed, counts, slow=math.inf, target=None):
    """`slow` is the seconds of processor time in which one statement must compile."""
    case, rng = draw_case(seed), random.Random(f"{seed} run")
    target = target or rng.choice(["cpu"] * 3 + TARGETS)
    way, oddness = way_to_run(target), rng.choice([0, 0, 0.3])
    views = [_placed(rng, array, oddness, aligned=way != "natively") for array in case.inputs]
    inputs = [view.host for view in views]
    counts.update(("features", name) for name in set(case.features))
    counts[f"cases run {way}" if way else "cases only compiled", target] += 1
    for kind, decisions, factor in (
        ("default", None, 1),
        ("sampled", RandomDecisions(seed), SAMPLED),
    ):
        try:
            kernel, assembly, program, seconds = _compiled(case, inputs, target, decisions)
            counts.update((f"{kind} schedules with", x) for x in {y.name for y in kernel.schedule})
            counts[f"{kind} schedules, by whole seconds to compile", f"{int(seconds):2}"] += 1
            assert not (found := unasked(assembly, kernel.source)), f"LLVM chose {found}"
            if way == "natively":
                _compare(kernel(*inputs), case.expected)
            elif way:
                _compare(emulator.emulated(kernel, program, inputs, case.dynamic), case.expected)
            assert seconds <= slow * factor * case.statements, f"it compiled in {seconds:.1f} s"
        except Exception as error:
            shown = [f"{x.dtype}{x.shape} strides {x.strides}" for x in inputs]
            error.add_note(f"{case.text}\n{kind} schedule for {target}, {case.dynamic}, {shown}")
            raise
    for view in views:
        view.fetch(is_written=False)


def _compiled(case, inputs, target, decisions):
    """The kernel, its assembly, its program, and the seconds from the text to machine code."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # as when a default schedule is refused
        start = time.thread_time()
        nest = tc.define(case.text, dynamic=tuple(case.dynamic)).loop_nest(*inputs)
        if decisions is not None:
            nest = nest_for(nest, machine_for(target), decisions)
        kernel = tc.build(nest, target, cache=False)
        built, assembly = time.thread_time(), kernel.assembly
        # `build` makes machine code for this computer, but only LLVM IR for a named processor.
        end = built if target == "cpu" else time.thread_time()
        return kernel, assembly, state_of(nest).program, end - start


def _placed(rng, array, oddness, *, aligned):
    while True:
        view = Placed(rng, array, oddness)
        if not (aligned and {"packed", "unaligned"} & set(view.kinds)):
            return view


def _compare(found, expected):
    found = np.asarray(found).astype("float64")
    assert found.shape == expected.shape, f"the shape is {found.shape}, not {expected.shape}"
    if (wrong := np.argwhere(found != expected)).shape[0]:
        at = tuple(wrong[0].tolist())
        first = f"{at} is {found[at]}, not {expected[at]}"
        raise AssertionError(f"{len(wrong)} of {found.size} elements are wrong: {first}")
