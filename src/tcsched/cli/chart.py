"""Draws a benchmark: a bar for each case and contender, and the roofline with the cases on it."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tcsched.cli.bench_report import Measurement
from tcsched.cli.roofline import Limits
from tcsched.errors import ArgumentError, BackendError
from tcsched.support.writing import write_whole

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Told apart by readers who are colour-blind too.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#777777", "#56b4e9", "#d55e00")
_MARKERS = "osD^vPX"
_LONGEST_NAME = 48
_BARS_IN_A_COLUMN = 110
_INCHES_A_BAR = 0.07
_ROOFLINE_INCHES = 4.6
# Without these, a file would hold the date and the version of matplotlib.
_METADATA = {".svg": {"Date": None, "Creator": None}, ".png": {"Software": None}}


def check(path: str | os.PathLike[str]) -> None:
    """Refuses, before anything is measured, a chart that could not be saved."""
    file = Path(path)
    if file.suffix.lower() not in _METADATA:
        raise ArgumentError(f"a chart's name must end in .svg or .png, not {file.name!r}")
    if not os.path.isdir(file.parent):
        raise ArgumentError(f"cannot write {str(file)!r}: there is no folder {str(file.parent)!r}")
    if os.path.isdir(file):
        raise ArgumentError(f"cannot write {str(file)!r}: it is a folder")
    if find_spec("matplotlib") is None:
        raise BackendError("a chart needs matplotlib: pip install matplotlib")


def save(
    path: str | os.PathLike[str], cases: Sequence[Measurement], limits: Limits, title: str = ""
) -> None:
    """Writes the chart as SVG or PNG, by the suffix. The same figures give the same bytes."""
    check(path)
    if not any(case.seconds for case in cases):
        raise ArgumentError("there is nothing to chart: no case has a time")
    from matplotlib import rc_context, style
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    contenders = list(dict.fromkeys(name for case in cases for name in case.seconds))
    slots = max(len(contenders) + 1, 3)
    columns = 1 if len(cases) * slots <= _BARS_IN_A_COLUMN or len(cases) == 1 else 2
    rows = -(-len(cases) // columns)
    height = 1.1 + rows * slots * _INCHES_A_BAR
    with (
        style.context("default"),
        rc_context({"svg.fonttype": "none", "svg.hashsalt": "tcsched"}),
        rc_context({"text.parse_math": False, "font.size": 8, "axes.axisbelow": True}),
    ):
        figure = Figure(figsize=(10, height + _ROOFLINE_INCHES), layout="constrained")
        grid = figure.add_gridspec(2, height_ratios=[height, _ROOFLINE_INCHES])
        above, below = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
        shares = [limits.seconds(c.work) / time for c in cases for time in c.seconds.values()]
        for column, axes in enumerate(above.subplots(1, columns, squeeze=False)[0]):
            _bars(axes, cases, range(len(cases))[column * rows :][:rows], contenders, limits)
            axes.set(xlim=(0, 105 * max(1, *shares)), ylim=(rows - 0.5, -0.5))
        keys = [Patch(color=_colour(number), label=name) for number, name in enumerate(contenders)]
        above.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
        _roofline(below.subplots(), cases, contenders, limits)
        figure.suptitle(title, fontsize="large", wrap=True)
        suffix, image = Path(path).suffix.lower(), io.BytesIO()
        figure.savefig(image, format=suffix[1:], dpi=110, metadata=_METADATA[suffix])
    write_whole({Path(path): image.getvalue()})


def _colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _bars(
    axes: Axes, cases: Sequence[Measurement], shown: range, contenders: list[str], limits: Limits
) -> None:
    thickness = 1 / (len(contenders) + 1)
    for number, name in enumerate(contenders):
        shares = {
            row: 100 * limits.seconds(cases[n].work) / cases[n].seconds[name]
            for row, n in enumerate(shown)
            if name in cases[n].seconds
        }
        middles = [row - 0.5 + (number + 1) * thickness for row in shares]
        axes.barh(middles, list(shares.values()), thickness, color=_colour(number))
    names = [cases[n].case for n in shown]
    names = [name[: _LONGEST_NAME - 1] + "…" if name[_LONGEST_NAME:] else name for name in names]
    labels = [f"{name} [{n + 1}]" for n, name in zip(shown, names, strict=True)]
    axes.set_yticks(range(len(shown)), labels)
    axes.tick_params(axis="y", length=0)
    axes.axvline(100, color="black", linewidth=1)
    axes.grid(axis="x", color="#e4e4e4")
    axes.set_xlabel("speed, % of the measured limit")


def _roofline(
    axes: Axes, cases: Sequence[Measurement], contenders: list[str], limits: Limits
) -> None:
    # A case with no arithmetic, such as a transpose, has no place on logarithmic axes.
    placed = {n: case for n, case in enumerate(cases) if case.work.operations and case.seconds}
    intensity = {n: case.work.operations / case.work.bytes for n, case in placed.items()}
    peaks = {case.work.dtype: limits.peaks[case.work.dtype] / 1e9 for case in cases}
    slopes = {name: limits.bandwidth(size) / 1e9 for name, size in limits.levels.items()}
    top = max(peaks.values())
    left = min([top / max(slopes.values()), *intensity.values()]) / 3
    right = max([top / min(slopes.values()), *intensity.values()]) * 3
    for dtype, peak in peaks.items():
        axes.plot([peak / max(slopes.values()), right], [peak, peak], color="black", linewidth=1)
        axes.text(right, peak, f"{dtype}, {peak:,.0f} Gop/s ", ha="right", va="bottom")
    for (name, slope), dashes in zip(
        slopes.items(), [":", "-.", "--", "-"][-len(slopes) :], strict=True
    ):
        label = f"{name}, {slope:,.0f} GB/s"
        axes.plot([left, top / slope], [left * slope, top], dashes, c="black", lw=1, label=label)

    for number, name in enumerate(contenders):
        timed = [n for n, case in placed.items() if name in case.seconds]
        rates = [placed[n].work.operations / placed[n].seconds[name] / 1e9 for n in timed]
        axes.plot(
            [intensity[n] for n in timed],
            rates,
            _MARKERS[number % len(_MARKERS)],
            color=_colour(number),
            markersize=4,
            label=name,
            zorder=10 - number / len(contenders),
        )
    for n, case in placed.items():
        best = case.work.operations / min(case.seconds.values()) / 1e9
        axes.annotate(
            str(n + 1),
            (intensity[n], best),
            (0, 4),
            textcoords="offset points",
            ha="center",
            size=6,
        )
    axes.set(xscale="log", yscale="log", xlim=(left, right))
    axes.set(xlabel="operations per byte", ylabel="Gop/s")
    axes.set_ylim(top=2 * top)
    for axis in axes.xaxis, axes.yaxis:  # the usual labels of a logarithmic axis are formulas
        axis.set_major_formatter("{x:g}")
        axis.set_tick_params(which="minor", labelleft=False, labelbottom=False)
    axes.grid(color="#e4e4e4")
    lines = axes.lines[len(peaks) :]
    contenders_first = [*lines[len(slopes) :], *lines[: len(slopes)]]
    axes.legend(handles=contenders_first, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
