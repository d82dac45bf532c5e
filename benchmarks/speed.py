"""Times tcsched beside NumPy and, if they are installed, PyTorch, torch.compile and Halide.

Each contender has a process of its own, which is stopped while another works. They take turns
for several rounds, and a time is the best round's median. Every result is checked.
A ratio is the fastest library's time over tcsched's: above 1, tcsched is faster.
"""

import argparse
import math
import sys
import time
import traceback
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack
from functools import partial, reduce
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import platformdirs

import tcsched as tc
from benchmarks import halide_peer, harness, held_out, operators, pages, peers
from benchmarks.harness import Worker
from benchmarks.results import (
    COMPILED,
    DEFAULT,
    EAGER,
    HALIDE,
    LIBRARIES,
    NUMPY,
    OURS,
    TUNED,
    Row,
    Run,
)
from benchmarks.work import program_of, work_of
from tcsched.cli import chart, roofline
from tcsched.hardware.host import host

BY_NAME = {each.name: each for each in (*operators.OPERATORS, *held_out.OPERATORS)}
CHART = pages.PAGE.with_suffix(".svg")


def library_call(contender, name, inputs):
    """A call that takes no arguments, or None if the library has no spelling."""
    if contender == NUMPY:
        function = (peers.numpy_spellings() | held_out.numpy_spellings()).get(name)
        return function and partial(function, *inputs)
    import torch

    function = (peers.torch_spellings() | held_out.torch_spellings())[name]
    if contender == COMPILED:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    return partial(function, *map(torch.from_numpy, inputs))


def halide_call(operator, inputs, folder):
    """The faster autoscheduler's name, and its call."""
    shapes = [x.shape for x in inputs]
    built = halide_peer.build(operator.source, shapes, folder)
    program = program_of(operator.source, shapes)
    calls = {
        name: halide_peer.bind(library, program, inputs)
        for name, library in built.items()
        if isinstance(library, Path)
    }
    for name in built.keys() - calls.keys():
        print(f"{operator.name}: Halide's {name} {built[name]}", file=sys.stderr)
    if not calls:
        raise RuntimeError("no autoscheduler gave a pipeline")
    seconds = {name: harness.median_seconds(call) for name, call in calls.items()}
    if max(seconds.values()) < 2 * min(seconds.values()):  # close, so worth a second look
        seconds = {name: min(seconds[name], harness.median_seconds(calls[name])) for name in calls}
    best = min(seconds, key=seconds.get)
    return best, calls[best]


def prepare(contender, name, expected, options):
    """Makes that operator the current one. Returns None if the contender has no spelling.

    Otherwise it returns the first call's seconds, any mismatch, and Halide's autoscheduler.
    """
    operator, harness.current, autoscheduler = BY_NAME[name], None, None
    inputs = operator.inputs("full")
    if contender == HALIDE:
        autoscheduler, call = halide_call(operator, inputs, options.cache / "halide")
    elif contender in OURS:
        op = tc.define(operator.source)
        call = partial(op, *inputs)
        if contender == TUNED:
            schedule = op.autotune(*inputs, budget=options.tune, cache=False, progress=False)
            call = partial(call, schedule=schedule)
    elif not (call := library_call(contender, name, inputs)):
        return None
    harness.current, start = call, time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    return seconds, peers.mismatch(np.asarray(result), inputs, expected), autoscheduler


def load_compiler():
    """So that the first operator's first call does not pay for loading LLVM."""
    tc.define("def f(float(M,N) A) -> (B) { B(m) +=! A(m,n) }")(np.ones((256, 1024), np.float32))


def reference(name):
    operator = BY_NAME[name]
    inputs = operator.inputs("full")
    work = work_of(program_of(operator.source, [x.shape for x in inputs]))
    return operator.expected(inputs), work


def measure(operator, workers, referee, options):
    expected, work = referee.run(reference, operator.name)
    row, ready = Row(operator.name, operator.group, work), {}
    for contender, worker in workers.items():
        try:
            outcome = worker.run(prepare, contender, operator.name, expected, options)
        except BrokenExecutor:
            sys.exit(f"{operator.name}: the process of {contender} died")
        except Exception as error:
            traceback.print_exception(error.__cause__ or error, limit=0)
            row.failures[contender] = f"raised {error!r}"[:300]
            continue
        match outcome:
            case seconds, None, autoscheduler:
                ready[contender] = worker
                row.first_call = seconds if contender == DEFAULT else row.first_call
                row.autoscheduler = autoscheduler or row.autoscheduler
            case _, problem, _:
                row.failures[contender] = problem
    if not options.warm:
        row.seconds = race(ready)
    return row


def race(workers):
    """After two rounds, peers that take twice as long as the fastest library drop out."""
    early = harness.take_turns(workers, 2)
    cut = 2 * min((early[name] for name in LIBRARIES if name in early), default=math.inf)
    left = {name: workers[name] for name in workers if name in OURS or early[name] < cut}
    late = harness.take_turns(left, harness.ROUNDS - 2)
    return {name: min(seconds, late.get(name, seconds)) for name, seconds in early.items()}


def run(chosen, options):
    """Prints the rows as they come, and keeps the JSON up to date."""
    has_torch, has_halide = bool(find_spec("torch")), bool(find_spec("halide"))
    wanted = {
        DEFAULT: not options.warm,
        TUNED: options.tune and not options.warm,
        NUMPY: not options.warm,
        EAGER: has_torch and not options.warm,
        COMPILED: has_torch and not options.quick,
        HALIDE: has_halide and not options.quick,
    }
    contenders = [name for name in wanted if wanted[name]]
    packages = ["numpy"] + ["torch"] * has_torch + ["halide"] * (HALIDE in contenders)
    words = ["python -m benchmarks.speed", *options.names, *["--held-out"] * options.held_out]
    words += [f"--tune {options.tune:g}"] * bool(options.tune) + ["--quick"] * options.quick
    variables = {
        "TORCHINDUCTOR_CACHE_DIR": str(options.cache / "inductor"),
        "HL_NUM_THREADS": str(host().threads),
    }
    with harness.fair_conditions(), ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(**variables)) for name in contenders}
        referee = stack.enter_context(Worker())
        if DEFAULT in workers:
            workers[DEFAULT].run(load_compiler)
        system, limits = harness.describe_system(*packages), referee.run(roofline.measure)
        results = Run(" ".join(words), system, options.held_out, contenders, limits)
        print(results.heading(), flush=True)
        for number, operator in enumerate(chosen, 1):
            results.rows.append(row := measure(operator, workers, referee, options))
            # A shared machine has better and worse minutes.
            if number % 8 == 0 and not options.warm:
                results.raise_limits(referee.run(roofline.measure))
            print(results.line(row), flush=True)
            if options.json:
                options.json.write_text(results.to_json())
    print(f"\n{results.summary()}\n\n{results.notes()}")
    return results


def arguments_parser():
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="operators or groups (default: all)")
    add("--held-out", action="store_true", help="take the operators of held_out.py instead")
    add("--tune", type=float, default=0, metavar="SECONDS", help="add tuned tcsched as a contender")
    add("--quick", action="store_true", help="leave out torch.compile and Halide")
    add("--warm", action="store_true", help="only fill the cache of torch.compile and Halide")
    cache = platformdirs.user_cache_path("tcsched-benchmarks")
    add("--cache", type=Path, default=cache, metavar="FOLDER", help="where that cache is")
    add("--json", type=Path, metavar="FILE", help="write the figures there")
    add("--load", type=Path, nargs="+", default=[], metavar="FILE", help="render saved figures")
    add("--plot", type=Path, metavar="FILE", help="draw the chart, as .svg or .png")
    add("--docs", action="store_true", help=f"put the tables and the chart in {pages.PAGE.name}")
    return parser


def main(arguments=None):
    parser = arguments_parser()
    options = parser.parse_args(arguments)
    suite = held_out if options.held_out else operators
    chosen = harness.choose(parser, suite.OPERATORS, options.names)
    if options.warm and (options.docs or options.plot or options.json):
        parser.error("--warm gives no figures")
    try:
        for path in [options.plot] * bool(options.plot) + [CHART] * options.docs:
            chart.check(path)
        saved = [Run.from_json(path.read_text()) for path in options.load]
    except (tc.Error, OSError, ValueError) as error:
        parser.error(str(error))

    if saved:
        results = reduce(Run.joined, saved)
        print(results.markdown())
    else:
        results = run(chosen, options)
    if options.plot:
        results.plot(options.plot)
    if options.docs and results.held_out:
        pages.publish("held-out", results.markdown())
    elif options.docs:
        results.plot(CHART)
        pages.publish("speed", f"{results.markdown()}\n\n![Shares of the limit]({CHART.name})")
    return int(any(name in row.failures for row in results.rows for name in OURS))


if __name__ == "__main__":
    harness.run_main(main)
