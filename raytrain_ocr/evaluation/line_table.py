"""Writes the table of `eval --results`, with a row for every line, as CSV or as JSON Lines."""

import json
from collections.abc import Iterator
from typing import Any

from raytrain_ocr.evaluation.scored_lines import ScoredLines
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import FileKind
from raytrain_ocr.files.spreadsheets import as_csv

COLUMNS = ("image", "line", "label", "prediction", "confidence", "correct", "edits", "error")

# These columns are in the first line of both formats, and in no label file.
LINE_TABLE = FileKind(
    "file of results",
    (".csv", ".jsonl"),
    lambda content: all(f'"{name}"'.encode() in content.partition(b"\n")[0] for name in COLUMNS),
)


def write_line_table(lines: ScoredLines, file: Location) -> None:
    """The file's suffix gives the format. The rows are in the order of the data."""
    if file.name.lower().endswith(".csv"):
        text = as_csv(COLUMNS, _rows(lines))
    else:
        records = (dict(zip(COLUMNS, row, strict=True)) for row in _rows(lines))
        text = "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    file.write(f"{text}\n".encode())


def _rows(lines: ScoredLines) -> Iterator[tuple[Any, ...]]:
    dataset = lines.dataset
    for row, text in enumerate(lines.texts):
        given = (dataset.value(name, row) for name in ("name", "line", "label"))
        if fault := dataset.value("fault", row):
            yield *given, None, None, False, None, f"The image {fault}."
        else:
            confidence = round(float(lines.confidences[row]), 4)
            yield *given, text, confidence, bool(lines.correct[row]), int(lines.edits[row]), None
