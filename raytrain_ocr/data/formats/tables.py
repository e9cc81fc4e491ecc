"""CSV and TSV, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from raytrain_ocr.data.formats.source import Source, is_image
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError

DELIMITERS = "\t,;|"
# A title, a `sep=` hint and empty rows may stand above the header.
_TOP_ROWS = 20


class Layout(NamedTuple):
    delimiter: str
    skipped_rows: int
    image: int
    label: int
    named: int  # The columns up to the last that has a name.
    width: int


def read_table(source: Source) -> Iterator[Sample]:
    text = source.text()
    layout = find_layout(source, text)
    if layout is None:
        raise InputError(
            f"{source.place}: cannot tell which columns hold the image and the label. Give it a "
            "header row such as `image,text`, or name its own with 'data.columns=[IMAGE, LABEL]'."
        )
    rows, number = _rows(text, layout.delimiter, strict=True), 0
    try:
        for index, cells in enumerate(rows):
            first, number = number + 1, rows.line_num  # type: ignore[attr-defined]
            if index >= layout.skipped_rows and "".join(cells).strip():
                yield _sample(source, layout, cells, first)
    except csv.Error as error:
        raise source.error(
            number + 1,
            f"its quotes do not pair up ({error}). In a table, a quote is written twice inside "
            "quotes; for a tab-separated list with no quoting, set data.format=tab.",
        ) from None


def find_layout(source: Source, text: str) -> Layout | None:
    tops = {delimiter: _top(text, delimiter) for delimiter in DELIMITERS}
    for index in range(_TOP_ROWS):
        for delimiter, top in tops.items():
            cells = top[index] if index < len(top) else []
            named = max((n + 1 for n, cell in enumerate(cells) if cell.strip()), default=0)
            images = [n for n, cell in enumerate(cells) if is_image(cell)]
            if not images and (found := source.find_columns(cells)):
                return Layout(delimiter, index + 1, *found, named, len(cells))
            if images and len(cells) > 1:
                # No header that we know came first. With two columns, none is needed.
                plain = named <= 2 and len(images) == 1 and images[0] < 2 and not source.columns
                return (
                    Layout(delimiter, index, images[0], 1 - images[0], 2, len(cells))
                    if plain
                    else None
                )
    return None


def _sample(source: Source, layout: Layout, cells: list[str], line: int) -> Sample:
    cells += [""] * (layout.width - len(cells))
    label = cells[layout.label]
    spills, comes_last = "".join(cells[layout.named :]).strip(), layout.label == layout.named - 1
    if spills and not comes_last:
        raise source.error(line, "it has more cells than the header. Put its label in quotes.")
    if comes_last and (spills or len(cells) > layout.width):
        # The label comes last, so what spills over is its own, as in EasyOCR's files.
        label = layout.delimiter.join(cells[layout.label :])
        label = label.removesuffix(layout.delimiter * (layout.width - layout.named))
    if "\n" in label.strip():
        raise source.error(line, "its label runs over several lines. Is a quote left open?")
    if not cells[layout.image].strip():
        raise source.error(line, "it names no image. Fill that in, or delete the row.")
    return Sample(cells[layout.image], label.strip("\r\n"), line)


def _top(text: str, delimiter: str) -> list[list[str]]:
    with suppress(csv.Error):
        return list(islice(_rows(text[:100_000], delimiter, strict=False), _TOP_ROWS))
    return []


def _rows(text: str, delimiter: str, strict: bool) -> Iterator[list[str]]:
    # Typed by hand, a quoted cell has a space before it. Elsewhere a space may be the label's.
    typed = bool(re.search(rf'\.\w+{re.escape(delimiter)} +"', text[:100_000]))
    file = io.StringIO(text, newline="")
    return csv.reader(file, delimiter=delimiter, strict=strict, skipinitialspace=typed)
