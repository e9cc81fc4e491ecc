"""The `eval` command: scores a model on one source, and writes the report and the results."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from raytrain_ocr.config import Config
from raytrain_ocr.data.images import MISSING
from raytrain_ocr.data.layout import TURNED_ADVICE, turned_by_corners
from raytrain_ocr.data.memory import Data, as_place
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.data.storage.dataset import Dataset, Split
from raytrain_ocr.errors import InputError
from raytrain_ocr.evaluation.line_table import LINE_TABLE, write_line_table
from raytrain_ocr.evaluation.pairing import groups_of
from raytrain_ocr.evaluation.reliability import acceptance, calibration_error
from raytrain_ocr.evaluation.report import REPORT, render_report
from raytrain_ocr.evaluation.scored_lines import ScoredLines
from raytrain_ocr.files.location import Location, Place
from raytrain_ocr.files.outputs import check_file
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.inference.prediction import MAX_ERROR, ProgressCallback
from raytrain_ocr.runtime.logged_warnings import collect_warnings
from raytrain_ocr.text.metrics import PROTOCOLS, Interval
from raytrain_ocr.text.vocab import Vocabulary

log = logging.getLogger(__name__)


class Scores(TypedDict):
    """What `eval` finds. docs/evaluating.md says what each key means."""

    samples: int
    accuracy: float
    cer: float
    bleu: float
    edit_distance: float
    token_accuracy: float
    same_rendering: NotRequired[float]  # Only for formulas.
    empty_share: float
    loss: NotRequired[float]  # These two are there only if PyTorch runs the model.
    shuffled_loss: NotRequired[float]
    calibration_error: float
    accepted_share: float
    accepted_from: NotRequired[float]  # These two are there only if a threshold holds.
    accepted_error: NotRequired[float]
    lines_needed: NotRequired[int]
    unreadable: int
    trained_on: NotRequired[int]  # These two are there only if they are not 0.
    model_labelled: NotRequired[int]
    intervals: NotRequired[dict[str, Interval]]
    data_digest: str
    protocol: str
    checkpoint: NotRequired[str]
    report: NotRequired[str]
    results: NotRequired[str]


def evaluate(
    engine: Engine,
    data: Data,
    protocol: str,
    intervals: bool,
    report: Place | None,
    watch: ProgressCallback | None,
    results: Place | None,
    max_error: float,
) -> Scores:
    """`Reader.evaluate` describes the arguments."""
    normalize = normalizer(protocol, engine.vocab)
    if not 0 <= max_error < 1:
        raise InputError(f"The error rate cannot be {max_error}. For 1%, give 0.01.")
    for file, kind in ((report, REPORT), (results, LINE_TABLE)):
        if file is not None:
            check_file(Location.of(file), kind)
    with collect_warnings() as warnings, open_labelled(data, engine.config) as dataset:
        if results is not None and str(Location.of(results)) == dataset.packs[0].source:
            raise InputError(f"{results} holds the labels. Give another name for the results.")
        trained_on = count_trained_on(dataset, engine, "This model")
        lines = ScoredLines(engine, dataset, normalize, groups_of(dataset.whole()), watch)
        scores = scores_of(lines, protocol, trained_on, max_error, intervals)
        if report is not None:
            shown = [*engine.warnings, *warnings]
            page = render_report(lines, scores, engine.name, name_of(data), max_error, shown)
            Location.of(report).write(page.encode(errors="replace"))
        if results is not None:
            write_line_table(lines, Location.of(results))
    return scores


def name_of(data: Data) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "rows from memory"


@contextmanager
def open_labelled(data: Data, config: Config) -> Iterator[Dataset]:
    """Opens the data to score, and warns of what is wrong with it."""
    with (
        as_place(data, config.data) as source,
        open_dataset(source, config, validation=True) as dataset,
    ):
        count_unreadable(dataset.whole(), "count as wrong")
        for note in dataset.describe_marked():
            log.warning(note)
        if dataset.by_model().any():
            log.warning(
                "A score against a model's labels shows only how well two models agree. `eval` "
                "bases no threshold on those lines."
            )
        if len(turned := turned_by_corners(dataset)):
            log.warning(
                f"{len(turned):,} boxes are turned by the order of their corners, such as "
                f"{dataset.origin(turned[0])}: {TURNED_ADVICE}."
            )
        yield dataset


def scores_of(
    lines: ScoredLines,
    protocol: str,
    trained_on: int,
    max_error: float = MAX_ERROR,
    intervals: bool = True,
) -> Scores:
    dataset, confidences, correct = lines.dataset, lines.confidences, lines.correct
    readable, by_model = dataset.readable, dataset.by_model()
    rows, checked = np.flatnonzero(readable & ~by_model), int((~by_model).sum())
    groups = lines.groups.take(rows)
    accepted = acceptance(confidences[rows], correct[rows], max_error, checked, groups)
    doubts = {"trained_on": trained_on, "model_labelled": int(by_model.sum())}
    scores: dict[str, Any] = {
        **lines.tally.rates(),
        "calibration_error": calibration_error(confidences[readable], correct[readable]),
        **accepted.scores(),
        "unreadable": int((~readable).sum()),
        **{name: count for name, count in doubts.items() if count},
        **({"intervals": lines.intervals | accepted.intervals()} if intervals else {}),
        "data_digest": hashlib.sha256(dataset.packs[0].digest().encode()).hexdigest()[:16],
        "protocol": protocol,
    }
    return cast(Scores, scores)


def count_unreadable(split: Split, consequence: str) -> int:
    """Warns of unreadable images and empty labels. Raises InputError if no image is readable."""
    dataset, rows = split
    if len(unreadable := rows[~dataset.readable[rows]]):
        first = dataset.describe_fault(unreadable[0])
        if len(unreadable) == len(rows):
            missing = dataset.value("fault", unreadable[0]).startswith(MISSING)
            raise InputError(f"No image is readable. {first}.{' Is data.root needed?' * missing}")
        log.warning(f"{len(unreadable):,} unreadable images {consequence}. {first}.")
    if empty := sum(not label.strip() for label in dataset.texts("label").take(rows).to_pylist()):
        log.warning(f"{empty:,} labels are empty, so any text on their images counts as an error.")
    return len(unreadable)


def count_trained_on(dataset: Dataset, engine: Engine, subject: str) -> int:
    """Returns how many of the images were trained on, and warns that they inflate the scores."""
    seen = engine.seen.count_trained_on(dataset.column("fingerprint")[dataset.readable])
    if seen:
        log.warning(
            f"{subject} has trained on {'about ' * engine.seen.is_sample}{seen:,} of these "
            f"{len(dataset):,} images. The scores are too high for new images, and wrong "
            "labels stay hidden; `data suspects` finds those."
        )
    return seen


def normalizer(protocol: str, vocab: Vocabulary) -> Callable[[str], str]:
    """Returns the function that normalises a text for this protocol."""
    if protocol not in PROTOCOLS:
        raise InputError(f"There is no protocol {protocol}. Use one of {', '.join(PROTOCOLS)}.")
    if protocol != "strict" and vocab.tokenizer == "latex":
        raise InputError(f"The protocol {protocol} is for text. Formulas are scored strictly.")
    return lambda text: PROTOCOLS[protocol](vocab.clean(text))
