"""Rejects Label Studio's exports of whole pages.

Its exports of cropped lines need no code here, because they are ordinary tables or JSON records.
"""

import re
from collections.abc import Mapping
from typing import Any

from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.errors import InputError

_BOXES = re.compile(r"""\[\{.*['"]width['"]""")


def reject_page_boxes(source: Source, record: Mapping[str, Any], label: str) -> None:
    """Raises InputError if the record is a Label Studio annotation with boxes on a page."""
    if "annotation_id" in record and (
        str(record[label]).startswith('["') or any(_BOXES.match(str(v)) for v in record.values())
    ):
        raise InputError(
            f"{source.place} labels boxes on pages. Crop each box to an image, and list those."
        )
