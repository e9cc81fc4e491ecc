"""Labels unlabelled lines with a teacher, and packs the sure ones for training.

Pseudo-labelling: Xie et al., 2019; https://arxiv.org/abs/1911.04252
"""

import logging
import math

import numpy as np

from raytrain_ocr.data.hold_out import WHY_EXCLUDED, excluded_from_teaching
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.data.storage.dataset import Dataset, Split
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.pipeline import Pipeline
from raytrain_ocr.labelling.conventions import conventions_of, follow
from raytrain_ocr.labelling.readings import read_split, readable_rows
from raytrain_ocr.reader import Reader
from raytrain_ocr.text.unicode import is_visible

log = logging.getLogger(__name__)


def new_lines(unlabelled: Dataset, labelled: PackedData, max_unreadable: float) -> Split:
    """Returns one row for each image that the teacher is to label."""
    rows = readable_rows(unlabelled, max_unreadable)
    excluded = excluded_from_teaching(unlabelled, *labelled.open())
    new = unlabelled.without_copies(rows[~excluded[rows]])
    why = f"are copies, {WHY_EXCLUDED}"
    if not len(new):
        raise InputError(f"All {len(rows):,} lines of data.unlabelled {why}.")
    if len(new) < len(rows):
        log.info(f"{len(rows) - len(new):,} lines of data.unlabelled {why}. They are left out.")
    return Split(unlabelled, new)


def write_pseudo_labels(
    teacher: Reader,
    name: str,
    lines: Split,
    labelled: PackedData,
    min_confidence: float,
    folder: Location,
) -> None:
    """Writes a pack of the lines of which the teacher is sure, marked with its `name`."""
    conventions = {}
    if labelled.vocab.tokenizer == "characters" and labelled.has_real_labels:
        conventions = conventions_of(labelled.open()[0].real_labels())
    if conventions:
        log.info(f"Like your labels, the teacher's will have {' and '.join(conventions)}.")
    dataset, rows = lines
    labels = {
        reading.row: follow(conventions, reading.text)
        for reading in read_split(Pipeline(teacher.engine, early=True), lines)
        if math.exp(-reading.uncertainty) >= min_confidence and is_visible(reading.text)
    }
    if not labels:
        raise InputError(
            f"{name} is sure of none of the {len(rows):,} lines of data.unlabelled. Is each image "
            "one line of text? If so, lower train.teacher_confidence."
        )
    log.info(f"The teacher is sure of {len(labels):,} of {len(rows):,} unlabelled lines.")
    columns = {"label": list(labels.values()), "labelled_by": [name] * len(labels)}
    Split(dataset, np.array(list(labels))).save(folder, columns)
