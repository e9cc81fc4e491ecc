"""The `data suspects` command: ranks the labels that are probably wrong."""

import logging
import os
import tempfile
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from raytrain_ocr.config import Config, load_config
from raytrain_ocr.config.loading import ConfigLike
from raytrain_ocr.config.schema import FINE_TUNING
from raytrain_ocr.data.formats import PAGE_FORMATS
from raytrain_ocr.data.formats.containers import container_files
from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.data.memory import Data, as_place
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.data.storage.corrections import read_decisions
from raytrain_ocr.data.storage.dataset import Dataset, Split
from raytrain_ocr.decoding.decoded import Decoded, Outputs
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import check_file
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.inference.pipeline import Pipeline
from raytrain_ocr.inference.torch_engine import TorchEngine
from raytrain_ocr.labelling.judges import train_judges
from raytrain_ocr.labelling.readings import read_split, readable_rows
from raytrain_ocr.labelling.review import (
    MAX_REVIEWED,
    REVIEW_PAGE,
    ReviewLine,
    Rounds,
    decisions_in,
    describe_origin,
    render_review,
    write_crop,
)
from raytrain_ocr.networks.recognizer import Recognizer
from raytrain_ocr.text.vocab import Vocabulary

log = logging.getLogger(__name__)

IMPOSSIBLE = 1000.0  # The score of a label that the judge cannot write for its image at all.
MOST_FOLDS = 20


class Suspect(NamedTuple):
    image: str  # As the source names it.
    line: int | None
    label: str
    prediction: str
    confidence: float  # The judge's, for its prediction.
    score: float  # The log of how many times likelier the judge finds that than the label.


class Suspects(NamedTuple):
    suspects: list[Suspect]  # The likeliest mistakes come first.
    samples: int  # The lines that were judged.
    page: str  # The review page.

    def __repr__(self) -> str:
        return (
            f"Suspects({len(self.suspects):,} suspects, samples={self.samples}, page={self.page!r})"
        )


def find_suspects(
    data: Data,
    config: ConfigLike | None = None,
    out: str | os.PathLike[str] = "suspects.html",
    folds: int = 2,
) -> Suspects:
    """Ranks the labels that are probably wrong, and writes a page on which to correct them.

    Args:
        data: As for `Reader.evaluate`.
        config: Says how to train the judges. By default, a pretrained model is fine-tuned.
        out: The review page to write. It replaces only an earlier one.
        folds: How many judges to train. Each reads the lines that it has not trained on.

    Returns:
        Every line that its judge reads differently from its label.

    Raises:
        InputError: If the data or an argument cannot be used, or the base has seen these lines.
        RunError: If a judge diverges.
    """
    if not 2 <= folds <= MOST_FOLDS:
        raise InputError(f"There cannot be {folds} folds. Give from 2 to {MOST_FOLDS}.")
    config, page = load_config(config or FINE_TUNING), Location.of(out)
    check_file(page, REVIEW_PAGE)
    if not page.exists():  # A folder that cannot be written must not show only after the training.
        page.write(b"")
        page.delete()
    with (
        as_place(data, config.data) as source,
        open_dataset(source, config) as dataset,
        tempfile.TemporaryDirectory() as scratch,
    ):
        for note in dataset.describe_marked():
            log.info(note)
        lines, found = Split(dataset, readable_rows(dataset)), dict[int, Suspect]()
        for judge, rows in train_judges(lines, config, folds, Location.of(scratch)):
            found |= _judge(judge, Split(dataset, rows))
        ranked = dict(sorted(found.items(), key=lambda item: -item[1].score))
        _write_page(page, lines, ranked, config, judge.vocab)
    return Suspects(list(ranked.values()), len(lines.rows), os.fspath(out))


def _write_page(
    out: Location, lines: Split, ranked: dict[int, Suspect], config: Config, vocab: Vocabulary
) -> None:
    dataset, pack = lines.dataset, lines.dataset.packs[0]
    crops, files = out.parent / f"{out.name.rpartition('.')[0]}-images", _files_of(dataset)

    def line_at(row: int) -> ReviewLine:
        keys = "name", "line", "image", "label", "fingerprint", "page", "labelled_by"
        name, line, image, label, fingerprint, page, model = (dataset.value(k, row) for k in keys)
        file = files.get(name) or write_crop(image, fingerprint, crops)
        return ReviewLine(str(file), label, fingerprint, page, model, describe_origin(name, line))

    shown = (
        (
            replace(line_at(row), suggestion=suspect.prediction, confidence=suspect.confidence),
            dataset.value("image", row),
        )
        for row, suspect in list(ranked.items())[:MAX_REVIEWED]
    )
    decisions = decisions_in(pack.opened) | read_decisions(config.data)
    images = dataset.column("fingerprint")
    rounds = Rounds.of(pack.source, images, decisions, lambda rows: map(line_at, rows))
    title = "Labels that may be wrong"
    subtitle = (
        f"{pack.source}. A model reads {len(ranked):,} of {len(lines.rows):,} lines differently "
        "from their labels. The likeliest mistakes come first."
    )
    html = render_review(title, subtitle, shown, vocab.direction, rounds, vocab.by_line)
    out.write(html.encode())


def _files_of(dataset: Dataset) -> dict[str, object]:
    """Returns each line's own file, by its name. A pack lacks it, so the source is read again."""
    opened = dataset.packs[0].opened
    if not opened or opened.source.format in PAGE_FORMATS or container_files(opened.source):
        return {}
    return {sample.name: sample.image for sample in opened}


def _judge(judge: Engine, lines: Split) -> dict[int, Suspect]:
    """Returns the lines whose label is not what the judge reads, by their rows."""
    assert isinstance(judge, TorchEngine)
    dataset, model, scores = lines.dataset, judge.model, dict[int, float]()

    @torch.no_grad()
    def score_batch(indices: list[int], outputs: Outputs, decoded: list[Decoded]) -> None:
        rows = lines.rows[indices]
        for index, (row, (text, *_)) in enumerate(zip(rows.tolist(), decoded, strict=True)):
            label = dataset.value("label", row)
            if model.vocab.split(label) != model.vocab.split(text):
                own = tuple(output[index : index + 1] for output in outputs)
                odds = _loss(model, own, label) - _loss(model, own, text)
                scores[row] = float(np.nan_to_num(odds, nan=0, posinf=IMPOSSIBLE, neginf=0))

    def suspect(row: int, text: str, confidence: float) -> Suspect:
        name, line, label = (dataset.value(key, row) for key in ("name", "line", "label"))
        return Suspect(name, line, label, text, confidence, scores[row])

    readings = read_split(Pipeline(judge, on_batch=score_batch, early=True), lines)
    return {
        row: suspect(row, text, confidence)
        for row, text, confidence, _ in readings
        if row in scores
    }


def _loss(model: Recognizer, outputs: Outputs, text: str) -> float:
    """Returns the negative log-probability of a text, given the outputs for one image."""
    try:
        ids = model.vocab.encode(text)
    except KeyError:  # It has a character that `data.dictionary` lacks.
        return np.inf
    if model.too_long(ids, max(model.image.sizes, key=lambda size: size[1])):
        return np.inf
    return float(model.loss_of_outputs(outputs, Labels.of([ids], [True]).to(model.device)).total)
