"""Draws comparisons as bars, with each one's spread and cost."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import CEILING, OURS, Comparison, number


def draw(comparisons: list[Comparison], path: Path) -> None:
    heights = [len(each.values) + 1 for each in comparisons]
    figure = Figure((9, 0.29 * sum(heights) + 0.4 * len(heights)), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for panel, each in zip(panels, comparisons, strict=True):
        longest = max(map(max, each.values.values()))
        for row, (name, own) in enumerate(each.values.items()):
            median, cost = statistics.median(own), each.cost(name)
            colour = "#2a6fb0" if OURS in name else "#e3e3e3" if CEILING in name else "#a5a5a5"
            panel.barh(
                row, median, 0.7, xerr=[[median - min(own)], [max(own) - median]], color=colour
            )
            label = f"{number(median)} ({each.ratio(name):.2f}\N{MULTIPLICATION SIGN})"
            if cost:
                label += f", {number(cost.microseconds)} µs, {cost.megabytes / 1000:.1f} GB"
            panel.text(max(*own, 0) + 0.015 * longest, row, label, va="center", fontsize=8)
        panel.set_yticks(range(len(each.values)), list(each.values), fontsize=8)
        panel.set(xticks=[], xlim=(0, 1.45 * longest), ylim=(len(each.values) - 0.5, -0.5))
        panel.set_title(f"{each.title}: {each.unit}", loc="left", fontsize=9, fontweight="bold")
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
