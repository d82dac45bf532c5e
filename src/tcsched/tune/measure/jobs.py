"""What passes between the search, a measurer and its worker processes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from tcsched.autoschedule.nearest import Choices, NearestDecisions
from tcsched.errors import BackendError
from tcsched.expr.nodes import Var
from tcsched.expr.sizes import shape_of
from tcsched.loopnest.schedule import Schedule
from tcsched.loopnest.state import ScheduledProgram
from tcsched.runtime.arrays.arguments import Array
from tcsched.runtime.artifact import Artifact
from tcsched.targets import Target
from tcsched.tune.db.identity import Hardware
from tcsched.tune.db.records import Trial

Candidate = Choices | Schedule  # a point of the space, or steps to take as they are


class ClusterLost(BackendError):
    """The scheduler, or the last worker, has gone."""


class Verdict(Enum):
    """What a comparison of a schedule's results has shown."""

    UNKNOWN = auto()
    RIGHT = auto()
    DISPUTED = auto()  # they are not another schedule's, and either may be wrong
    UNSTABLE = auto()  # they differ, but no more than the program magnifies rounding errors
    WRONG = auto()


@dataclass(frozen=True)
class Task:
    """A tuning problem, as a worker needs it. `kept` has the inputs whose values matter.

    `default` is the verdict so far on the default schedule. A disputed one is audited however large
    the program is, and a wrong one is replaced by a right one, its stand-in.
    """

    state: ScheduledProgram
    space: Callable[[ScheduledProgram, Hardware, NearestDecisions], ScheduledProgram]
    target: Target
    gpus: tuple[int, ...]  # those to time on; with none, all that are like the current one
    sizes: Mapping[Var, int]
    kept: Mapping[str, Array]
    default: Verdict = Verdict.UNKNOWN

    @property
    def tensor_bytes(self) -> int:
        program = self.state.program
        buffers = {*program.inputs, *(stage.target for stage in program.stages)}
        return sum(math.prod(shape_of(b, self.sizes)) * b.dtype.size for b in buffers)


@dataclass(frozen=True)
class Timing:
    """`ratio` is over the default schedule's time. Only a `checked` candidate may win.

    In a race, `cores` is how many the default schedule ran on, on average.
    """

    ratio: float = math.inf
    seconds: float = math.inf
    checked: bool = False
    fault: str = ""
    cores: float = math.inf
    is_wrong: bool = False  # whether the fault is in its results


@dataclass(frozen=True)
class Result:
    """What became of a candidate. One that repeats an earlier schedule has no timing."""

    steps: str = ""  # a digest of the schedule
    schedule: Schedule | None = None
    changed: Choices = field(default_factory=dict)
    taken: Choices = field(default_factory=dict)
    options: Mapping[str, tuple[Hashable, ...]] = field(default_factory=dict)
    code: Artifact | None = None  # it stays with the measurer
    compiled: bool = False
    timing: Timing | None = None
    audit: Verdict = Verdict.UNKNOWN  # of a baseline, by the unscheduled loops

    @property
    def ratio(self) -> float:
        return self.timing.ratio if self.timing else math.inf

    def trial(self) -> Trial:
        return Trial(self.steps, self.changed, self.taken, self.ratio)


class Measurer(Protocol):
    """Measures candidates. Deadlines are readings of `time.monotonic`."""

    @property
    def width(self) -> int:
        """How many candidates it compiles at once."""

    def baseline(self, deadline: float) -> Result | None:
        """Times the default schedule. None if time ran out, and a tc.Error if it fails."""

    def measure(
        self, candidates: Sequence[Choices], known: Set[str], best: float, deadline: float
    ) -> Iterator[Result]:
        """Skips the schedules in `known`, and spends little on those far slower than `best`."""

    def race(self, schedules: Sequence[Schedule], seconds: float, deadline: float) -> list[Timing]:
        """Times them in turns with the default, and checks the winner.

        The list leaves out the last ones, or all, if there is no time for them.
        """

    def close(self) -> None: ...
