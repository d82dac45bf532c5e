"""What `bench` prints: a table, the same in Markdown, or JSON."""

from __future__ import annotations

import json
import math
import re
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tcsched.cli.parser import UNITS, in_metric
from tcsched.cli.roofline import Limits, Work

OURS = "tcsched"

_MARGIN = 1.05
_HEAD = {"format": "tcsched.bench", "version": 1}  # of the JSON


@dataclass(frozen=True)
class Measurement:
    """`seconds` has tcsched's, and then the vendor's if there is one. `note` says why not."""

    case: str
    work: Work
    seconds: dict[str, float]
    fault: str = ""
    note: str = ""

    @property
    def vendor(self) -> str | None:
        return next((name for name in self.seconds if name != OURS), None)

    @property
    def speedup(self) -> float | None:
        return None if self.vendor is None else self.seconds[self.vendor] / self.seconds[OURS]

    @property
    def winner(self) -> str | None:
        """A wrong result wins nothing."""
        if self.speedup is None or self.fault or 1 / _MARGIN <= self.speedup <= _MARGIN:
            return None
        return OURS if self.speedup > 1 else self.vendor

    def value(self, name: str, metric: str) -> float:
        return in_metric(metric, self.work.operations, self.seconds[name])


@dataclass(frozen=True)
class Report:
    """`heading` is that of the column of cases. `limits` are measured only for a chart."""

    title: str
    heading: str
    metric: str
    rows: list[Measurement]
    limits: Limits | None

    def print_table(self) -> None:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for n, name in enumerate(self._header()):
            table.add_column(Text(name), justify="right" if n else "left", overflow="fold")
        for row in self.rows:
            cells = [Text(cell) for cell in self._cells(row, "* {}")]
            if row.winner is not None:
                cells[1 + self._contenders().index(row.winner)].stylize("bold green")
            if row.fault:
                cells[-1].stylize("bold red")
            table.add_row(*cells)
        console = Console(markup=False, highlight=False, emoji=False)
        console.print(self.title, soft_wrap=True)
        console.print(table)
        for line in self._notes("* marks"):
            console.print(line, soft_wrap=True)

    def markdown(self) -> str:
        header = self._header()
        rule = ["---", *["---:"] * (len(header) - 2), "---"]
        rows = [header, rule, *[self._cells(row, "**{}**") for row in self.rows]]
        table = "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
        text = "\n\n".join([self.title, table, "\n".join(self._notes("Bold marks"))])
        # Around a name, underscores would be emphasis.
        return re.sub(r"\b_+|_+\b", lambda run: r"\_" * len(run[0]), text)

    def json(self) -> str:
        rows: list[dict[str, Any]] = [
            {
                "case": row.case,
                **asdict(row.work),
                "seconds": row.seconds,
                "values": {name: row.value(name, self.metric) for name in row.seconds},
                "speedup": row.speedup,
                "winner": row.winner,
                "correct": not row.fault,
                "note": row.fault or row.note,
            }
            for row in self.rows
        ]
        limits = self.limits and asdict(self.limits)
        head = _HEAD | {"title": self.title, "metric": self.metric, "limits": limits}
        return json.dumps(head | {"rows": rows}, indent=2)

    def _contenders(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.seconds))

    def _header(self) -> list[str]:
        names = self._contenders()
        return [self.heading, *names, *["speedup"] * (len(names) > 1), "result"]

    def _cells(self, row: Measurement, marked: str) -> list[str]:
        cells, names = [row.case], self._contenders()
        for name in names:
            figure = _figure(row.value(name, self.metric)) if name in row.seconds else "-"
            cells.append(marked.format(figure) if name == row.winner else figure)
        if len(names) > 1:
            cells.append("-" if row.speedup is None else f"{row.speedup:.2f}")
        return [*cells, "WRONG" if row.fault else "ok"]

    def _notes(self, marks: str) -> list[str]:
        lines = [f"Figures are {UNITS[self.metric]}, at the best of repeated calls."]
        speedups = [row.speedup for row in self.rows if row.speedup is not None]
        if speedups:
            lines[0] += f" {marks} a winner by more than 5%."
        if len(speedups) > 1:
            mean = math.exp(sum(map(math.log, speedups)) / len(speedups))
            lines.append(f"The geometric mean of the speedups is {mean:.2f}.")
        if self.metric == "tflops" and not any(row.work.operations for row in self.rows):
            lines.append("This does no arithmetic, so it has no rate: try --metric us.")
        lines += dict.fromkeys(row.note for row in self.rows if row.note)
        lines += [f"{row.case}: {OURS} {row.fault}." for row in self.rows if row.fault]
        return lines + ([f"Measured limits, in {self.limits}."] if self.limits else [])


def _figure(value: float) -> str:
    """At least three digits, with no exponent."""
    return f"{value:.{max(2 - math.floor(math.log10(value)), 0)}f}" if value else "0"
