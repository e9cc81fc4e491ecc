"""The `eval` command: scores a model on one source, and writes the report and the results."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np

from raytrain_ocr.config import Config
from raytrain_ocr.data.images import MISSING
from raytrain_ocr.data.layout import TURNED_ADVICE, turned_by_corners
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.data.storage.dataset import Dataset, Split
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.decoding.decoded import Decoded
from raytrain_ocr.errors import InputError
from raytrain_ocr.evaluation.pairing import groups_of
from raytrain_ocr.evaluation.reliability import acceptance, calibration_error
from raytrain_ocr.evaluation.report import REPORT, render_report
from raytrain_ocr.evaluation.results_file import RESULTS, write_results
from raytrain_ocr.evaluation.scored_lines import Findings
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import check_file
from raytrain_ocr.inference.fetching import samples_of
from raytrain_ocr.inference.pipeline import Pipeline
from raytrain_ocr.inference.prediction import Prediction
from raytrain_ocr.runtime.logged_warnings import collect_warnings
from raytrain_ocr.text.metrics import PROTOCOLS, SampleScore, Tally
from raytrain_ocr.text.vocab import Vocabulary

log = logging.getLogger(__name__)

Place = str | os.PathLike[str]
Watch = Callable[[int, int], None] | None


def score_source(
    pipeline: Pipeline,
    source: str,
    protocol: str,
    intervals: bool,
    report: Place | None,
    watch: Watch,
    results: Place | None,
    max_error: float,
    earlier_warnings: Sequence[str],
) -> dict[str, Any]:
    """`Reader.evaluate` describes the arguments and the result."""
    engine = pipeline.engine
    normalize = normalizer(protocol, engine.vocab)
    if not 0 <= max_error < 1:
        raise InputError(f"The error rate cannot be {max_error}. For 1%, give 0.01.")
    for file, kind in ((report, REPORT), (results, RESULTS)):
        if file is not None:
            check_file(Location.of(file), kind)
    with collect_warnings() as warnings, open_labelled(source, engine.config) as dataset:
        if results is not None and str(Location.of(results)) == dataset.packs[0].source:
            raise InputError(f"{results} holds the labels. Give another name for the results.")
        findings = Findings(dataset, engine.vocab, normalize, groups_of(dataset.whole()))
        scores = score_dataset(pipeline, findings, watch, max_error, intervals)
        scores["protocol"] = protocol
        if report is not None:
            shown = [*earlier_warnings, *warnings]
            page = render_report(findings, scores, engine.name, source, max_error, shown)
            Location.of(report).write(page.encode(errors="replace"))
        if results is not None:
            write_results(findings, Location.of(results))
    return scores


@contextmanager
def open_labelled(source: str, config: Config) -> Iterator[Dataset]:
    """Opens the data to score, and warns of what is wrong with it."""
    with open_dataset(source, config, validation=True) as dataset:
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


def score_dataset(
    pipeline: Pipeline,
    findings: Findings,
    watch: Watch,
    max_error: float,
    intervals: bool = True,
    subject: str = "This model",
) -> dict[str, Any]:
    """Fills the empty `findings`, and returns the scores. A warning calls the model `subject`."""
    dataset = findings.dataset
    seen = _count_trained_on(dataset, pipeline.engine.seen, subject)
    scores: dict[str, Any] = _score(pipeline, findings, watch).rates()
    outcomes = findings.confidences[dataset.readable], findings.correct[dataset.readable]
    scores |= {"calibration_error": calibration_error(*outcomes)}
    by_model = dataset.by_model()
    rows = np.flatnonzero(dataset.readable & ~by_model)
    checked = findings.confidences[rows], findings.correct[rows]
    accepted = acceptance(*checked, max_error, int((~by_model).sum()), findings.groups.take(rows))
    scores |= accepted.scores() | {"unreadable": int((~dataset.readable).sum())}
    doubts = {"trained_on": seen, "model_labelled": int(by_model.sum())}
    scores |= {name: lines for name, lines in doubts.items() if lines}
    if intervals:
        scores["intervals"] = findings.intervals | accepted.intervals()
    digest = hashlib.sha256(dataset.packs[0].digest().encode()).hexdigest()[:16]
    return scores | {"data_digest": digest}


def _score(pipeline: Pipeline, findings: Findings, watch: Watch) -> Tally:
    engine, dataset, done = pipeline.engine, findings.dataset, count(1)

    def record(row: int, prediction: Prediction | None, score: SampleScore) -> None:
        findings.record(row, prediction, score)
        if watch:
            watch(next(done), len(dataset))

    if engine.is_concurrent:
        tally = Tally()
        for row, result in enumerate(pipeline(samples_of(dataset.whole()))):
            found = None if result.error else Prediction(result.text or "", result.confidence or 0)
            text = found and findings.normalize(found.text)
            record(row, found, tally.score(findings.truth(row), text, engine.vocab))
        return tally

    # A checkpoint is scored as it is during training, so that it has a loss too.
    from raytrain_ocr.data.loading.store import ImageStore
    from raytrain_ocr.evaluation.network_scores import evaluate
    from raytrain_ocr.inference.torch_engine import TorchEngine

    def on_sample(_: int, row: int, line: Decoded | None, score: SampleScore) -> None:
        record(row, line and Prediction(line.text, *engine.calibration([line])), score)

    assert isinstance(engine, TorchEngine)
    store, rows = ImageStore(dataset, engine.model.image), np.arange(len(dataset))
    (tally,) = evaluate(
        engine.model, [pipeline.decoder], store, rows, 0, 1, findings.normalize, on_sample
    )
    return tally


def count_unreadable(split: Split, consequence: str) -> int:
    """Warns of unreadable images, and raises InputError if all are."""
    dataset, rows = split
    if len(unreadable := rows[~dataset.readable[rows]]):
        first = dataset.describe_fault(unreadable[0])
        if len(unreadable) == len(rows):
            missing = dataset.value("fault", unreadable[0]).startswith(MISSING)
            raise InputError(f"No image is readable. {first}.{' Is data.root needed?' * missing}")
        log.warning(f"{len(unreadable):,} unreadable images {consequence}. {first}.")
    return len(unreadable)


def _count_trained_on(dataset: Dataset, record: SeenImages, subject: str) -> int:
    """Returns how many of the images were trained on, and warns that they inflate the scores."""
    seen = record.count_trained_on(dataset.column("fingerprint")[dataset.readable])
    if seen:
        log.warning(
            f"{subject} has trained on {'about ' * record.is_sample}{seen:,} of these "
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
