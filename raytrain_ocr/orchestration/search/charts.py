"""Draws the charts of a search's summary. Each is returned as the data URL of an SVG image."""

import base64
import io
import math
import warnings
from collections.abc import Callable
from itertools import groupby
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from raytrain_ocr.orchestration.search.space import Space
from raytrain_ocr.orchestration.search.trials import Trial, short
from raytrain_ocr.text.metrics import HIGHER_IS_BETTER, error_of

_STYLE: Any = {
    "svg.fonttype": "none",  # The browser has glyphs that matplotlib's fonts lack.
    "text.parse_math": False,  # A `$` in a searched value stays text.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa5b1",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9edf1",
    "legend.frameon": False,
}
_BEST, _BROKEN, _OTHER = "#146c37", "#b3202c", "#9aa5b1"
# The colours of the best curves, by rank.
_RANKS = (_BEST, "#2563c9", "#ff7f0e", "#9467bd", "#17becf", "#8c564b", "#e377c2", "#bcbd22")
_WIDE, _HALF = (11.3, 3.9), (5.6, 3.3)


def space_chart(space: Space, trials: list[Trial], winner: Trial | None) -> str:
    """Plots the score over one or two searched keys, preferring learning rate and momentum."""
    dimensions, metric = space.config.tune.space, space.config.train.metric
    keys = sorted(dimensions, key=lambda key: (key != "optim.lr", key != "optim.momentum"))[:2]
    # The config's own values may have no place on the axes.
    trials = [t for t in trials if all(_has_position(space, key, t.params[key]) for key in keys)]
    scored = [trial for trial in trials if trial.scored]

    def draw(axes: Axes) -> None:
        def points(some: list[Trial]) -> tuple[list[Any], list[Any]]:
            found = [[_position(space, key, t.params[key]) for t in some] for key in keys]
            return found[0], found[1] if len(keys) == 2 else [t.score(metric) for t in some]

        for name, key in zip("xy", keys, strict=False):
            _lay_out_axis(axes, name, space, key, [trial.params[key] for trial in trials])
        if scored:
            scores = [trial.score(metric) for trial in scored]
            wide = _spans_decades(metric, scores)
            colours: Any = {
                "cmap": "viridis_r" if metric in HIGHER_IS_BETTER else "viridis",
                "norm": "log" if wide else "linear",
            }
            dots = axes.scatter(*points(scored), s=130, c=scores, clip_on=False, **colours)
            bar = axes.figure.colorbar(dots, label=f"{metric} (darker is better)", pad=0.02)
            if wide:
                _log_ticks(bar.ax.yaxis)
        for rank, (trial, x, y) in enumerate(zip(scored[:20], *points(scored), strict=False)):
            label = f"{trial.number:03d}" + (" pruned" if trial.outcome.status == "pruned" else "")
            # Trials of similar rank are often close, so labels alternate between two positions.
            offset, side = ((9, -3), "left") if rank % 2 else ((0, 13), "center")
            axes.annotate(label, (x, y), offset, textcoords="offset points", ha=side, size=9)
        if winner and winner in trials:
            ring: Any = {"facecolors": "none", "edgecolors": _BEST, "linewidths": 2}
            axes.scatter(*points([winner]), s=340, label="best", clip_on=False, **ring)
        for status, marker in (("diverged", "x"), ("failed", "+")):
            if broken := [trial for trial in trials if trial.outcome.status == status]:
                x, y = points(broken)
                style: Any = {"marker": marker, "c": _BROKEN, "linewidths": 2.5, "clip_on": False}
                if len(keys) == 1:  # These trials have no score, so they go along the top.
                    y, style["transform"] = [1.0] * len(x), axes.get_xaxis_transform()
                axes.scatter(x, y, s=90, label=status, **style)
        if len(keys) == 1:
            axes.set_ylabel(metric)

    return _chart(_WIDE, draw)


def curves_chart(metric: str, trials: list[Trial], winner: Trial | None) -> str:
    def draw(axes: Axes) -> None:
        for rank, trial in enumerate(trials):
            # A quick validation repeats the best score so far, which would look like a plateau.
            gains = [next(same) for _, same in groupby(trial.curve, lambda point: point[1])]
            # `error_of` is its own inverse, so this turns the error back into the score.
            curve = {x: error_of({metric: error}, metric) for x, error in gains + trial.curve[-1:]}
            _draw_curve(axes, curve, trial, rank, trial is winner)
        axes.set(xlabel="% of the run", ylabel=f"best validation {metric} so far")
        if _spans_decades(metric, [error for trial in trials for _, error in trial.curve]):
            _log_scale(axes, "y")

    return _chart(_HALF, draw)


def loss_chart(losses: list[tuple[Trial, dict[int, float]]], winner: Trial | None) -> str:
    def draw(axes: Axes) -> None:
        # An exploded loss would flatten the other curves, so it is drawn along the top.
        sound = (y for trial, curve in losses if trial.scored for y in curve.values())
        top = 3 * max(filter(math.isfinite, sound), default=1e9)
        for rank, (trial, curve) in enumerate(losses):
            shown = {x: y if y < top else top for x, y in curve.items() if y != 0}
            _draw_curve(axes, shown, trial, rank, trial is winner)
        axes.set(xlabel="step", ylabel="training loss")
        _log_scale(axes, "y")

    return _chart(_HALF, draw)


def _draw_curve(
    axes: Axes, curve: dict[Any, float], trial: Trial, rank: int, is_best: bool
) -> None:
    """The best curves are named in the legend, and the others at their ends."""
    if not curve:
        return
    name, kind = f"{trial.number:03d}", "best" if is_best else trial.outcome.status
    in_legend = rank < len(_RANKS)
    axes.plot(
        list(curve),
        list(curve.values()),
        color=(_RANKS[rank] if in_legend else _OTHER) if trial.scored else _BROKEN,
        linewidth=2.5 if is_best else 1.2,
        marker="o" if trial.scored else "x",
        markevery=[-1],
        markersize=5,
        zorder=2 + 1 / (1 + rank),
        label=f"{name} {kind}".removesuffix(" finished") if in_legend else None,
    )
    if not (in_legend and trial.scored):  # Its colour is not its own.
        axes.annotate(name, [*curve.items()][-1], (5, 0), textcoords="offset points", size=8)


def _spans_decades(metric: str, scores: list[float]) -> bool:
    """Returns whether to use a log scale, without which one poor score hides the good ones."""
    return metric not in HIGHER_IS_BETTER and 0 < 10 * min(scores or [0]) < max(scores)


def _has_position(space: Space, key: str, value: Any) -> bool:
    is_log = space.config.tune.space[key].loguniform
    return key in space.options or (type(value) in (int, float) and (value > 0 or not is_log))


def _listed(space: Space, key: str) -> list[Any]:
    options, own = space.options[key], space.own[key]
    listed = options if own in options else [own, *options]
    # Numbers go in order, after any other values such as `auto`.
    return sorted(listed, key=lambda value: value if type(value) in (int, float) else -math.inf)


def _position(space: Space, key: str, value: Any) -> Any:
    return _listed(space, key).index(value) if key in space.options else value


def _lay_out_axis(axes: Axes, name: str, space: Space, key: str, values: list[Any]) -> None:
    """Spans the whole range of the search, so that a value at its edge is easy to see."""
    if space.config.tune.space[key].loguniform:
        _log_scale(axes, name)
    if key in space.options:
        labels = [short(option)[-30:] for option in _listed(space, key)]
        getattr(axes, f"{name}axis").set_ticks(range(len(labels)), labels)
        ends = [-0.5, len(labels) - 0.5]
    else:
        ends = [*space.bounds[key], *values]
    axes.set(**{f"{name}label": key, f"{name}lim": (min(ends), max(ends))})


def _log_scale(axes: Axes, name: str) -> None:
    axes.set(**{f"{name}scale": "log"})
    _log_ticks(getattr(axes, f"{name}axis"))


def _log_ticks(axis: Axis) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 3)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _chart(size: tuple[float, float], draw: Callable[[Axes], None]) -> str:
    file = io.BytesIO()
    # matplotlib warns of glyphs that it lacks, and of axes with nothing on them.
    with rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure = Figure(size, layout="constrained")
        axes = figure.subplots()
        draw(axes)
        figure.legend(loc="outside upper left", ncols=4, markerscale=0.7, fontsize=9)
        figure.savefig(file, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
