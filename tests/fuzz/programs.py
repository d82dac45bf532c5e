"""Runs a random def on several targets and schedules, and compares with the interpreter."""

import random
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np

import tcsched as tc
from tcsched.autoschedule.builder import Decisions
from tcsched.expr.tree import leaves
from tcsched.hardware.processors import check_runs_here
from tcsched.loopnest.nest import state_of
from tests.autoschedule.gpu.points import some_gpu
from tests.autoschedule.machines import MACHINES, RandomDecisions
from tests.codegen.cuda.random_kernels import gpu_steps, random_steps
from tests.devices import gpu_for, machine_for
from tests.fuzz import values
from tests.fuzz.dtypes import FLOATS, NUMPY
from tests.fuzz.features import features
from tests.fuzz.generator import draw
from tests.fuzz.views import Placed
from tests.helpers import nest_for
from tests.loopnest.random_steps import CPU_CHOICES, Tally

EVALUATOR_POINTS, SIMULATOR_POINTS = 3000, 150_000
KINDS = ["default"] * 8 + ["sampled"] * 6 + ["steps"] * 6
LEVELS = ("exactly", "within 0.1%", "within a looser bound", "not at all")
ERRORS = {None: (), "refused": (tc.SourceError, tc.ArgumentError), "overflow": OverflowError}
ERRORS["index"] = IndexError, OverflowError  # an earlier statement may overflow first


@cache
def _other_processors():
    names = []
    for name in ("x86-64", "x86-64-v2", "haswell", "x86-64-v4", "cascadelake", "cortex-a72"):
        with suppress(tc.BackendError):
            check_runs_here(machine_for(f"cpu:{name}").target)
            names.append(f"cpu:{name}")
    return names


def plan(case, rng, gpu, gpu_share):
    """The (target, kind of schedule) pairs of one program."""
    processor = rng.choice(["cpu"] * 3 + [rng.choice(_other_processors() or ["cpu"])])
    runs = [(processor, rng.choice(KINDS))]
    if case.points <= EVALUATOR_POINTS:
        runs.insert(0, ("reference", rng.choice(["default", "default", "sampled", "steps"])))
    kind, is_drawn = rng.choice(KINDS), rng.random() < gpu_share
    # Random steps can leave one GPU thread, or one launch, for each point.
    kind = "sampled" if kind == "steps" and case.points > EVALUATOR_POINTS else kind
    if is_drawn and (gpu != "cuda-sim" or case.points <= SIMULATOR_POINTS):
        runs.append((gpu, kind))
    return runs


def check_program(seed, counts, gpu="cuda-sim", gpu_share=0.15):
    """Adds what it covered to the Counter `counts`, under keys of (section, name)."""
    case = draw(seed)
    counts.update(("features", name) for name in features(case))
    for target, kind in plan(case, random.Random(f"{seed} plan"), gpu, gpu_share):
        run = Run(case, target, kind, f"{seed} {target[:3]}", counts)
        try:
            run.check()
        except Exception as error:
            error.add_note(f"{case.text}\n{run}")
            raise


class Run:
    """One call of a case."""

    def __init__(self, case, target, kind, seed, counts):
        rng = random.Random(seed)
        self.case, self.target, self.kind, self.rng, self.counts = case, target, kind, rng, counts
        self.is_gpu, self.schedule = target.startswith("cuda"), None
        device = target if self.is_gpu and rng.random() < 0.7 else None
        place = partial(Placed, rng, oddness=rng.choice([0, 0, 0.15, 0.5]), device=device)
        self.inputs = [x if type(x) is int else place(x) for x in case.inputs]
        self.outputs = None if case.given is None else self._outputs(place, device)
        for view in filter(lambda x: type(x) is Placed, self.inputs + (self.outputs or [])):
            counts.update(("views", kind) for kind in view.kinds or ["row-major"])

    def _outputs(self, place, device):
        """Prefilled arrays, or inputs that are fit to be written over."""
        outputs = []
        for name, tensor in self.case.expected.items():
            dtype = NUMPY[tensor.dtype]
            fit = [
                x
                for x in self.inputs
                if type(x) is Placed and x not in outputs and 0 not in x.host.strides
                if (x.host.shape, x.host.dtype) == (tensor.shape, dtype)
            ]
            if fit and name not in self.case.given and self.rng.random() < 0.6:
                outputs.append(self.rng.choice(fit))
                self.counts["views", "an input as the output"] += 1
            else:
                start = self.case.given.get(name, np.full(tensor.shape, 77).astype(dtype))
                outputs.append(place(start, is_output=True))
        return outputs

    def __str__(self):
        def shown(x):
            return x if type(x) is int else f"{x.host.dtype}{x.host.shape} strides {x.host.strides}"

        return (
            f"target {self.target}, {self.kind} schedule, dynamic {self.case.dynamic}\n"
            f"inputs {[shown(x) for x in self.inputs]}\n"
            f"outputs {self.outputs and [shown(x) for x in self.outputs]}\n{self.schedule or ''}"
        )

    def check(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                results = self._call()
            except ERRORS[self.case.error]:
                self.counts["predicted errors", self.case.error] += 1
                for view in self.inputs + (self.outputs or []):
                    if type(view) is Placed:
                        view.fetch(is_written=False)
                return
        assert not self.case.error, f"no error, though the documents demand {self.case.error!r}"
        self._check_warnings([str(x.message) for x in caught])
        found = self._fetch() or (results if isinstance(results, tuple) else [results])
        for array, (name, tensor) in zip(found, self.case.expected.items(), strict=True):
            self._compare(array.get() if hasattr(array, "get") else array, name, tensor)
        self.counts["runs", f"{self.target} {self.kind}"] += 1

    def _fetch(self):
        written = self.outputs or []
        for view in self.inputs:
            if type(view) is Placed and view not in written:
                view.fetch(is_written=False)
        return [view.fetch(is_written=True) for view in written]

    def _check_warnings(self, messages):
        unset = [x for x in messages if "has no value before its first" in x]
        # The documents allow this where a range has no formula, and do not say when that is.
        static = [x for x in messages if self.case.dynamic and "in spite of dynamic=" in x]
        self.counts["predicted warnings", "in spite of dynamic="] += bool(static)
        self.counts["predicted warnings", "no value before"] += bool(unset)
        assert set(messages) == {*unset, *static}, f"warnings: {messages}"
        named = {x for x in self.case.unset if f"'{x}'" in " ".join(unset)}
        assert named == set(self.case.unset) and len(set(unset)) <= len(named), f"warned: {unset}"

    def _call(self):
        op = tc.define(self.case.text, dynamic=self.case.dynamic)
        inputs = [x if type(x) is int else x.argument for x in self.inputs]
        outputs = self.outputs and [x.argument for x in self.outputs]
        if self.kind == "default":
            kernel = op.compile(*inputs, outputs=outputs, target=self.target)
            self._note(kernel.schedule)
            return op(*inputs, outputs=outputs, target=self.target)
        nest = self._scheduled(op.loop_nest(*inputs, outputs=outputs))
        self._note(nest.schedule)
        try:
            if self.rng.random() < 0.15:
                return op(*inputs, outputs=outputs, target=self.target, schedule=nest.schedule)
            return tc.build(nest, self.target, tc.Schedule())(*inputs, outputs=outputs)
        except tc.ScheduleError as error:
            # Steps may pass a target's limits, or have a proof that waits for dynamic sizes.
            may_refuse = self.is_gpu or self.case.dynamic or "the CPU's limit" in str(error)
            if self.kind != "steps" or not may_refuse:
                raise
        self.counts["schedules refused late", self.target] += 1
        self.kind = "default"
        return op(*inputs, outputs=outputs, target=self.target)

    def _note(self, schedule):
        self.schedule = schedule
        self.counts.update(
            (f"{self.kind} schedules with", x) for x in {y.name for y in schedule.steps}
        )

    def _scheduled(self, nest):
        rng = self.rng
        if self.kind == "steps":
            if self.is_gpu:
                gpu_steps(rng, nest, Tally())
            elif leaves(state_of(nest).tree.body):
                random_steps(rng, nest, Tally(), rng.choice([3, 6, 10]), CPU_CHOICES)
            return nest
        if self.is_gpu:
            hardware = rng.choice([gpu_for(self.target), some_gpu(self.target, rng.randrange(3))])
        else:
            # Small caches bring blocks, packing and sliding windows to small programs.
            own = machine_for("cpu" if self.target == "reference" else self.target)
            tiny = replace(MACHINES["tiny"], target=own.target)
            hardware = rng.choice([own, tiny, rng.choice(list(MACHINES.values()))])
        seed = rng.getrandbits(32)
        return nest_for(nest, hardware, RandomDecisions(seed) if seed % 4 else Decisions())

    def _compare(self, found, name, tensor):
        kind, wanted = (found.dtype, found.shape), (NUMPY[tensor.dtype], tensor.shape)
        assert kind == wanted, f"{name} is {kind}, not {wanted}"
        data, slack, _ = tensor.value
        with np.errstate(all="ignore"):
            is_wrong = values.wrong(found, tensor.value)
            is_tight = slack <= 1e-3 * np.abs(data) if tensor.dtype in FLOATS else slack == 0
        if is_wrong.any():
            at = tuple(np.argwhere(is_wrong)[0].tolist())
            raise AssertionError(
                f"{is_wrong.sum()} of {is_wrong.size} elements are wrong: {name}{list(at)} is "
                f"{found[at].item()!r}, not {data[at].item()!r} within {slack[at]:.3g}"
            )
        levels = np.select([slack == 0, is_tight, slack < np.inf], [0, 1, 2], 3)
        for level, count in zip(LEVELS, np.bincount(levels.ravel(), minlength=4), strict=True):
            self.counts["elements compared", level] += int(count)
        if levels.size:
            self.counts["results, by their median element", LEVELS[int(np.median(levels))]] += 1
