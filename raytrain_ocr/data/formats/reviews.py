"""Reads the marks in the files that `label` writes and that the review page saves.

docs/labelling.md describes the keys. `labelling/review.py` and the page's scripts write them.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.sample import Review, Sample
from raytrain_ocr.errors import InputError

MARKS = ("review", "fingerprint", "labelled_by", "page")
_STATES = ("unchecked", "checked", "illegible")


def with_review(source: Source, record: Mapping[str, Any], sample: Sample, where: str) -> Sample:
    """Returns the sample with the marks of its record. Other records have none."""
    if not {"review", "fingerprint"} <= record.keys():
        return sample

    def read_hash(key: str) -> int:
        if not re.fullmatch(r"[0-9a-f]{16}", str(record[key])):
            raise InputError(f"{source.place}, {where}: its {key} is damaged. Save the file again.")
        return int(record[key], 16)

    if (state := record["review"]) not in _STATES:
        raise InputError(f"{source.place}, {where}: review must be one of {', '.join(_STATES)}.")
    model = record.get("labelled_by") if state == "unchecked" else None
    return replace(
        sample,
        left_out="illegible" if state == "illegible" else None,
        labelled_by=str(model) if model else None,
        page=read_hash("page") if record.get("page") else None,
        review=Review(read_hash("fingerprint"), checked=state != "unchecked"),
    )
