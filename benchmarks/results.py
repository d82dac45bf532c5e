"""The figures of one run of speed.py, as JSON, as tables and as a chart."""

import json
import statistics
from dataclasses import asdict, dataclass, field, replace

from benchmarks.pages import figure, heading, line
from benchmarks.work import binding, limits_from
from tcsched.cli import chart
from tcsched.cli.bench_report import Measurement
from tcsched.cli.roofline import Limits, Work

DEFAULT, TUNED = OURS = "tcsched", "tcsched tuned"
NUMPY, EAGER, COMPILED = LIBRARIES = "NumPy", "PyTorch", "torch.compile"
HALIDE = "Halide"
VERSION = 1


@dataclass
class Row:
    """One operator's figures, by contender. A contender that failed has no time."""

    name: str
    group: str
    work: Work
    seconds: dict = field(default_factory=dict)
    failures: dict = field(default_factory=dict)
    first_call: float | None = None
    autoscheduler: str | None = None

    def ratio(self, ours, peers=LIBRARIES):
        times = [self.seconds[peer] for peer in peers if peer in self.seconds]
        return min(times) / self.seconds[ours] if times and ours in self.seconds else None


@dataclass
class Run:
    command: str
    system: str
    held_out: bool
    contenders: list
    limits: Limits
    rows: list = field(default_factory=list)

    def to_json(self):
        return json.dumps({"version": VERSION} | asdict(self), indent=1)

    @classmethod
    def from_json(cls, text):
        data = json.loads(text)
        if data.pop("version", None) != VERSION:
            raise ValueError(f"these are not results of version {VERSION}")
        rows = [Row(**row | {"work": Work(**row["work"])}) for row in data["rows"]]
        return cls(**data | {"limits": limits_from(data["limits"]), "rows": rows})

    def raise_limits(self, other):
        """Keeps the better of two measurements of each limit."""
        peaks = {dtype: max(rate, other.peaks[dtype]) for dtype, rate in self.limits.peaks.items()}
        bandwidths = tuple(map(max, self.limits.bandwidths, other.bandwidths))
        self.limits = Limits(peaks, bandwidths, other.caches)

    def joined(self, later):
        """Two runs on one machine as one. An operator that is in both keeps its later figures."""
        rows = list({row.name: row for row in self.rows + later.rows}.values())
        contenders = list(dict.fromkeys(self.contenders + later.contenders))
        command = f"{self.command}; {later.command}"
        both = replace(self, command=command, contenders=contenders, rows=rows)
        both.raise_limits(later.limits)
        return both

    @property
    def ours(self):
        return [name for name in OURS if name in self.contenders]

    def share(self, row, contender):
        """Of the measured limit, in per cent."""
        seconds = row.seconds.get(contender)
        return seconds and 100 * self.limits.seconds(row.work) / seconds

    def heading(self):
        times = [f"{name}, ms" for name in self.contenders]
        return heading("operator", *times, "ratio", "limit", "share, %", "first call, s")

    def line(self, row):
        def time(name):
            seconds = row.seconds.get(name)
            text = figure(seconds and 1e3 * seconds, 4 if seconds and seconds < 1e-4 else 3)
            mark = f" {row.autoscheduler[0]}" if name == HALIDE and seconds else ""
            return "FAILED" if name in row.failures else text + mark

        return line(
            row.name,
            *map(time, self.contenders),
            " / ".join(figure(row.ratio(name)) for name in self.ours),
            binding(self.limits, row.work),
            " / ".join(figure(self.share(row, name), 0) for name in self.ours),
            figure(row.first_call),
        )

    def summary(self):
        """Geometric means of the ratios, by group."""
        groups = list(dict.fromkeys(row.group for row in self.rows))
        lines = [heading("", *groups, "worst ratio", "against Halide", "ahead of Halide")]
        for name in self.ours:
            rated = [row for row in self.rows if row.ratio(name)]
            means = [mean(row.ratio(name) for row in rated if row.group == g) for g in groups]
            worst = min(rated, key=lambda row: row.ratio(name), default=None)
            halide = [r for row in self.rows if (r := row.ratio(name, [HALIDE]))]
            lines.append(
                line(
                    name,
                    *means,
                    f"{figure(worst.ratio(name))} ({worst.name})" if worst else "-",
                    mean(halide),
                    f"{sum(ratio > 1 for ratio in halide)} of {len(halide)}" if halide else "-",
                )
            )
        return "\n".join(lines)

    def notes(self):
        lines = [f"- Command: `{self.command}`", f"- Hardware and versions: {self.system}."]
        lines += [f"- Measured limits: {self.limits}."]
        for name in self.ours:
            losses = [
                f"{row.name} ({r:.2f})" for row in self.rows if (r := row.ratio(name) or 1) < 1
            ]
            behind = [row.name for row in self.rows if (row.ratio(name, [HALIDE]) or 1) < 1]
            lines += [f"- {name} is behind a library on {', '.join(losses)}."] * bool(losses)
            lines += [f"- {name} is behind Halide on {', '.join(behind)}."] * bool(behind)
        for row in self.rows:
            lines += [f"- {row.name}: {who} {why}" for who, why in row.failures.items()]
        return "\n".join(lines)

    def markdown(self):
        table = "\n".join([self.heading(), *map(self.line, self.rows)])
        return f"{self.summary()}\n\n{table}\n\n{self.notes()}"

    def plot(self, path):
        cases = [Measurement(row.name, row.work, row.seconds) for row in self.rows]
        chart.save(path, cases, self.limits, self.system.partition(" threads")[0] + " threads")


def mean(ratios):
    ratios = list(ratios)
    return figure(statistics.geometric_mean(ratios) if ratios else None)
