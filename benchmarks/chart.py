"""Chart the results of `padc-bench --json`: padc's speed-up over each case's fastest peer."""

import argparse
import math
import statistics
import sys
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from padc.benchmarks import results
from padc.benchmarks.report import FASTEST, PADC, Report, missing
from padc.errors import Error
from padc.runtime import files
from padc.tools import cli

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The background is the page's, so each colour has to show on both white and near black.
INK, FASTER, SLOWER = "#768390", "#2f81f7", "#db6d28"
STYLE: Any = {
    **dict.fromkeys(["text.color", "xtick.color", "ytick.color", "axes.labelcolor"], INK),
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "svg.fonttype": "none",
    "svg.hashsalt": "padc",
}
PANELS_ACROSS, PANEL_WIDTH, ROW_HEIGHT = 2, 4.6, 0.2  # in inches
MOST_NAMED = 24  # a longer suite's cases are sorted, and drawn without names


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m padc.benchmarks.chart", description=__doc__)
    add = parser.add_argument
    add("files", type=Path, nargs="+", metavar="FILE.json", help="a panel is drawn for each")
    add("-o", dest="output", type=Path, required=True, metavar="FILE", help="an .svg or a .png")
    return parser


def points(report: Report) -> list[tuple[str, float, float]]:
    """Each case's name, its speed-up, and the speed-up of a kernel that ran at the floor."""
    clock = attrgetter("wall_us" if report.by_wall_time else "us")
    found = [
        (row.name, speedup, speedup * clock(row.timings[PADC]) / row.floor_us(report.ceilings))
        for row in report.rows
        if (speedup := report.speedup(row, FASTEST))
    ]
    return found if len(found) <= MOST_NAMED else sorted(found, key=lambda point: -point[1])


def draw_panel(axes: "Axes", report: Report, height: int) -> None:
    """`height` is how many named cases the panel has room for."""
    names, speedups, floors = zip(*points(report))
    places, named = range(len(names)), len(names) <= MOST_NAMED
    if named:
        colours = [FASTER if speedup >= 1 else SLOWER for speedup in speedups]
        axes.barh(places, [x - 1 for x in speedups], 0.5, left=1, color=colours)
    else:
        edges = [place - 0.5 for place in range(len(names) + 1)]
        for clip, colour in ((max, FASTER), (min, SLOWER)):
            ends = [clip(speedup, 1) for speedup in speedups]
            axes.stairs(ends, edges, orientation="horizontal", baseline=1, fill=True, color=colour)
    axes.plot(floors, places, "|", color=INK, markersize=11 if named else 1.5, markeredgewidth=1.6)
    axes.axvline(1, color=INK, linewidth=0.8)

    # The floor of a case that is all launch latency lies far out, and is left off the scale.
    least = min(0.8, 0.9 * min(*speedups, *floors))
    most = 1.15 * max(2, *speedups, min(max(floors), 4 * max(speedups)))
    axes.set_xscale("log")
    powers = range(math.ceil(math.log2(least)), math.floor(math.log2(most)) + 1)
    axes.set_xticks([2.0**n for n in powers], [f"{2**n:g}×" for n in powers])
    axes.set(xlim=(least, most), ylim=((height if named else len(names)) - 0.4, -0.6))
    axes.set_yticks(places if named else [], names if named else [])
    if named:
        figures = axes.secondary_yaxis("right")
        figures.set_yticks(places, [f"{speedup:.2f}×" for speedup in speedups])
        figures.tick_params(length=0)
        figures.spines[:].set_visible(False)
    else:
        axes.set_ylabel(f"{len(names)} cases, sorted")
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.grid(axis="x", color=INK, alpha=0.25, linewidth=0.6)
    axes.set_axisbelow(True)

    where = (
        report.hardware.get("gpu") or f"cpu, {report.threads} thread{'s' * (report.threads != 1)}"
    )
    mean = statistics.geometric_mean(speedups)
    axes.set_title(f"{report.suite}, {where}: {mean:.2f}×", fontsize=10, fontweight="bold")


def draw(reports: Sequence[Report]) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    across = min(PANELS_ACROSS, len(reports))
    counts = [len(points(report)) for report in reports]
    counts = [count if count <= MOST_NAMED else MOST_NAMED // 2 for count in counts]
    heights = [max(counts[n : n + across]) for n in range(0, len(reports), across)]
    size = (PANEL_WIDTH * across, 0.5 + sum(0.7 + ROW_HEIGHT * height for height in heights))
    figure = Figure(size, layout="constrained")
    grid = figure.add_gridspec(
        len(heights), across, height_ratios=heights, wspace=0.08, hspace=0.08
    )
    for number, report in enumerate(reports):
        draw_panel(figure.add_subplot(grid[number]), report, heights[number // across])
    bar = Patch(color=FASTER, label="padc over the fastest peer (geometric mean in the title)")
    floor = Line2D(
        [], [], color=INK, marker="|", ms=9, mew=1.6, ls="", label="a kernel at the floor"
    )
    figure.legend(handles=[bar, floor], loc="outside lower center", ncols=across, frameon=False)
    return figure


def chartable(path: Path) -> Report:
    report = results.read(path)
    if not isinstance(report, Report) or not report.speedups(FASTEST):
        raise Error(f"{path} has no case with times for both padc and a peer")
    return report


def chart(flags: argparse.Namespace) -> int:
    if flags.output.suffix not in (".svg", ".png"):
        raise Error(f"the output must be an .svg or a .png file, but is {flags.output}")
    reports = [chartable(path) for path in flags.files]
    try:
        from matplotlib import style
    except ModuleNotFoundError as error:
        raise Error(missing(error)) from error
    unstamped = {"Date": None, "Creator": None}
    with files.writing(flags.output), style.context(["default", STYLE]):
        draw(reports).savefig(flags.output, transparent=True, metadata=unstamped)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run(make_parser(), chart, argv)


if __name__ == "__main__":
    sys.exit(main())
