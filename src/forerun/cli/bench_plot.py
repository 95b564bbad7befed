"""Plots the figures of `forerun bench`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from forerun.cli.comparison import Measurement

# Task names and paths are the user's text, in which "$" must not start a formula.
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_MAX_DEPTH = 16
_MAX_LABEL_LENGTH = 24


def save_plot(
    path: Path,
    title: str,
    draft_names: Mapping[str, str],
    tasks: Sequence[tuple[str, list[Measurement]]],
) -> None:
    """`draft_names` maps a label to each draft. Each task has a measurement for each draft, and
    the last task is the total."""
    _, totals = tasks[-1]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(12, 4.2), dpi=150, layout="constrained")
        speed_axes, depth_axes, source_axes = figure.subplots(1, 3, width_ratios=(5, 4, 3))
        _plot_speedups(speed_axes, tasks)
        _plot_depths(depth_axes, totals)
        _plot_sources(source_axes, list(draft_names), totals)
        legend_labels = [f"{label}: {name}" for label, name in draft_names.items()]
        figure.legend(
            depth_axes.lines, legend_labels, loc="outside lower center", ncols=2, frameon=False
        )
        figure.suptitle(title)
        figure.savefig(path)


def _plot_speedups(axes: Axes, tasks: Sequence[tuple[str, list[Measurement]]]) -> None:
    speedups = np.array([[item.speedup for item in measurements] for _, measurements in tasks])
    draft_count = speedups.shape[1]
    width = 0.8 / draft_count
    positions = np.arange(len(tasks))
    for index, column in enumerate(speedups.T):
        axes.bar(positions + width * (index - (draft_count - 1) / 2), column, width)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    labels = [task[:_MAX_LABEL_LENGTH] for task, _ in tasks]
    axes.set_xticks(positions, labels, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_ylabel("Speed-up over plain decoding")


def _plot_depths(axes: Axes, totals: list[Measurement]) -> None:
    max_depth = max(max(total.accepted_by_depth, default=1) for total in totals)
    depths = range(1, min(max_depth, _MAX_DEPTH) + 1)
    for total in totals:
        axes.plot(depths, [total.compute_depth_rate(depth) for depth in depths], marker="o")
    axes.set(xlabel="Depth", ylabel="Passes that accept a token", ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _plot_sources(axes: Axes, labels: list[str], totals: list[Measurement]) -> None:
    counts = [
        {"target": total.token_count - total.accepted_by_source.total(), **total.accepted_by_source}
        for total in totals
    ]
    pass_counts = np.array([total.pass_count or 1 for total in totals])
    sources = dict.fromkeys(source for draft_counts in counts for source in draft_counts)
    bottoms = np.zeros(len(totals))
    # Pale colors, since the saturated ones stand for drafts.
    colors = ["0.88", *matplotlib.colormaps["Set3"]([0, 1, 2, 3, 5, 6, 7, 9, 10, 11, 4])]
    for source, color in zip(sources, colors * len(sources), strict=False):
        heights = np.array([draft_counts.get(source, 0) for draft_counts in counts]) / pass_counts
        axes.bar(labels, heights, bottom=bottoms, color=color, edgecolor="white", label=source)
        bottoms += heights
    axes.set(xlabel="Draft", ylabel="Tokens a pass")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, reverse=True)
