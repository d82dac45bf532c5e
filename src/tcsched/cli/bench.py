"""`tcsched bench`: times kernels beside a vendor's library, and checks their results."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text
from threadpoolctl import threadpool_limits

from tcsched.cli import chart, roofline
from tcsched.cli.bench_report import OURS, Measurement, Report
from tcsched.cli.bench_timing import race, settle
from tcsched.cli.problem import Problem, Vendor
from tcsched.cli.problem_ops import READY
from tcsched.cli.problems import load
from tcsched.cli.schedules import Chooser
from tcsched.cli.suites import DEEPBENCH
from tcsched.codegen.faults import BAD_DATA
from tcsched.driver.kernel import Kernel
from tcsched.errors import ArgumentError, BackendError, counted
from tcsched.hardware.gpu import Gpu
from tcsched.hardware.host import host
from tcsched.support.timing import Timed
from tcsched.targets import Target

_COPIES = 3  # a second result, and room for the check or for the vendor's workspace


def bench(flags: Namespace) -> int:
    """Prints the report. The exit status is 1 if a result is wrong."""
    chooser, what, plot = Chooser.of(flags), flags.operator, flags.plot
    target = chooser.target
    problems = [
        load(what, shape=shape, layout=layout, dtype=flags.dtype, name=flags.name)
        for layout, shape in _cases(what, flags.suite, flags.layout, flags.shape)
    ]
    for problem in problems:
        problem.require_memory(_COPIES)
    title, limits = f"{problems[0].label} on {_hardware(target)}", None
    heading, labels = "case", [problem.label for problem in problems]
    if what in READY:
        title = f"{what} in {problems[0].program.inputs[0].dtype.numpy} on {_hardware(target)}"
        heading = "layout " * (what == "gemm") + READY[what][0].partition(",pad")[0]
        heading += ",pads,strides" * (what != "gemm")
        labels = [label.partition(" ")[2].rpartition(" ")[0] for label in labels]
    if plot is not None:
        chart.check(plot)
        if target.is_simulated:
            raise BackendError("--plot needs real hardware: the simulator has no roofline")
        settle()
        limits = roofline.measure(target.name)

    rows = []
    # With no thread to refresh it, which would take time from the contenders.
    with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        for number, (label, problem) in enumerate(zip(labels, problems, strict=True), 1):
            progress.update(Text(f"{number}/{len(problems)}  {problem.label}"), refresh=True)
            rows.append(_measured(label, problem, chooser.kernel(problem), target))
    report = Report(title, heading, flags.metric, rows, limits)
    if flags.json or flags.markdown:
        print(report.json() if flags.json else report.markdown())
    else:
        report.print_table()
    if plot is not None and limits is not None:
        chart.save(plot, rows, limits, title)
    return int(any(row.fault for row in rows))


def _cases(
    what: str, suite: str, layout: str | None, shape: str | None
) -> Sequence[tuple[str | None, str | None]]:
    if suite == "custom":
        return [(layout, shape)]
    if what not in DEEPBENCH:
        raise ArgumentError(f"--suite {suite} is only for {', '.join(DEEPBENCH)}")
    if (layout, shape) != (None, None):
        raise ArgumentError(
            f"--suite {suite} has its own shapes, so it takes no --shape or --layout"
        )
    return DEEPBENCH[what]


def _hardware(target: Target) -> str:
    if isinstance(hardware := target.hardware, Gpu):
        return "the GPU simulator" if target.is_simulated else hardware.name or "the GPU"
    return f"the CPU ({host().target.cpu}, {counted(host().threads, 'thread')})"


def _measured(case: str, problem: Problem, kernel: Kernel, target: Target) -> Measurement:
    inputs = problem.inputs()
    try:
        fault = problem.fault(inputs, kernel(*inputs))
    except BAD_DATA as error:  # a subscript comes from a scalar in --shape
        raise ArgumentError(str(error)) from None
    vendor = problem.vendor(target.is_gpu)
    if not (note := _why_not(vendor, target)):
        assert vendor is not None
        seconds, note = _beside(vendor, kernel, inputs, target)
    elif not target.is_gpu:
        seconds = race({OURS: lambda: kernel(*inputs)})
    else:
        seconds = {OURS: kernel.profile(*inputs)}
    return Measurement(
        case, roofline.Work(problem.flops, problem.bytes, _dtype(problem)), seconds, fault, note
    )


def _why_not(vendor: Vendor | None, target: Target) -> str:
    """Why there is no library to compare with, or nothing."""
    if target.is_simulated:
        return "These are the simulator's times, which say nothing about a GPU."
    if vendor is None:
        return "No library to compare with: none is known to compute this."
    if vendor.library == "PyTorch" and find_spec("torch") is None:
        return "No library to compare with: pip install torch."
    if target.is_gpu and not import_module("torch").cuda.is_available():
        return "No library to compare with: this PyTorch cannot use the GPU."
    return ""


def _beside(
    vendor: Vendor, kernel: Kernel, inputs: tuple[Any, ...], target: Target
) -> tuple[dict[str, float], str]:
    """Both contenders read the same memory, use as many threads, and make a new result."""
    theirs, wait, note = inputs, None, ""
    with ExitStack() as stack:
        if vendor.library == "PyTorch":
            torch = import_module("torch")
            theirs = tuple(torch.from_numpy(array).to(target.name) for array in inputs)
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(host().threads)
            if target.is_gpu:
                inputs, wait = theirs, torch.cuda.synchronize
                # cuDNN gets its best algorithm, but must not round float32 to TF32.
                flags = {"enabled": True, "benchmark": True, "allow_tf32": False}
                stack.enter_context(torch.backends.cudnn.flags(**flags))
        stack.enter_context(threadpool_limits(host().threads))
        calls: dict[str, Timed] = {OURS: lambda: kernel(*inputs)}
        try:
            vendor.call(*theirs)
            calls[vendor.library] = lambda: vendor.call(*theirs)
        except RuntimeError as error:  # a type or a size that it lacks
            note = f"{vendor.library} refused: {error}".splitlines()[0]
        return race(calls, wait), note


def _dtype(problem: Problem) -> str:
    """Which of the machine's peaks applies."""
    labels = {buffer.dtype.numpy.name for buffer in problem.program.inputs if buffer.shape}
    return "float64" if "float64" in labels else "int8" if labels == {"int8"} else "float32"
