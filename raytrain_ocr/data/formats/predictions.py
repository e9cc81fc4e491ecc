"""Reads the tab-separated output of `predict` as labels. Its JSON and CSV have other readers."""

import re
from collections.abc import Iterator, Sequence

from raytrain_ocr.data.formats.lists import read_tab
from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.sample import Sample


def read_predictions(source: Source) -> Iterator[Sample]:
    """Reads `image<TAB>text<TAB>confidence`. A row that was added by hand needs no confidence."""
    source.log_once(
        f"Reading {source.place} as image, text and confidence, as `predict` prints them."
    )
    for sample in read_tab(source):
        yield Sample(sample.name, sample.label.rsplit("\t", 1)[0], sample.line)


def looks_like_predictions(lines: Sequence[str]) -> bool:
    """Returns whether at least half of the lines end in a confidence.

    One confidence with three decimals is enough, because a spreadsheet drops trailing zeros.
    """
    scored = [line for line in lines if re.fullmatch(r"[^\t]+\t.*\t[01]([.,]\d+)? *", line)]
    as_printed = any(re.search(r"[.,]\d{3} *$", line) for line in scored)
    four_columns = len(scored) > 2 and all(line.count("\t") > 2 for line in scored)
    return as_printed and len(scored) >= len(lines) / 2 and not four_columns


def is_predict_header(header: Sequence[str]) -> bool:
    """Returns whether this is the header of a CSV from `predict` or `eval`, with escaped cells."""
    names = {name.strip().lower() for name in header}
    return {"image", "confidence"} <= names and ("text" in names or {"label", "edits"} <= names)
