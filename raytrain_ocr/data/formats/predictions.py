"""Reads the tab-separated output of `predict` as labels. Its JSON and CSV have other readers."""

import re
from collections.abc import Iterator, Mapping, Sequence

from raytrain_ocr.data.formats.lists import read_tab
from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.sample import Sample

ONLY_LINES = "Only the lines of {} are labels. Its rows of words and characters are skipped."
_PLACE = re.compile(r"\t(line|word|character)(\t\d*){0,4}$")  # `--characters` adds these cells.


def read_predictions(source: Source) -> Iterator[Sample]:
    """Reads `image<TAB>text<TAB>confidence`. A row that was added by hand needs no confidence."""
    source.log_once(
        f"Reading {source.place} as image, text and confidence, as `predict` prints them."
    )
    for sample in read_tab(source):
        if (place := _PLACE.search(sample.label)) and place[1] != "line":
            source.log_once(ONLY_LINES.format(source.place))
            continue
        yield Sample(sample.name, _PLACE.sub("", sample.label).rsplit("\t", 1)[0], sample.line)


def looks_like_predictions(lines: Sequence[str]) -> bool:
    """Returns whether at least half of the lines end in a confidence.

    One confidence with three decimals is enough, because a spreadsheet drops trailing zeros.
    """
    lines = [_PLACE.sub("", line) for line in lines]
    scored = [line for line in lines if re.fullmatch(r"[^\t]+\t.*\t[01]([.,]\d+)? *", line)]
    as_printed = any(re.search(r"[.,]\d{3} *$", line) for line in scored)
    four_columns = len(scored) > 2 and all(line.count("\t") > 2 for line in scored)
    return as_printed and len(scored) >= len(lines) / 2 and not four_columns


def is_piece(row: Mapping[str, str]) -> bool:
    """Returns whether a row of `predict --csv --characters` is only a part of its line."""
    return row.get("level") in ("word", "character")


def is_predict_header(header: Sequence[str]) -> bool:
    """Returns whether this is the header of a CSV from `predict` or `eval`, with escaped cells."""
    names = {name.strip().lower() for name in header}
    return {"image", "confidence"} <= names and ("text" in names or {"label", "edits"} <= names)
