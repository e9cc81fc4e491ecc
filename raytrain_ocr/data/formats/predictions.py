"""Reads what `predict` wrote as labels, which stay marked as a model's.

Its JSON and CSV have the usual readers, which call `labelled_by`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raytrain_ocr.data.formats.lists import read_tab
from raytrain_ocr.data.formats.source import Source, normalize_column
from raytrain_ocr.data.sample import Sample

A_MODEL = "a model"  # For a file that does not name it.
PREDICTED = " with `predict`"  # It follows the model's name in `labelled_by`.
_PRINTED = re.compile(r"\t[^\t\n]*\t[01][.,]\d{3}(\t(line|word|character)\b| *\r?$)", re.MULTILINE)
_MODEL_COLUMNS = ("text", "prediction")
ONLY_LINES = "Only the lines of {} are labels. Its rows of words and characters are skipped."
_PLACE = re.compile(r"\t(line|word|character)(\t\d*){0,4}$")  # `--characters` adds these cells.


def read_predictions(source: Source) -> Iterator[Sample]:
    """Reads `image<TAB>text<TAB>confidence`. A row that was added by hand needs no confidence."""
    source.log_once(
        f"Reading {source.place} as image, text and confidence, as `predict` prints them."
    )
    for sample in read_tab(source):
        if (place := _PLACE.search(sample.label)) and place[1] != "line":
            source.log_once(ONLY_LINES.format(source.place))
            continue
        cells = _PLACE.sub("", sample.label)
        text, _, confidence = cells.rpartition("\t") if "\t" in cells else (cells, "", "")
        model = labelled_by({"confidence": confidence}, "text")
        yield Sample(sample.name, text, sample.line, labelled_by=model)


def labelled_by(row: Mapping[str, Any], column: str, model: str = A_MODEL) -> str | None:
    """Returns the model that made the text in this column of a row, or None for a person's text.

    A confidence gives a model away, so a person who has checked a row deletes its confidence. In
    the results of `eval`, the confidence is that of `prediction`, and `label` is a person's.
    """
    has_confidence = "confidence" in row and re.search(r"\d", str(row["confidence"]))
    if has_confidence and normalize_column(column) in _MODEL_COLUMNS:
        return f"{row.get('labelled_by') or model}{PREDICTED}"
    return None


def has_confidences(source: Source) -> bool:
    """Returns whether any row of a tab-separated list has a confidence, as `predict` prints it."""
    return bool(_PRINTED.search(source.text()))


def looks_like_predictions(lines: Sequence[str]) -> bool:
    """Returns whether at least half of the lines end in a confidence.

    One confidence with three decimals is enough, because a spreadsheet drops trailing zeros.
    """
    lines = [_PLACE.sub("", line) for line in lines]
    scored = [line for line in lines if re.fullmatch(r"[^\t]+\t.*\t[01]([.,]\d+)? *", line)]
    as_printed = any(re.search(r"[.,]\d{3} *$", line) for line in scored)
    four_columns = len(scored) > 2 and all(line.count("\t") > 2 for line in scored)
    return as_printed and len(scored) >= len(lines) / 2 and not four_columns


def is_piece(row: Mapping[str, str]) -> bool:
    """Returns whether a row of `predict --csv --characters` is only a part of its line."""
    return row.get("level") in ("word", "character")


def is_located_prediction(names: Sequence[str]) -> bool:
    """Returns whether these are the columns or keys of `predict --characters`.

    Its boxes say where the ink is, and each image is still one line.
    """
    plain = set(map(normalize_column, names))
    return "confidence" in plain and not plain.isdisjoint(("level", "characters"))


def is_predict_header(header: Sequence[str]) -> bool:
    """Returns whether this is the header of a CSV from `predict` or `eval`, with escaped cells."""
    names = {name.strip().lower() for name in header}
    return {"image", "confidence"} <= names and ("text" in names or {"label", "edits"} <= names)
