"""CSV and TSV, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from raytrain_ocr.data.formats.label_studio import refuse_pages
from raytrain_ocr.data.formats.locate import count_nearby
from raytrain_ocr.data.formats.predictions import has_guards
from raytrain_ocr.data.formats.source import Source, is_image
from raytrain_ocr.data.formats.titles import TOP_ROWS, count_titles, print_title
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.spreadsheets import unescape_cell

DELIMITERS = "\t,;|"
_EASYOCR_HEADER = ("filename", "words")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
# A cell that a spreadsheet has quoted for the tab or the line break in it.
_QUOTED_SEPARATOR = re.compile(r'\t("[^"\t\n]*(?:\t[^"\n]*|\n[^"\t]*)")(?=[\t\r\n]|$)')
_IF_UNQUOTED = (
    "If the quotes belong to the labels, as in EasyOCR's files, set data.format=unquoted."
)


class Layout(NamedTuple):
    delimiter: str
    skipped_rows: int
    image: int
    label: int
    named: int  # The columns up to the last that has a name.
    width: int
    header: tuple[str, ...] = ()


def read_table(source: Source) -> Iterator[Sample]:
    return _read(source, quoted=True)


def read_unquoted(source: Source) -> Iterator[Sample]:
    """EasyOCR's: a quote is a character like any other."""
    return _read(source, quoted=False)


def format_of_table(source: Source) -> str:
    """`table` or `unquoted`, which differ only for a label that begins with a quote."""
    text = source.text()
    layout = find_layout(source, text) if '"' in text else None
    if layout is None or (layout.image, layout.width) != (0, 2):
        return "table"
    parts = ((number, line.partition(layout.delimiter)) for number, line in source.lines())
    rows = [(n, name, label) for n, (name, cut, label) in parts if cut and n > layout.skipped_rows]
    opened = [(number, label) for number, _, label in rows if label.startswith('"')]
    enclosed = all(label.startswith('"') and label.endswith('"') for _, _, label in rows)
    if not opened or enclosed or any(name.startswith('"') for _, name, _ in rows):
        return "table"
    # A program that writes CSV quotes the labels that hold one of these, and no others.
    special = re.compile(f'["{layout.delimiter}]')
    inside = [found[1] for _, label in opened if (found := _QUOTED.fullmatch(label))]
    needed = any(map(special.search, inside))
    bare = any(special.search(label) for _, _, label in rows if not label.startswith('"'))
    if layout.header != _EASYOCR_HEADER:
        doubtful = bare and bool(inside) and not needed
    elif not bare and _quotes_pair_up(text, layout.delimiter):
        doubtful = bool(inside) and not needed
    elif not (doubtful := needed):
        source.tell(f"Taking the quotes in {source.place} for text, as EasyOCR does.")
        return "unquoted"
    if doubtful:
        raise _quotes_error(source, *opened[0], "unquoted", "set data.format=table")
    return "table"


def refuse_if_quoted(source: Source, as_list: str, as_table: str) -> None:
    """A tab list has no quoting, but one that a spreadsheet has saved again has gained some."""
    cells = [
        (n, c) for n, line in source.lines() if '"' in line for c in line.split("\t") if '"' in c
    ]
    doubled = [(number, cell) for number, cell in cells if '""' in cell[1:-1] and cell.strip('"')]
    if doubled and all(_QUOTED.fullmatch(cell) for _, cell in cells):
        raise _quotes_error(source, *doubled[0], as_list, as_table)
    text = source.text() if cells else ""
    if found := _QUOTED_SEPARATOR.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise _quotes_error(source, line, repr(found[1]), as_list, as_table)


def _quotes_error(source: Source, line: int, label: str, unquoted: str, quoted: str) -> InputError:
    return source.error(
        line,
        f"cannot tell what the quotes in {label[:60]} mean. If they belong to the label, set "
        f"data.format={unquoted}. If they only enclose a cell, as in a spreadsheet, {quoted}.",
    )


def find_layout(source: Source, text: str, quoted: bool = True) -> Layout | None:
    tops = {delimiter: _top(text, delimiter, quoted) for delimiter in DELIMITERS}
    for index in range(TOP_ROWS):
        for delimiter, top in tops.items():
            cells = top[index] if index < len(top) else []
            if len(cells) > 1 and any(map(_is_image_cell, cells)):
                return None if source.columns else _without_header(source, tops)
            if found := source.find_columns(cells):
                return Layout(delimiter, index + 1, *found, _filled(cells), len(cells), (*cells,))
    return None


def _without_header(source: Source, tops: dict[str, list[list[str]]]) -> Layout | None:
    """Two columns need none. All the top rows decide, since one label may look like an image."""
    with_image = {
        (delimiter, column): [row for row in top if len(row) > 1 and _is_image_cell(row[column])]
        for column in (0, 1)
        for delimiter, top in tops.items()
    }
    delimiter, image = max(with_image, key=lambda key: len(with_image[key]))
    rows = with_image[delimiter, image]
    if len(rows) <= len(with_image[delimiter, 1 - image]) or _filled(rows[0]) > 2:
        return None
    left, right = ([row[column] for row in rows] for column in (0, 1))
    if image == 1 and not count_nearby(source, right) and count_nearby(source, left):
        image = 0  # The labels only look like images' names.
    padded = ([*row, "", ""] for row in tops[delimiter])
    titles = count_titles(source, [(row[image], row[1 - image]) for row in padded])
    return Layout(delimiter, titles, image, 1 - image, 2, len(rows[0]))


def _read(source: Source, quoted: bool) -> Iterator[Sample]:
    text = source.text()
    layout = find_layout(source, text, quoted)
    if layout is None:
        raise InputError(
            f"{source.place}: cannot tell which columns hold the image and the label. Give it a "
            "header row such as `image,text`, or name its own with 'data.columns=[IMAGE, LABEL]'."
        )
    rows, number = _rows(text, layout.delimiter, quoted, strict=True), 0
    guarded = has_guards(layout.header)
    try:
        for index, cells in enumerate(rows):
            first, number = number + 1, rows.line_num  # type: ignore[attr-defined]
            if not _filled(cells):
                continue
            if index < layout.skipped_rows:
                print_title(source, first, cells)
                continue
            sample = _sample(
                source, layout, [*map(unescape_cell, cells)] if guarded else cells, first
            )
            if guarded and re.match(r"'.*\d", sample.label) and sample.label in cells:
                source.warn(
                    f"{source.place}, line {first}: {sample.label[:60]!r} keeps its apostrophe, "
                    "which `predict` would not have added."
                )
            yield sample
    except csv.Error as error:
        if "field limit" in str(error):
            problem = f"a cell is over the limit of {csv.field_size_limit():,} characters"
            raise source.error(number + 1, f"{problem}. Is a quote left open?") from None
        raise source.error(
            number + 1,
            f"its quotes do not pair up ({error}). In a table, a quote is written twice inside "
            f"quotes. {_IF_UNQUOTED}",
        ) from None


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
    if re.search(r"[\r\n]", label.strip()):  # It may have swallowed the rows below it.
        raise source.error(
            line, f"its label runs over several lines. Is a quote left open? {_IF_UNQUOTED}"
        )
    if not cells[layout.image].strip():
        raise source.error(line, "it names no image. Fill that in, or delete the row.")
    if layout.header:
        record = dict(zip(layout.header, cells, strict=False))
        refuse_pages(source, record, layout.header[layout.label])
    return Sample(cells[layout.image].removeprefix("\ufeff"), label, line)


def _is_image_cell(cell: str) -> bool:
    return is_image(cell) and "\n" not in cell  # An open quote may have swallowed the next row.


def _filled(cells: list[str]) -> int:
    """How many cells there are, up to the last that is not empty."""
    return max((n + 1 for n, cell in enumerate(cells) if cell.strip()), default=0)


def _quotes_pair_up(text: str, delimiter: str) -> bool:
    with suppress(csv.Error):
        return sum(1 for _ in _rows(text, delimiter, quoted=True, strict=True)) > 0
    return False


def _top(text: str, delimiter: str, quoted: bool) -> list[list[str]]:
    with suppress(csv.Error):
        return list(islice(_rows(text[:100_000], delimiter, quoted, strict=False), TOP_ROWS))
    return []


def _rows(text: str, delimiter: str, quoted: bool, strict: bool) -> Iterator[list[str]]:
    file = io.StringIO(text, newline="")
    if not quoted:
        return csv.reader(file, delimiter=delimiter, quoting=csv.QUOTE_NONE)
    # Typed by hand, a quoted cell has a space before it. Elsewhere a space may be the label's.
    typed = bool(re.search(rf'\.\w+{re.escape(delimiter)} +"', text[:100_000]))
    return csv.reader(file, delimiter=delimiter, strict=strict, skipinitialspace=typed)
