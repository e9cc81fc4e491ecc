"""The `label` command: labels images with a model, and writes the page for reviewing them.

In this process and on a cluster alike, the labels first become a `LabelTable`.
"""

import heapq
import json
import logging
import tempfile
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.storage.corrections import read_decisions
from raytrain_ocr.data.storage.dataset import Fingerprints
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import new_folder
from raytrain_ocr.inference.bulk.part_folder import PartFolder
from raytrain_ocr.inference.bulk.part_predictor import Row
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.inference.fetching import Lines
from raytrain_ocr.inference.prediction import Messages
from raytrain_ocr.labelling.label_table import SCHEMA, LabelTable, label_rows
from raytrain_ocr.labelling.picking import pick
from raytrain_ocr.labelling.review import (
    CROP_FILE,
    MAX_REVIEWED,
    Rounds,
    decisions_in,
    render_review,
)
from raytrain_ocr.runtime.progress import track
from raytrain_ocr.text.unicode import has_right_to_left, main_direction

log = logging.getLogger(__name__)

LABELS, PARTS, PAGE, CROPS = "labels.jsonl", "labels", "review.html", "images"
_ROWS_AT_ONCE = 64


class Labelled(NamedTuple):
    """What `label` has done."""

    images: int  # All lines of the source.
    unreadable: int
    labelled: int  # The lines in `labels`.
    to_review: int  # The lines on `page`.
    labels: str  # The file or the folder of the model's labels. It is a source.
    page: str  # The review page.
    checkpoint: str


def label_images(engine: Engine, images: str, out: Location, count: int | None) -> Labelled:
    """Writes LABELS and PAGE into the new folder `out`.

    Args:
        engine: The model. Its `data` section says how to read the source.
        images: Anything that `data.unlabelled` takes.
        count: How many lines to pick. With None, every line is labelled.
    """
    data, own_files = engine.config.data, f"{LABELS}|{PAGE}|{CROPS}/{CROP_FILE}"
    with new_folder(out, own_files), tempfile.TemporaryDirectory() as scratch:
        lines, file = Lines.of([images], data, "optional"), Location.of(scratch) / PARTS
        (samples,) = lines.places
        decisions = decisions_in(samples) | read_decisions(data)
        errors = _write_rows(track(label_rows(engine, lines), "Reading", lines.total), file)
        table = LabelTable([file], out / CROPS)
        shown = _review(engine, table, str(samples.source.place), errors, decisions, count, out)

        rows = shown if count else range(len(table))
        records = {
            row: json.dumps(line.record(), ensure_ascii=False) for row, line, _ in table.lines(rows)
        }
        (out / LABELS).write("".join(f"{records[row]}\n" for row in rows).encode())
    counts = len(table) + errors.count, errors.count, len(rows), len(shown)
    return Labelled(*counts, str(out / LABELS), str(out / PAGE), engine.name)


def review_parts(
    engine: Engine, folder: PartFolder, source: str, count: int | None, errors: Messages
) -> Labelled:
    """Writes PAGE for the files that a cluster has filled with `label_table.LAYOUT`."""
    out, decisions = folder.place, read_decisions(engine.config.data)
    table = LabelTable(folder.files(), out / CROPS)
    shown = _review(engine, table, source, errors, decisions, count, out)
    counts = len(table) + errors.count, errors.count, len(table), len(shown)
    return Labelled(*counts, str(folder.parts), str(out / PAGE), engine.name)


def _write_rows(rows: Iterable[Row], file: Location) -> Messages:
    """Logs the warnings of the rows, and returns the errors of those that are left out."""
    errors, warnings, rows = Messages(where=""), Messages(), iter(rows)
    with pq.ParquetWriter(file.uri, SCHEMA, compression="none") as writer:
        while some := list(islice(rows, _ROWS_AT_ONCE)):
            for row in some:
                errors.add(row.get("error"))
                warnings.add(row.get("warning"))
            writer.write(pa.Table.from_pylist([r for r in some if "error" not in r], SCHEMA))
    if warnings.count:
        log.warning(str(warnings))
    return errors


def _review(
    engine: Engine,
    table: LabelTable,
    source: str,
    errors: Messages,
    decisions: Mapping[int, Sample],
    count: int | None,
    out: Location,
) -> list[int]:
    """Writes the page of `count` picks, or else of the least sure lines. Returns their rows."""
    if not len(table):
        raise InputError(
            f"{errors}\nNo image of {source} is readable. If their paths start elsewhere, set "
            "data.root."
        )
    if errors.count:
        log.warning(f"{errors}\nUnreadable images are left out: {errors.count:,}.")
    readings, which = table.readings(), ""
    if count:
        is_new = _not_checked(engine, table.fingerprints)
        shown = pick((reading for reading in readings if is_new[reading.row]), count)
        which = "The most useful lines come first."
    elif len(table) > MAX_REVIEWED:
        shown = heapq.nsmallest(MAX_REVIEWED, readings, lambda reading: reading.confidence)
        which = f"These are the {MAX_REVIEWED:,} least sure of {len(table):,} lines."
    else:
        shown = list(readings)

    rows = [reading.row for reading in shown]
    lines = {
        row: (line.beside(record.get("by_person")), record["image"])
        for row, line, record in table.lines(rows)
    }
    vocab, direction = engine.vocab, engine.vocab.direction
    if not any(map(has_right_to_left, vocab.tokens)):  # A person's labels may have such letters.
        direction = main_direction(line.text for line, _ in lines.values())
    rounds = Rounds.of(
        source, table.fingerprints, decisions, lambda at: (line for _, line, _ in table.lines(at))
    )
    title, subtitle = "Check the model's labels", f"{source}. {which}"
    page = render_review(
        title, subtitle, [lines[r] for r in rows], direction, rounds, vocab.by_line
    )
    (out / PAGE).write(page.encode())
    return rows


def _not_checked(engine: Engine, images: Fingerprints) -> np.ndarray:
    """Returns False for each copy, and for each image that a person has dealt with."""
    corrected = np.array(list(read_decisions(engine.config.data)), np.uint64)
    checked = np.concatenate([engine.seen.checked, corrected])
    distinct, first = np.unique(images, return_index=True)
    is_new = np.zeros(len(images), bool)
    is_new[first] = ~np.isin(distinct, checked, kind="sort")
    why = "are copies, or are labelled in the model's own data or in data.corrections"
    if not is_new.any():
        raise InputError(f"There is nothing to pick: all {len(images):,} images {why}.")
    if not is_new.all():
        log.info(f"{(~is_new).sum():,} images {why}. They are not picked.")
    return is_new
