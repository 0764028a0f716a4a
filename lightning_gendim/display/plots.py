"""Figures. They never touch pyplot, whose backend and open windows belong to the user."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from lightning_gendim.display.tables import marks, number, title
from lightning_gendim.results.records import ReportData

_TERM_COLOURS = {
    "transport": "#0072b2",
    "concentration": "#56b4e9",
    "label_noise": "#d55e00",
    "label_concentration": "#f0b070",
}
_PROFILES = {
    "dimension": "Intrinsic dimension",
    "wasserstein": "W1",
    "lipschitz": "Lipschitz constant",
    "label_noise": "Label noise",
    "train_shift_by_class": "Train shift by class",
}
_HEAT_MAPS = {
    "bound": "Bound (log10)",
    "dimension": "Intrinsic dimension",
    "label_noise": "Label noise",
    "train_shift_by_class": "Train shift by class",
}
# Scaled to the data alone, sampling noise would look like a trend.
_ALWAYS_IN_RANGE = {
    "dimension": (0.0,),
    "wasserstein": (0.0,),
    "label_noise": (0.0,),
    "train_shift_by_class": (0.95, 1.2),
}
_LONGEST_NAME = 26


class _NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def pixels(figure: Figure) -> Any:
    """The figure as a (height, width, 3) array."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[:, :, :3]


def _label(name: str) -> str:
    short = name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]
    return short.replace("$", r"\$")


def _values(reports: Sequence[ReportData], names: Sequence[str], field: str) -> Any:
    """(layers, reports), with NaN for what was not measured."""
    columns = [{row.name: getattr(row, field) for row in report.layers} for report in reports]
    return np.array([[column.get(name) for column in columns] for name in names], dtype=float)


def _panels(
    labels: list[str], widths: list[float], rows: int, heading: str, footer: float
) -> tuple[Figure, list[Axes]]:
    """A grid with the layers down the side. Margins are set by hand: fitting them draws twice."""
    lines = [line for label in labels for line in label.split("\n")]
    margin = 0.3 + 0.078 * max(map(len, lines))
    panel_height = 0.3 + 0.34 * len(labels)
    width, height = margin + sum(widths), 0.7 + rows * panel_height + 0.8 * (rows - 1) + footer
    figure = _NotebookFigure(figsize=(width, height), dpi=100, facecolor="white")
    grid = figure.add_gridspec(
        rows,
        len(widths),
        width_ratios=widths,
        left=margin / width,
        right=1 - 0.3 / width,
        top=1 - 0.7 / height,
        bottom=footer / height,
        wspace=0.12,
        hspace=0.8 / panel_height,
    )
    figure.text(0.1 / width, 1 - 0.25 / height, heading, fontweight="bold")
    panels = [figure.add_subplot(grid[index]) for index in range(rows * len(widths))]
    for index, axes in enumerate(panels):
        axes.set_ylim(len(labels) - 0.5, -0.5)
        is_first = index % len(widths) == 0
        axes.set_yticks(range(len(labels)) if is_first else [], labels if is_first else [])
        axes.tick_params(labelsize=9, left=False)
    return figure, panels


def depth_figure(report: ReportData) -> Figure:
    names, marked = [row.name for row in report.layers], marks(report)
    labels = [_label(name) for name in names]
    profiles = {field: _values([report], names, field)[:, 0] for field in _PROFILES}
    profiles = {field: values for field, values in profiles.items() if np.isfinite(values).any()}
    columns = max(2, math.ceil((len(profiles) + 1) / 2))
    figure, panels = _panels(labels, [3.4] * columns, 2, title(report), 0.4)
    _draw_bounds(panels[0], report, marked)
    for axes, (field, values) in zip(panels[1:], profiles.items(), strict=False):
        _draw_profile(axes, values, _PROFILES[field], logarithmic=field == "lipschitz")
        if field == "lipschitz":
            axes.set_title(
                f"{_PROFILES[field]} ({report.layers[-1].lipschitz_method})", fontsize=10
            )
        if field == "train_shift_by_class":
            axes.axvline(1, color="grey", linewidth=0.8, linestyle="--")
        axes.update_datalim([(x, 0) for x in _ALWAYS_IN_RANGE.get(field, ())])
        axes.autoscale_view(scaley=False)
        if field == "label_noise" and report.best_probe_layer is not None:
            position = names.index(report.best_probe_layer)
            axes.plot(values[position], position, "*", color="#d55e00", markersize=14)
            axes.set_title("Label noise (★ best probe)", fontsize=10)
    for axes in panels[1 + len(profiles) :]:
        axes.set_visible(False)
    return figure


def _draw_bounds(axes: Axes, report: ReportData, marked: dict[str, list[str]]) -> None:
    """Bounds span orders of magnitude, so bars show shares, with the totals beside them."""
    terms = [report.terms(row.name) or {} for row in report.layers]
    totals = np.array([sum(parts.values()) or 1.0 for parts in terms])
    start = np.zeros(len(terms))
    for term, colour in _TERM_COLOURS.items():
        shares = np.array([parts.get(term, 0.0) for parts in terms]) / totals
        if shares.any():
            axes.barh(
                range(len(terms)), shares, 0.7, start, color=colour, label=term.replace("_", " ")
            )
        start += shares
    for position, row in enumerate(report.layers):
        best = [mark for mark in marked[row.name] if mark != "best probe"]
        text = "  ".join([number(row.bound), *best, *["collapsed"] * row.collapsed])
        axes.text(
            1.03, position, text, va="center", fontsize=9, fontweight="bold" if best else None
        )
    axes.set(xlim=(0, 2.3), xticks=[], frame_on=False)
    axes.set_title("Bound, and the share of each term", fontsize=10)
    if start.any():
        axes.legend(loc="upper left", bbox_to_anchor=(0, 0.03), ncols=2, fontsize=8, frameon=False)


def _draw_profile(axes: Axes, values: Any, heading: str, logarithmic: bool) -> None:
    if logarithmic and np.nanmax(values) > 100:
        values = np.log10(np.where(values > 0, values, np.nan))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda power, _: f"1e{power:.0f}"))
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.hlines(range(len(values)), 0, 1, "#e8e8e8", transform=axes.get_yaxis_transform(), zorder=0)
    axes.plot(values, range(len(values)), "o-", color="#0072b2")
    axes.set_title(heading, fontsize=10)
    axes.spines[["top", "right", "left"]].set_visible(False)


def history_figure(reports: Sequence[ReportData]) -> Figure:
    """Layer-by-epoch heat maps of one loader's reports."""
    names = [row.name for row in reports[-1].layers]
    maps = {field: _values(reports, names, field) for field in _HEAT_MAPS}
    maps["bound"] = np.log10(np.where(maps["bound"] > 0, maps["bound"], np.nan))
    maps = {field: values for field, values in maps.items() if np.isfinite(values).any()}
    by_epoch = len({report.epoch for report in reports}) == len(reports)
    times = [report.epoch if by_epoch else report.step for report in reports]
    heading = f"Layers by {'epoch' if by_epoch else 'step'}"
    figure, panels = _panels(list(map(_label, names)), [4.8] * 2, 1 + (len(maps) > 2), heading, 0.4)
    ticks = np.unique(np.linspace(0, len(reports) - 1, 5).round().astype(int))
    colours = colormaps["viridis"].with_extremes(bad="#dddddd")
    for axes, (field, values) in zip(panels, maps.items(), strict=False):
        image = axes.imshow(values, colours, aspect="auto", interpolation="nearest")
        shown = [np.nanmin(values), np.nanmax(values), *_ALWAYS_IN_RANGE.get(field, ())]
        image.set_clim(min(shown), max(shown))
        figure.colorbar(image, ax=axes, ticks=MaxNLocator(4), pad=0.02).ax.tick_params(labelsize=9)
        axes.set_xticks(ticks, [str(times[tick]) for tick in ticks])
        axes.set_title(_HEAT_MAPS[field], fontsize=10)
    for axes in panels[len(maps) :]:
        axes.set_visible(False)
    return figure
