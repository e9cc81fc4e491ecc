"""Reads JSON and JSON Lines: docTR, mmocr, Hugging Face's `metadata.jsonl`, NeMo's manifests."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from raytrain_ocr.data.formats.foreign import foreign_error, foreign_json
from raytrain_ocr.data.formats.predictions import A_MODEL, labelled_by
from raytrain_ocr.data.formats.reviews import with_review
from raytrain_ocr.data.formats.source import Source, is_image
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError


class _Record(NamedTuple):
    value: Any
    where: str  # For messages, such as "line 3".
    line: int | None = None
    model: str = A_MODEL  # See `labelled_by`.


def read_json_lines(source: Source) -> Iterator[Sample]:
    """Reads one record per line."""
    return (_to_sample(source, record) for record in _line_records(source))


def read_json(source: Source) -> Iterator[Sample]:
    """Reads a list of records, an object that holds such a list, or labels keyed by image."""
    return (_to_sample(source, record) for record in _records(source))


def first_keys(source: Source) -> list[str]:
    """Returns the keys of the first record. Raises InputError if the file has another form."""
    for record in (_line_records if source.format == "jsonl" else _records)(source):
        return [] if isinstance(record.value, tuple) else list(_fields(source, record))
    return []


def _line_records(source: Source) -> Iterator[_Record]:
    for number, line in source.lines():
        yield _Record(parse_json(source, line, number), f"line {number}", number)


def _records(source: Source) -> Iterator[_Record]:
    document, model = parse_json(source, source.text(), 1), A_MODEL
    if isinstance(document, dict):
        if name := foreign_json(document):
            raise foreign_error(source.place, name)
        lists = [
            v for v in document.values() if isinstance(v, list) and v and isinstance(v[0], dict)
        ]
        if len(lists) > 1:
            raise InputError(
                f"{source.place} holds several lists of records. Save one list, in which each "
                "record has an image and its text."
            )
        if not lists and not source.find_columns(list(document)):
            for name, value in document.items():
                entry = {"image": name} | value if isinstance(value, dict) else (name, value)
                yield _Record(entry, f"entry {name!r}")
            return
        model = str(document.get("checkpoint") or model)  # `predict --json` names it.
        document = lists[0] if lists else [document]
    if not isinstance(document, list):
        raise InputError(f"{source.place} holds neither records nor labels by image.")
    for number, record in enumerate(document, start=1):
        yield _Record(record, f"record {number}", model=model)


def _fields(source: Source, record: _Record) -> dict[str, Any]:
    if not isinstance(fields := record.value, dict):
        raise InputError(
            f"{source.place}, {record.where}: expected an object with an image and a label."
        )
    match fields.get("instances"):  # mmocr nests the label in this list.
        case [dict() as instance]:
            fields = fields | instance
        case [{"polygon": _} | {"bbox": _}, *_]:
            raise foreign_error(source.place, "mmocr's text detection")
    if isinstance(fields.get("characters"), list):  # `predict --characters` has written it.
        fields = {key: value for key, value in fields.items() if key != "words"}
    return fields


def _to_sample(source: Source, record: _Record) -> Sample:
    where = record.where
    if isinstance(record.value, tuple):  # A name and its label.
        return Sample(record.value[0], _require_text(source, record.value[1], where))
    fields = _fields(source, record)
    try:
        image, label = source.require_columns(list(fields))
    except InputError as error:
        raise InputError(f"{error} (At {where}.)") from None
    name, text = (_require_text(source, fields[key], where) for key in (image, label))
    sample = Sample(name, text, record.line, labelled_by=labelled_by(fields, label, record.model))
    return with_review(source, fields, sample, where)


def _require_text(source: Source, value: Any, where: str) -> str:
    if not isinstance(value, str | None):
        raise InputError(f"{source.place}, {where}: expected text, but found {str(value)[:60]}.")
    return value or ""


def parse_json(source: Source, text: str, first_line: int) -> Any:
    """Parses JSON that begins on this line of the source. Numbers stay text."""

    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values and values[key] == value and is_image(key):
                source.log_once(
                    f"{source.place} gives {key!r} the same label twice. It counts once."
                )
            if values.setdefault(key, value) != value:
                raise InputError(f"{source.place} gives {key!r} two values. Keep one.")
        return values

    try:  # A number stays as it was written: `1.50` is a label, not 1.5.
        return json.loads(
            text,
            parse_int=str,
            parse_float=str,
            parse_constant=str,
            object_pairs_hook=reject_duplicate_keys,
        )
    except json.JSONDecodeError as error:
        raise source.error(first_line + error.lineno - 1, f"not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise source.error(first_line, "it is nested too deeply to be a list of labels.") from None
