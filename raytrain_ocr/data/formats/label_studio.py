"""Label Studio's exports of crops are tables and records like any other. Those of pages are not."""

import re
from collections.abc import Mapping
from typing import Any

from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.errors import InputError

_BOXES = re.compile(r"""\[\{.*['"]width['"]""")


def refuse_pages(source: Source, record: Mapping[str, Any], label: str) -> None:
    if "annotation_id" in record and (
        str(record[label]).startswith('["') or any(_BOXES.match(str(v)) for v in record.values())
    ):
        raise InputError(
            f"{source.place} labels boxes on pages. Crop each box to an image, and list those."
        )
