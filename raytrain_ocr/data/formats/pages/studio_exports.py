"""Loads Label Studio's exports, in JSON, JSON-MIN, CSV or TSV, as one annotation for each task."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from raytrain_ocr.data.formats.json_records import parse_json
from raytrain_ocr.data.formats.pages.lines import MAX_EXPORT_BYTES, require_size
from raytrain_ocr.data.formats.source import Source, is_image
from raytrain_ocr.data.formats.tables import DELIMITERS, numbered_rows
from raytrain_ocr.data.formats.titles import log_title
from raytrain_ocr.errors import InputError

# An export shows every sign of one of these groups in its first bytes.
_FLAT_SIGNS = (
    r"(?i)\bannotation[_ ]?id\b",
    r"(?i)\b(annotator|lead_time|bbox)\b|/data/(upload|local-files)/",
)
_FULL_SIGNS = (r'"(annotations|completions)"\s*:\s*\[', r'"result"\s*:\s*\[|"data"\s*:\s*\{')
_SHAPE_SIGNS = (r'"original_width"\s*:', r'"(rotation|points)"\s*:')
_HEADER = re.compile(r'^(.*[,;\t|])?[ "]*(?i:annotation[_ ]?id)[ "]*([,;\t|].*|\r)?$', re.MULTILINE)
_BOOKKEEPING = {"id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time"}


class Task(NamedTuple):
    where: str  # For messages, such as "line 3".
    line: int | None
    fields: dict[str, Any]  # The task's data and, except in full JSON, its results.
    results: list[dict[str, Any]] | None = None  # Only full JSON has them.


_Version = tuple[dict[str, Any], Task]  # An annotation, and its task with those results.


def looks_like_export(source: Source) -> bool:
    head = source.head().lstrip("\ufeff \r\n")
    signs = {"[": (_FULL_SIGNS, _FLAT_SIGNS, _SHAPE_SIGNS), "{": (_FULL_SIGNS,)}
    return any(
        all(re.search(sign, head) for sign in group) for group in signs.get(head[:1], [_FLAT_SIGNS])
    ) and (head[0] in signs or bool(_HEADER.search(head)))


def load_tasks(source: Source) -> list[Task]:
    """Returns the tasks. Of several annotations, it takes the ground truth or else the latest."""
    require_size(source.place, MAX_EXPORT_BYTES)
    text = source.text()
    records = _json_records if text.lstrip().startswith(("[", "{")) else _table_records
    tasks: dict[object, list[_Version]] = {}
    for task in records(source, text):
        record = task.fields
        if isinstance(record.get("data"), dict):
            tasks[task.where] = _annotations(source, task)
        else:
            fields = {key: value for key, value in record.items() if key not in _BOOKKEEPING}
            # A flat export has a row for each annotation of a task.
            image = next((v for v in fields.values() if isinstance(v, str) and is_image(v)), None)
            versions = tasks.setdefault((str(record.get("id") or task.where), image), [])
            versions.append((record, task._replace(fields=fields)))
    if several := sum(len(versions) > 1 for versions in tasks.values()):
        source.log_once(
            f"Tasks of {source.place} that have several annotations: {several:,}. Taking the "
            "ground truth, or else the latest."
        )
    return [max(reversed(versions), key=_rank)[1] for versions in tasks.values()]


def _annotations(source: Source, task: Task) -> list[_Version]:
    """Returns the annotations of a task in full JSON, or an empty one if all were cancelled."""
    listed = task.fields.get("annotations") or task.fields.get("completions")
    kept = [a for a in _objects(source, task, listed) if not a.get("was_cancelled")]
    task = task._replace(fields=task.fields["data"])
    return [
        (annotation, task._replace(results=_objects(source, task, annotation.get("result"))))
        for annotation in kept or [{}]
    ]


def _rank(version: _Version) -> tuple[bool, int, str]:
    annotation, task = version
    # In a flat export, a cancelled annotation is a row without results.
    content = int(bool(task.results)) if task.results is not None else len(task.fields)
    time = annotation.get("updated_at") or annotation.get("created_at") or ""
    return annotation.get("ground_truth") is True, min(content, 2), str(time)


def _objects(source: Source, task: Task, value: Any) -> list[dict[str, Any]]:
    if not isinstance(value or [], list) or not all(isinstance(v, dict) for v in value or []):
        raise InputError(
            f"{source.place}, {task.where}: expected objects, but found {str(value)[:60]}."
        )
    return value or []


def _json_records(source: Source, text: str) -> Iterator[Task]:
    document = parse_json(source, text, 1)
    for number, record in enumerate(document if isinstance(document, list) else [document], 1):
        if not isinstance(record, dict):
            raise InputError(f"{source.place}, record {number}: expected a task of Label Studio.")
        yield Task(f"record {number}", None, record)


def _table_records(source: Source, text: str) -> Iterator[Task]:
    start = found.start() if (found := _HEADER.search(text[:8192])) else 0
    delimiter = max(DELIMITERS, key=text[start : start + 8192].partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    rows = numbered_rows(source, reader)
    limit = csv.field_size_limit(MAX_EXPORT_BYTES)  # One cell holds all boxes of a page.
    try:
        for line, cells in islice(rows, text.count("\n", 0, start)):
            if any(cells):
                log_title(source, line, cells)
        header = [_column_name(name) for _, names in islice(rows, 1) for name in names]
        for line, cells in rows:
            if any(cells[len(header) :]):
                raise source.error(line, "it has more cells than the header.")
            if record := {k: _cell(v) for k, v in zip(header, cells, strict=False) if v.strip()}:
                yield Task(f"line {line}", line, record)
    finally:
        csv.field_size_limit(limit)


def _column_name(name: str) -> str:
    """Returns Label Studio's own spelling of a column that was renamed in a spreadsheet."""
    plain = re.sub(r"\s+", "_", name.strip().lower())
    return plain if plain in {*_BOOKKEEPING, "image", "ocr", "transcription"} else name.strip()


def _cell(text: str) -> Any:
    """Returns the value of a cell. Lists are written in JSON, but a text such as `[1]` is text."""
    if text.lstrip().startswith(('["', "[{", '[["', '{"text"')):
        with suppress(ValueError, RecursionError):
            return json.loads(text, parse_int=str, parse_float=str)
    return text
