"""Writes the result of every sample of an evaluation, as CSV or as JSON Lines."""

import json
from collections.abc import Iterator
from typing import Any

from raytrain_ocr.evaluation.scored_lines import Findings
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import FileKind
from raytrain_ocr.files.spreadsheets import as_csv

COLUMNS = ("image", "line", "label", "prediction", "confidence", "correct", "edits", "error")

# These columns are in the first line of both formats, and in no label file.
RESULTS = FileKind(
    "file of results",
    (".csv", ".jsonl"),
    lambda content: all(f'"{name}"'.encode() in content.partition(b"\n")[0] for name in COLUMNS),
)


def write_results(findings: Findings, file: Location) -> None:
    """The file's suffix gives the format. The rows are in the order of the data."""
    if file.name.lower().endswith(".csv"):
        text = as_csv(COLUMNS, _rows(findings))
    else:
        records = (dict(zip(COLUMNS, row, strict=True)) for row in _rows(findings))
        text = "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    file.write(f"{text}\n".encode())


def _rows(findings: Findings) -> Iterator[tuple[Any, ...]]:
    dataset, edits = findings.dataset, {wrong.row: wrong.edits for wrong in findings.mistakes}
    for row, text in enumerate(findings.texts):
        given = (dataset.value(name, row) for name in ("name", "line", "label"))
        if fault := dataset.value("fault", row):
            yield *given, None, None, False, None, f"The image {fault}."
        else:
            confidence = round(float(findings.confidences[row]), 4)
            yield *given, text, confidence, bool(findings.correct[row]), edits.get(row, 0), None
