"""Learning curves as a matplotlib figure. pyplot is not imported, so its state stays the user's."""

import io
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from orchestrator.config.direction import infer_mode
from orchestrator.errors import InputError, suggest
from orchestrator.runs.history import Curve, History

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMED_TRIALS = 8
_MOST_PANELS = 6
_COLUMNS = 3
_PANEL_INCHES = (4.6, 3.5)
_LEGEND_INCHES = 1.6
_MOST_DOTS = 30
_LOG_RATIO = 30
_WILD_RATIO = 10
_COLOURS = ("C3", "C0", "C2", "C1", "C4", "C9", "C6", "C5")
_GREY = "0.6"
_TELLING = re.compile(r"^(val|valid|validation|eval)[/_]|^(train[/_])?loss$")
_NO_SCORE = re.compile(r"/rows$|_runtime$|_per_second$")


class CurvesFigure(Figure):  # type: ignore[misc]
    def _repr_png_(self) -> bytes:
        """A notebook knows how to show other figures only once pyplot has made one."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def learning_curves(history: History, metrics: Sequence[str] | None, best: int | None) -> Figure:
    """A panel for each metric. The leading trials have colours and names, and the rest are grey."""
    curves: dict[str, dict[int | str, Curve]] = {}
    for number, reported in history.trials.items():
        for metric, curve in reported.curves().items():
            curves.setdefault(metric, {})[number] = curve
    for metric in metrics or ():
        if metric not in curves:
            raise InputError(f"plot: no trial has reported {metric!r}. {suggest(metric, curves)}")
    metrics = metrics or _usual_metrics(history, curves)

    order = list(dict.fromkeys([best, *history.ranking, *history.trials]))
    drawn = [n for n in order if n is not None and any(n in curves.get(m, ()) for m in metrics)]
    styles = _styles(drawn)

    columns = min(len(metrics), _COLUMNS)
    rows = math.ceil(len(metrics) / columns)
    width, height = _PANEL_INCHES
    size = (columns * width + _LEGEND_INCHES, rows * height)
    figure = CurvesFigure(figsize=size, layout="constrained")
    for place, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(rows, columns, place)
        mode = history.objectives.get(metric) or infer_mode(metric)
        _draw_panel(axes, metric, mode, curves.get(metric, {}), styles)
    if len(history.trials) > 1 and drawn:
        figure.legend(handles=_legend(styles, best), loc="outside right upper", frameon=False)
    return figure


def _usual_metrics(history: History, curves: Mapping[str, Mapping[int | str, Curve]]) -> list[str]:
    """Return the objectives, and then the losses and validation scores that change over time."""
    changing = [
        metric
        for metric, by_trial in curves.items()
        if not _NO_SCORE.search(metric) and any(len(curve) > 1 for curve in by_trial.values())
    ]
    telling = [metric for metric in changing if _TELLING.search(metric)]
    return list(dict.fromkeys([*history.objectives, *(telling or changing)]))[:_MOST_PANELS]


def _styles(trials: Sequence[int | str]) -> dict[int | str, dict[str, Any]]:
    """Return the line style of each trial. `trials` has the best first."""
    faintness = max(0.08, min(0.6, 3 / math.sqrt(len(trials) or 1)))
    styles: dict[int | str, dict[str, Any]] = {}
    for rank, number in enumerate(trials):
        if rank < _NAMED_TRIALS:
            width = 1.2 if rank else 2.2
            styles[number] = {"color": _COLOURS[rank], "linewidth": width, "zorder": 20 - rank}
        else:
            styles[number] = {"color": _GREY, "linewidth": 0.7, "alpha": faintness}
    return styles


def _legend(styles: Mapping[int | str, Mapping[str, Any]], best: int | None) -> list[Line2D]:
    handles = []
    for number in list(styles)[:_NAMED_TRIALS]:
        label = f"trial {number} (best)" if number == best else f"trial {number}"
        handles.append(Line2D([], [], label=label, **styles[number]))
    if len(styles) > _NAMED_TRIALS:
        label = f"{len(styles) - _NAMED_TRIALS:,} more"
        handles.append(Line2D([], [], label=label, color=_GREY, linewidth=0.7))
    return handles


def _draw_panel(
    axes: "Axes",
    metric: str,
    mode: str | None,
    curves: Mapping[int | str, Curve],
    styles: Mapping[int | str, Mapping[str, Any]],
) -> None:
    axes.set_xlabel("step")
    label = "\n".join(textwrap.wrap(metric, 36, max_lines=3, placeholder="…"))
    axes.set_ylabel(label, parse_math=False, usetex=False)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=5, integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25)
    finite = []
    for rank, (number, style) in enumerate(styles.items()):
        if curve := curves.get(number):
            values = np.fromiter(curve.values(), float)
            dotted = len(curve) == 1 or (rank < _NAMED_TRIALS and len(curve) <= _MOST_DOTS)
            marker = "o" if dotted else ""
            label = f"trial {number}"
            axes.plot(list(curve), values, marker=marker, markersize=3, label=label, **style)
            if np.isfinite(values).any():
                finite.append(values[np.isfinite(values)])
    if finite:
        _scale(axes, finite, mode)
    else:
        axes.text(0.5, 0.5, "Nothing has been reported.", ha="center", transform=axes.transAxes)


def _scale(axes: "Axes", curves: Sequence[np.ndarray], mode: str | None) -> None:
    """Trials that blew up must not flatten the others. The first curve is always shown whole."""
    lows = np.array([curve.min() for curve in curves])
    highs = np.array([curve.max() for curve in curves])
    usual_low = min(lows[0], np.quantile(lows, 0.5, method="higher"))
    usual_high = max(highs[0], np.quantile(highs, 0.5, method="lower"))
    reach = _WILD_RATIO * (max(usual_high - usual_low, abs(usual_low), abs(usual_high)) or 1)
    values = np.concatenate(curves)
    shown = values[(values >= usual_low - reach) & (values <= usual_high + reach)]
    low, high = shown.min(), shown.max()
    is_log = mode != "max" and low > 0 and high > usual_low * _LOG_RATIO
    if is_log:
        axes.set_yscale("log")
    if len(shown) < len(values):
        margin = 0.05 * ((high - low) or abs(high) or 1)
        axes.set_ylim(low / 1.2 if is_log else low - margin, high + margin)
