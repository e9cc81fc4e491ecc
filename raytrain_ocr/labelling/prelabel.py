"""The `label` command: labels images with a model, and writes the page for reviewing them."""

import heapq
import json
import logging
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from raytrain_ocr.config.schema import SourceConfig
from raytrain_ocr.data.splits import open_unlabelled_dataset
from raytrain_ocr.data.storage.corrections import read_corrections
from raytrain_ocr.data.storage.dataset import Dataset, Fingerprints, Rows, Split
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import new_folder
from raytrain_ocr.inference.reader import ProgressCallback, Reader
from raytrain_ocr.labelling.picking import pick
from raytrain_ocr.labelling.readings import Reading, read_split, readable_rows
from raytrain_ocr.labelling.review import ReviewLine, Rounds, render_review
from raytrain_ocr.labelling.review_files import CROP_FILE, MAX_REVIEWED, LineFiles
from raytrain_ocr.text.unicode import has_right_to_left, main_direction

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
        rows = readable
        if count:
            rows = rows[not_checked(reader, dataset.column("fingerprint")[rows])]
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

        shown = least_sure(readings, len(readings))
        crops = [
            (lines[row].beside(_persons_label(dataset, row)), dataset.value("image", row))
            for row, *_ in shown
        ]
        rounds = files.rounds(data, [lines[row].record() for row, *_ in shown])
        write_page(out / PAGE, reader, rounds, crops, None if count else len(lines))
        counts = len(dataset), len(dataset) - len(readable), len(lines), len(shown)
    return Prelabelled(*counts, str(out / LABELS), str(out / PAGE))


def _persons_label(dataset: Dataset, row: int) -> str | None:
    return None if dataset.value("labelled_by", row) else dataset.value("label", row)


def least_sure(readings: Iterable[Reading], total: int) -> list[Reading]:
    """Returns what one page can show of `total` readings. If all fit, they keep their order."""
    if total <= MAX_REVIEWED:
        return list(readings)
    return heapq.nsmallest(MAX_REVIEWED, readings, lambda reading: reading.confidence)


def write_page(
    file: Location,
    reader: Reader,
    rounds: Rounds,
    lines: list[tuple[ReviewLine, bytes]],
    total: int | None,
) -> None:
    """`total` counts the lines from which `least_sure` took these. It is None for picked lines."""
    which = "" if total else "The most useful lines come first."
    if total and total > len(lines):
        which = f"These are the {len(lines):,} least sure of {total:,} lines."
    vocab, direction = reader.vocab, reader.vocab.direction
    if not any(map(has_right_to_left, vocab.tokens)):  # A person's labels may have such letters.
        direction = main_direction(line.text for line, _ in lines)
    title, subtitle = "Check the model's labels", f"{rounds.source}. {which}"
    file.write(render_review(title, subtitle, lines, direction, rounds, vocab.by_line).encode())


def not_checked(reader: Reader, images: Fingerprints) -> Rows:
    """Returns the indices of the images, without copies and those that a person has dealt with."""
    corrected = np.array(list(read_corrections(reader.config.data)), np.uint64)
    checked = np.concatenate([reader.engine.seen.checked, corrected])
    distinct, first = np.unique(images, return_index=True)
    new = np.sort(first[~np.isin(distinct, checked, kind="sort")])
    why = "are copies, or are labelled in the model's own data or in data.corrections"
    if not len(new):
        raise InputError(f"There is nothing to pick: all {len(images):,} images {why}.")
    if len(new) < len(images):
        log.info(f"{len(images) - len(new):,} images {why}. They are not picked.")
    return new
