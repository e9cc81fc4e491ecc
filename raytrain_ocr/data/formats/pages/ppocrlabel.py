"""Reads PPOCRLabel's `Label.txt`, which is also PaddleOCR's format for text detection."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from raytrain_ocr.data.formats.lists import PPOCRLABEL_PLACEHOLDERS
from raytrain_ocr.data.formats.pages.lines import PageLine, from_pairs, to_text
from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.sample import Region

_ROW = re.compile(r'[^\t]+\t\s*"?\[\s*(\]\s*$|\{.*"points")')


def parse_pages(source: Source) -> Iterator[tuple[str, list[PageLine]]]:
    """Reads rows of `image<TAB>[{"transcription": ..., "points": ...}, ...]`."""
    if (source.place.parent / "rec_gt.txt").exists():
        source.log_once(f"Reading {source.place}. For the saved crops, give rec_gt.txt.")
    return (_page(source, *row) for row in source.lines())


def looks_like_ppocrlabel(lines: Sequence[str]) -> bool:
    rows = [line for line in lines if _ROW.match(line)]
    return len(rows) >= len(lines) / 2 and any('"points"' in row for row in rows)


def _page(source: Source, number: int, row: str) -> tuple[str, list[PageLine]]:
    name, _, listed = row.partition("\t")
    if listed.startswith('"'):  # A spreadsheet has saved the file.
        name, listed = name.strip('"'), listed.strip()[1:-1].replace('""', '"')
    try:
        boxes = json.loads(listed, parse_int=str, parse_float=str)  # A text of 1.50 is not 1.5.
        if not isinstance(boxes, list) or not all(isinstance(box, dict) for box in boxes):
            raise ValueError("expected a list of boxes")
        return name, [_line(box, index, number) for index, box in enumerate(boxes, start=1)]
    except (json.JSONDecodeError, RecursionError):
        problem = f"expected an image path, a tab and boxes in JSON, but found {row[:60]!r}"
    except ValueError as error:
        problem = str(error)
    raise source.error(number, f"{problem}.")


def _line(box: dict[str, Any], index: int, number: int) -> PageLine:
    outline, text = from_pairs(box.get("points")), to_text(box.get("transcription"))
    # A rectangle begins at whichever corner it was dragged from, which says nothing of the text.
    is_rectangle = all(len(set(axis)) == 2 for axis in zip(*outline, strict=True))
    illegible = text == "*" or box.get("difficult") in (True, "1")
    text = "" if text in PPOCRLABEL_PLACEHOLDERS else text
    return PageLine(str(index), text, Region(outline, ordered=not is_rectangle), number, illegible)
