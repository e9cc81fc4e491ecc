"""The `data suspects` command: ranks the labels that are probably wrong."""

import logging
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from raytrain_ocr.config import Config
from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.data.storage.dataset import Rows, Split
from raytrain_ocr.decoding.decoded import Decoded, Outputs
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import check_file
from raytrain_ocr.inference.reader import ProgressCallback, Reader
from raytrain_ocr.inference.torch_engine import TorchEngine
from raytrain_ocr.labelling.judges import train_judges
from raytrain_ocr.labelling.readings import read_split, readable_rows
from raytrain_ocr.labelling.review import REVIEW_PAGE, old_records_of, render_review
from raytrain_ocr.labelling.review_files import MAX_REVIEWED, LineFiles
from raytrain_ocr.networks.ctc.loss import ctc_losses
from raytrain_ocr.networks.ctc.recognizer import CtcRecognizer
from raytrain_ocr.networks.recognizer import Recognizer
from raytrain_ocr.training.report import Report

log = logging.getLogger(__name__)

IMPOSSIBLE = 1000.0  # The score of a label that the judge cannot write for its image at all.


class Suspect(NamedTuple):
    image: str  # As the source names it.
    line: int | None
    label: str
    prediction: str
    confidence: float  # The judge's, for its prediction.
    score: float  # The log of how many times likelier the judge finds that than the label.


def find_suspects(
    path: str,
    config: Config,
    folds: int,
    page: Location,
    watch_training: Callable[[str, Report], None],
    watch_reading: ProgressCallback,
) -> tuple[list[Suspect], int]:
    """Writes the review page. Returns the suspects, likeliest first, and the number of lines."""
    check_file(page, REVIEW_PAGE)
    if not page.exists():  # A folder that cannot be written must not show only after the training.
        page.write(b"")
        page.delete()
    with open_dataset(path, config) as dataset, tempfile.TemporaryDirectory() as scratch:
        for note in dataset.describe_marked():
            log.info(note)
        lines, found = Split(dataset, readable_rows(dataset)), dict[int, Suspect]()
        for judge, rows in train_judges(lines, config, folds, Location.of(scratch), watch_training):
            found |= _judge(judge, Split(dataset, rows), watch_reading)
        ranked = sorted(found.items(), key=lambda item: -item[1].score)

        crops = page.parent / f"{page.name.rpartition('.')[0]}-images"
        files = LineFiles(dataset, crops)
        shown = (
            (
                files.line(
                    row,
                    suspect.label,
                    labelled_by=dataset.value("labelled_by", row),
                    suggestion=suspect.prediction,
                    confidence=suspect.confidence,
                ),
                dataset.value("image", row),
            )
            for row, suspect in ranked[:MAX_REVIEWED]
        )
        subtitle = (
            f"{dataset.packs[0].source}. A model reads {len(ranked):,} of {len(lines.rows):,} "
            "lines differently from their labels. The likeliest mistakes come first."
        )
        rounds = files.rounds(config.data, old_records_of(page.read()) if page.exists() else ())
        title, vocab = "Labels that may be wrong", judge.vocab
        html = render_review(title, subtitle, shown, vocab.direction, rounds, vocab.by_line)
        page.write(html.encode())
    return [suspect for _, suspect in ranked], len(lines.rows)


def _judge(judge: Reader, lines: Split, watch: ProgressCallback) -> dict[int, Suspect]:
    """Returns the lines whose label is not what the judge reads, by their rows."""
    assert isinstance(judge.engine, TorchEngine)
    dataset, model, scores = lines.dataset, judge.engine.model, dict[int, float]()

    @torch.no_grad()
    def score_batch(rows: Rows, outputs: Outputs, decoded: list[Decoded]) -> None:
        for index, (row, (text, *_)) in enumerate(zip(rows.tolist(), decoded, strict=True)):
            label = dataset.value("label", row)
            if model.vocab.split(label) != model.vocab.split(text):
                own = tuple(output[index : index + 1] for output in outputs)
                odds = _loss(model, own, label) - _loss(model, own, text)
                scores[row] = float(np.nan_to_num(odds, nan=0, posinf=IMPOSSIBLE, neginf=0))

    def suspect(row: int, text: str, confidence: float) -> Suspect:
        name, line, label = (dataset.value(key, row) for key in ("name", "line", "label"))
        return Suspect(name, line, label, text, confidence, scores[row])

    return {
        row: suspect(row, text, confidence)
        for row, text, confidence, *_ in read_split(judge, lines, watch, score_batch)
        if row in scores
    }


def _loss(model: Recognizer, outputs: Outputs, text: str) -> float:
    """Returns the negative log-probability of a text, given the outputs for one image."""
    try:
        ids = model.vocab.encode(text)
    except KeyError:  # It has a character that `data.dictionary` lacks.
        return np.inf
    labels = Labels.of([ids], [True]).to(model.device)
    if isinstance(model, CtcRecognizer):
        return float(ctc_losses(outputs[0], labels))
    # The other families generate their text, so their outputs are the encoder's features.
    too_long = model.too_long(ids, model.image.sizes[0])
    return np.inf if too_long else float(model.loss(outputs, labels).total)
