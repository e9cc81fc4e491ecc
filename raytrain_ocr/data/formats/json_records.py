"""Reads JSON and JSON Lines: docTR, mmocr, Hugging Face's `metadata.jsonl`, NeMo's manifests."""

import json
from collections.abc import Iterator
from typing import Any

from raytrain_ocr.data.formats.reviews import with_review
from raytrain_ocr.data.formats.source import Source, is_image
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError


def read_json_lines(source: Source) -> Iterator[Sample]:
    """Reads one record per line."""
    for number, line in source.lines():
        yield _record_to_sample(source, parse_json(source, line, number), f"line {number}", number)


def read_json(source: Source) -> Iterator[Sample]:
    """Reads a list of records, an object that holds such a list, or labels keyed by image."""
    document = parse_json(source, source.text(), 1)
    if isinstance(document, dict):
        lists = [
            v for v in document.values() if isinstance(v, list) and v and isinstance(v[0], dict)
        ]
        if len(lists) > 1:
            raise InputError(f"{source.place} holds several lists of records. Keep one to a file.")
        if not lists and not source.find_columns(list(document)):
            for name, value in document.items():
                where = f"entry {name!r}"
                if isinstance(value, dict):
                    yield _record_to_sample(source, {"image": name} | value, where)
                else:
                    yield Sample(name, _require_text(source, value, where))
            return
        document = lists[0] if lists else [document]
    if not isinstance(document, list):
        raise InputError(f"{source.place} holds neither records nor labels by image.")
    for number, record in enumerate(document, start=1):
        yield _record_to_sample(source, record, f"record {number}")


def _record_to_sample(source: Source, record: Any, where: str, line: int | None = None) -> Sample:
    if not isinstance(record, dict):
        raise InputError(f"{source.place}, {where}: expected an object with an image and a label.")
    instances = record.get("instances")  # mmocr nests the label in this list.
    if isinstance(instances, list) and len(instances) == 1 and isinstance(instances[0], dict):
        record = record | instances[0]
    if isinstance(record.get("characters"), list):  # `predict --characters` has written it.
        record = {key: value for key, value in record.items() if key != "words"}
    try:
        image, label = source.require_columns(list(record))
    except InputError as error:
        raise InputError(f"{error} (At {where}.)") from None
    name, text = (_require_text(source, record[key], where) for key in (image, label))
    return with_review(source, record, Sample(name, text, line), where)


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
