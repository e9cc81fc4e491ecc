"""Predictions as the rows of a table, for `predict`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from raytrain_ocr.files import spreadsheets

if TYPE_CHECKING:
    from raytrain_ocr.inference.prediction import ImageResult

COLUMNS = ("image", "text", "confidence")
LOCATED_COLUMNS = (*COLUMNS, "level", "left", "top", "right", "bottom")


def rows_of(result: "ImageResult") -> Iterator[tuple[Any, ...]]:
    """Yields the row of the line, and those of its words and characters if it has them."""
    if result.error:
        return
    line = result.image, result.text, result.confidence
    if result.box is None:
        yield line
        return
    yield *line, "line", *result.box
    for level, pieces in (("word", result.words), ("character", result.characters)):
        for text, confidence, box in pieces or ():
            yield result.image, text, confidence, level, *(box or (None,) * 4)


def as_csv(results: Sequence["ImageResult"]) -> str:
    rows = (
        (image, text, round(confidence, 4), *place)
        for result in results
        for image, text, confidence, *place in rows_of(result)
    )
    is_located = any(result.box for result in results)
    return spreadsheets.as_csv(LOCATED_COLUMNS if is_located else COLUMNS, rows)
