"""Writes the summary of a search as one HTML file."""

import math
from collections.abc import Iterator
from typing import Any

from raytrain_ocr.orchestration.search.charts import curves_chart, loss_chart, space_chart
from raytrain_ocr.orchestration.search.controller import Search
from raytrain_ocr.orchestration.search.result import SearchResult, repetition
from raytrain_ocr.orchestration.search.space import Params, Space
from raytrain_ocr.orchestration.search.trials import BEST_CONFIG, SUMMARY, short
from raytrain_ocr.templates import render

EDGE = 0.1  # The outer share of a range, on the scale on which it is sampled.


def write_summary(search: Search, result: SearchResult) -> None:
    config, folder, ranked, winner = search.config, search.folder, search.ranked(), search.winner
    metric, best = search.metric, folder / BEST_CONFIG
    losses = search.journal.curves("train/loss")
    page = render(
        "search.html",
        config=config,
        metric=metric,
        scores=list(dict.fromkeys([metric, *({"accuracy"} & result.trials[0].metrics.keys())])),
        trials=ranked,
        winner=winner,
        short=short,
        own=search.space.own,
        notes=[*result.notes(), *edge_notes(search.space, winner.params)] if winner else [],
        importance=search.sampler.importance([(t.params, t.error(metric)) for t in ranked]),
        space_chart=space_chart(search.space, ranked, winner),
        curves_chart=curves_chart(metric, ranked, winner),
        loss_chart=loss_chart(
            [(trial, losses.get(search.recording(trial).key, {})) for trial in ranked], winner
        ),
        best_config=best.read().decode() if winner else "",
        again=repetition(search, winner) if winner else "",
        command=result.continue_command,
    )
    (folder / SUMMARY).write(page.encode())


def edge_notes(space: Space, best: Params) -> Iterator[str]:
    """Yields a note for each best value that lies near an end of its range."""
    for key, value in best.items():
        share = _share_of_range(space, key, value)
        if share is not None and not EDGE < share < 1 - EDGE:
            end, beyond = ("low", "below") if share < 0.5 else ("high", "above")
            where = "at" if 0 <= share <= 1 else "beyond"
            yield (
                f"The best {key}, {short(value)}, lies {where} the {end} end of its range. "
                f"A better value may lie {beyond} it: search a wider range under another name."
            )


def _share_of_range(space: Space, key: str, value: Any) -> float | None:
    """Returns where the value lies in its range, from 0 to 1, or None if there is no order."""
    dimension = space.config.tune.space[key]
    if dimension.bounds:
        if type(value) not in (int, float) or (dimension.loguniform and value <= 0):
            return None  # The config's own value may be `auto`, null or 0.
        scale = math.log if dimension.loguniform else float
        low, high = map(scale, dimension.bounds)
        return (scale(value) - low) / (high - low)
    numbers = sorted({option for option in space.options[key] if type(option) in (int, float)})
    if key == "seed" or len(numbers) < 3 or value not in numbers:  # Two values are both ends.
        return None
    return {numbers[0]: 0.0, numbers[-1]: 1.0}.get(value, 0.5)
