"""The `compare` command: scores two models on the same lines, and tests their difference."""

import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.config.loading import Overrides, as_strings
from raytrain_ocr.data.memory import Data
from raytrain_ocr.errors import InputError
from raytrain_ocr.evaluation.comparison_report import COMPARISON, render_comparison
from raytrain_ocr.evaluation.evaluate import (
    count_trained_on,
    name_of,
    normalizer,
    open_labelled,
    scores_of,
)
from raytrain_ocr.evaluation.pairing import WEIGHTS, Pairing, common_rules, groups_of
from raytrain_ocr.evaluation.scored_lines import ScoredLines
from raytrain_ocr.evaluation.significance import Groups
from raytrain_ocr.evaluation.verdict import ORDINALS, Comparison, MetricTest
from raytrain_ocr.files.location import Location, Place
from raytrain_ocr.files.outputs import check_file
from raytrain_ocr.files.uris import redact
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.inference.opening import open_engine
from raytrain_ocr.inference.prediction import ProgressCallback
from raytrain_ocr.runtime.logged_warnings import collect_warnings
from raytrain_ocr.text.metrics import HIGHER_IS_BETTER

if TYPE_CHECKING:
    from raytrain_ocr.reader import Reader

_KEYS_OF_THE_FILES = ("root", "corrections", "format", "columns", "encoding")


def compare(
    first: "Place | Reader",
    second: "Place | Reader",
    data: Data,
    overrides: Overrides = (),
    *,
    metric: str = "accuracy",
    protocol: str = "strict",
    page_pattern: str | None = None,
    report: Place | None = None,
    watch: ProgressCallback | None = None,
) -> Comparison:
    """Scores two models on the same labelled lines, and tests whether one is really better.

    Args:
        first: Any model that `Reader` opens, or a `Reader` with overrides of its own.
        second: The other model. A difference is its score minus the first model's.
        data: As for `Reader.evaluate`.
        overrides: As for `Reader`. They apply to each model that is not a `Reader` yet.
        metric: Decides the verdict: `accuracy`, `cer`, `edit_distance`, `bleu`,
            `token_accuracy` or, for formulas, `same_rendering`.
        protocol: As for `Reader.evaluate`.
        page_pattern: A regular expression. Images whose names give the same match are from one
            page. Annotated pages need none. Without either, runs of neighbours count as pages.
        report: An HTML file to write, with the lines on which the models differ.
        watch: Is called after each prediction with the number done and the total.

    Returns:
        The test of each metric. Its `verdict` and its `notes` say what that means.

    Raises:
        InputError: If a model cannot be opened, no image is readable, or an argument is wrong.
    """
    if metric not in WEIGHTS:
        raise InputError(f"There is no metric {metric}. Use one of {', '.join(WEIGHTS)}.")
    if report is not None:
        check_file(Location.of(report), COMPARISON)
    overrides = as_strings(overrides)
    engines = [
        open_engine(model, overrides) if isinstance(model, str | os.PathLike) else model.engine
        for model in (first, second)
    ]
    for key in _KEYS_OF_THE_FILES:
        if getattr(engines[0].config.data, key) != getattr(engines[1].config.data, key):
            raise InputError(f"Both models get the same lines, so give data.{key} to both.")
    rules = common_rules([engine.vocab for engine in engines])
    normalize = normalizer(protocol, rules)
    if metric == "same_rendering" and rules.tokenizer != "latex":
        raise InputError("The metric same_rendering is for models of formulas.")

    with collect_warnings() as warnings, open_labelled(data, engines[0].config) as dataset:
        groups = groups_of(dataset.whole(), page_pattern)
        evaluations, texts = [], []
        for number, engine in enumerate(engines):
            trained_on = count_trained_on(dataset, engine, f"The {ORDINALS[number]} model")
            watch_own = watch and partial(_watch_both, watch, number)
            own_rules = normalizer(protocol, engine.vocab)
            lines = ScoredLines(engine, dataset, own_rules, groups, watch_own)
            evaluations.append(scores_of(lines, protocol, trained_on) | {"checkpoint": engine.name})
            texts.append(lines.texts)

        pairing = Pairing(dataset, np.arange(len(dataset)), texts, rules, normalize)
        unseen = np.flatnonzero(~_trained_on(engines, dataset.column("fingerprint")))
        without_trained_on = None
        if 0 < len(unseen) < len(dataset):
            rest = Pairing(dataset, unseen, texts, rules, normalize)
            without_trained_on = _test(rest, metric, groups)
        metrics = {name: _test(pairing, name, groups) for name in pairing.metrics}
        as_if_unrelated = pairing.difference(metric, groups._replace(are_pages=True))
        edits = [line.edits for line in pairing.disagreements]
        result = Comparison(
            **vars(metrics[metric]),
            metric=metric,
            models=[" ".join([e.name, *map(redact, e.overrides)]) for e in engines],
            differing=len(edits),
            only_right=[sum(pair[side] == 0 for pair in edits) for side in (0, 1)],
            groups=len(np.unique(groups.numbers)),
            p_value_without_runs=None if groups.are_pages else as_if_unrelated.p_value,
            metrics=metrics,
            without_trained_on=without_trained_on,
            evaluations=evaluations,
        )
        if report is not None:
            shown = [*engines[0].warnings, *engines[1].warnings, *warnings]
            page = render_comparison(result, pairing, name_of(data), protocol, shown)
            Location.of(report).write(page.encode(errors="replace"))
    return result


def _watch_both(watch: ProgressCallback, number: int, done: int, total: int) -> None:
    watch(number * total + done, 2 * total)


def _trained_on(engines: Sequence[Engine], images: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Returns True for each image that a model has trained on, or that its record cannot tell."""
    seen = np.zeros(len(images), bool)
    for record in (engine.seen for engine in engines):
        if record.count_trained_on(images):
            seen |= np.isin(images, record.trained_on)
            seen |= record.is_sample & (images > record.trained_on[-1])
    return seen


def _test(pairing: Pairing, metric: str, groups: Groups) -> MetricTest:
    found = pairing.difference(metric, groups)
    return MetricTest(
        samples=int(pairing.rates[0]["samples"]),
        scores=[rates[metric] for rates in pairing.rates],
        difference=found.value,
        interval=found.interval,
        p_value=found.p_value,
        margin=found.margin,
        better=int((found.value > 0) == (metric in HIGHER_IS_BETTER)) if found.is_real else None,
    )
