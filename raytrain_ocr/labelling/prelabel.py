"""The `label` command: labels images with a model, and writes the page for reviewing them."""

import json
import logging
from typing import NamedTuple

import numpy as np

from raytrain_ocr.config.schema import SourceConfig
from raytrain_ocr.data.splits import open_unlabelled_dataset
from raytrain_ocr.data.storage.corrections import read_corrections
from raytrain_ocr.data.storage.dataset import Dataset, Rows, Split
from raytrain_ocr.errors import InputError
from raytrain_ocr.inference.reader import ProgressCallback, Reader
from raytrain_ocr.labelling.picking import pick
from raytrain_ocr.labelling.readings import read_split, readable_rows
from raytrain_ocr.labelling.review import render_review
from raytrain_ocr.labelling.review_files import CROP_FILE, MAX_REVIEWED, LineFiles
from raytrain_ocr.location import Location
from raytrain_ocr.outputs import new_folder

log = logging.getLogger(__name__)

LABELS, PAGE, CROPS = "labels.jsonl", "review.html", "images"


class Prelabelled(NamedTuple):
    images: int  # All lines of the source.
    unreadable: int
    labelled: int  # The lines in `labels`.
    to_review: int  # The lines on `page`.
    labels: str
    page: str


def prelabel(
    reader: Reader, images: str, out: Location, count: int | None, watch: ProgressCallback
) -> Prelabelled:
    """Writes LABELS and PAGE into the new folder `out`.

    Args:
        reader: The model. Its `data` section says how to read the source.
        images: Anything that `data.unlabelled` takes.
        count: How many lines to pick. With None, every line is labelled.
    """
    data = reader.config.data
    source = SourceConfig(path=images, format=data.format)
    with (
        new_folder(out, f"{LABELS}|{PAGE}|{CROPS}/{CROP_FILE}"),
        open_unlabelled_dataset(source, data) as dataset,
    ):
        readable = readable_rows(dataset)
        rows = _not_checked(reader, dataset, readable) if count else readable
        readings = read_split(reader, Split(dataset, rows), watch, with_doubts=True)
        readings = pick(readings, count) if count else readings

        files = LineFiles(dataset, out / CROPS)
        lines = {
            row: files.line(
                row, text, labelled_by=reader.checkpoint, doubts=doubts, confidence=confidence
            )
            for row, text, confidence, _, doubts in readings
        }
        records = (json.dumps(line.record(), ensure_ascii=False) for line in lines.values())
        (out / LABELS).write("".join(f"{record}\n" for record in records).encode())

        shown, which = readings, "The most useful lines come first." if count else ""
        if len(readings) > MAX_REVIEWED:
            shown = sorted(readings, key=lambda reading: reading.confidence)[:MAX_REVIEWED]
            which = f"These are the {MAX_REVIEWED:,} least sure of {len(readings):,} lines."
        page = render_review(
            "Check the model's labels",
            f"{dataset.packs[0].source}. {which}",
            ((lines[row], dataset.value("image", row)) for row, *_ in shown),
            reader.vocab.direction,
        )
        (out / PAGE).write(page.encode())
        counts = len(dataset), len(dataset) - len(readable), len(lines), len(shown)
    return Prelabelled(*counts, str(out / LABELS), str(out / PAGE))


def _not_checked(reader: Reader, dataset: Dataset, rows: Rows) -> Rows:
    """Leaves out copies, and the lines that a person has dealt with."""
    corrected = np.array(list(read_corrections(reader.config.data)), np.uint64)
    checked = np.concatenate([reader.engine.seen.checked, corrected])
    is_checked = np.isin(dataset.column("fingerprint")[rows], checked, kind="sort")
    new = dataset.without_copies(rows[~is_checked])
    why = "are copies, or are labelled in the model's own data or in data.corrections"
    if not len(new):
        raise InputError(f"There is nothing to pick: all {len(rows):,} images {why}.")
    if len(new) < len(rows):
        log.info(f"{len(rows) - len(new):,} images {why}. They are not picked.")
    return new
