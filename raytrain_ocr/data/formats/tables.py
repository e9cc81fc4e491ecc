"""Reads CSV and TSV files, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from raytrain_ocr.data.formats.image_paths import count_nearby
from raytrain_ocr.data.formats.predictions import (
    ONLY_LINES,
    is_piece,
    is_predict_header,
    labelled_by,
)
from raytrain_ocr.data.formats.source import (
    IMAGE_SUFFIX,
    TOP_ROWS,
    Source,
    is_image,
    normalize_column,
)
from raytrain_ocr.data.formats.titles import count_titles, log_title
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.spreadsheets import unescape_cell

DELIMITERS = "\t,;|"
_EASYOCR_HEADER = ("filename", "words")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
# Matches a cell that a spreadsheet has quoted because it holds a tab or a line break.
_QUOTED_SEPARATOR = re.compile(r'\t("[^"\t\n]*(?:\t[^"\n]*|\n[^"\t]*)")(?=[\t\r\n]|$)')


class TableLayout(NamedTuple):
    delimiter: str
    skipped_rows: int  # The titles and the header.
    image: int  # The index of the image column.
    label: int  # The index of the label column.
    named: int  # The number of columns up to the last one that has a name.
    width: int  # The number of columns, including empty ones at the end.
    header: tuple[str, ...] = ()


def read_table(source: Source) -> Iterator[Sample]:
    """Reads a table. In the format `unquoted`, which is EasyOCR's, a quote is only a character."""
    text, quoted = source.text(), source.format != "unquoted"
    layout = require_layout(source, text, quoted)
    escaped, names = is_predict_header(layout.header), list(map(normalize_column, layout.header))
    has_confidence = "confidence" in names
    for line, written in table_rows(source, text, layout, quoted):
        row = dict(zip(names, written, strict=False)) if has_confidence else {}
        if escaped and is_piece(row):
            source.log_once(ONLY_LINES.format(source.place))
            continue
        cells = [*map(unescape_cell, written)] if escaped else written
        label = cells[layout.label]
        if escaped and re.match(r"'.*\d", label) and label in written:
            source.warn_once(
                f"{source.place}, line {line}: {label[:60]!r} keeps its apostrophe, which "
                "`predict` would not have added."
            )
        model = labelled_by(row, names[layout.label]) if row else None
        yield Sample(image_in(source, layout, cells, line), label, line, labelled_by=model)


def detect_table_format(source: Source) -> str:
    """Returns "table" or "unquoted". They differ only for a label that begins with a quote."""
    text = source.text()
    layout = find_table_layout(source, text) if '"' in text else None
    if layout is None or (layout.image, layout.width) != (0, 2):
        return "table"
    if _has_label_of_several_lines(text, layout):
        return "table"
    parts = ((number, line.partition(layout.delimiter)) for number, line in source.lines())
    rows = [(n, name, label) for n, (name, cut, label) in parts if cut and n > layout.skipped_rows]
    with_open_quote = [(number, label) for number, _, label in rows if label.startswith('"')]
    enclosed = all(label.startswith('"') and label.endswith('"') for _, _, label in rows)
    if not with_open_quote or enclosed or any(name.startswith('"') for _, name, _ in rows):
        return "table"
    # A program that writes CSV quotes the labels that hold one of these, and no others.
    special = re.compile(f'["{layout.delimiter}]')
    inside = [found[1] for _, label in with_open_quote if (found := _QUOTED.fullmatch(label))]
    quotes_needed = any(map(special.search, inside))
    has_unquoted_special = any(
        special.search(label) for _, _, label in rows if not label.startswith('"')
    )
    if layout.header != _EASYOCR_HEADER:  # Without this header, "unquoted" is never assumed.
        ambiguous = has_unquoted_special and bool(inside) and not quotes_needed
    elif not has_unquoted_special and quotes_pair_up(text, layout.delimiter):
        ambiguous = bool(inside) and not quotes_needed
    elif not (ambiguous := quotes_needed):
        source.log_once(f"Taking the quotes in {source.place} for text, as EasyOCR does.")
        return "unquoted"
    if ambiguous:
        raise _quotes_error(source, *with_open_quote[0], "unquoted", "set data.format=table")
    return "table"


def _has_label_of_several_lines(text: str, layout: TableLayout) -> bool:
    """Returns whether a quoted label has a line break, and no image's name that starts a row."""
    with suppress(csv.Error):
        rows = _csv_rows(text, layout.delimiter, quoted=True, strict=True)
        labels = [cell for row in rows for cell in row[1:] if "\n" in cell]
        return bool(labels) and not any(re.search(IMAGE_SUFFIX, label) for label in labels)
    return False


def reject_if_quoted(source: Source, as_list: str, as_table: str) -> None:
    """Raises InputError if a tab-separated list seems to have CSV quoting.

    Such a list has no quoting, but gains it when a spreadsheet saves it. `as_list` is the format
    that keeps the quotes, and `as_table` says how to have them removed.
    """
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


def find_table_layout(source: Source, text: str, quoted: bool = True) -> TableLayout | None:
    """Finds the delimiter, the header and the columns in the first rows, or returns None."""
    tops = {delimiter: top_rows(text, delimiter, quoted) for delimiter in DELIMITERS}
    for index in range(TOP_ROWS):
        for delimiter, top in tops.items():
            cells = top[index] if index < len(top) else []
            if len(cells) > 1 and any(map(_is_image_cell, cells)):
                return None if source.columns else _layout_without_header(source, tops)
            if found := source.find_columns(cells):
                return TableLayout(
                    delimiter, index + 1, *found, count_filled(cells), len(cells), (*cells,)
                )
    return None


def _layout_without_header(source: Source, tops: dict[str, list[list[str]]]) -> TableLayout | None:
    """Returns the layout of a table of two columns, which needs no header.

    All the top rows decide which column has the images, because one label may look like a file
    name.
    """
    with_image = {
        (delimiter, column): [row for row in top if len(row) > 1 and _is_image_cell(row[column])]
        for column in (0, 1)
        for delimiter, top in tops.items()
    }
    delimiter, image = max(with_image, key=lambda key: len(with_image[key]))
    rows = with_image[delimiter, image]
    if len(rows) <= len(with_image[delimiter, 1 - image]) or count_filled(rows[0]) > 2:
        return None
    left, right = ([row[column] for row in rows] for column in (0, 1))
    if image == 1 and not count_nearby(source, right) and count_nearby(source, left):
        image = 0  # The labels only look like images' names.
    padded = ([*row, "", ""] for row in tops[delimiter])
    titles = count_titles(source, [(row[image], row[1 - image]) for row in padded])
    return TableLayout(delimiter, titles, image, 1 - image, 2, len(rows[0]))


def require_layout(source: Source, text: str, quoted: bool = True) -> TableLayout:
    if layout := find_table_layout(source, text, quoted):
        return layout
    raise InputError(
        f"{source.place}: cannot tell which columns hold the image and the label. Give it a "
        "header row such as `image,text`, or name its own with 'data.columns=[IMAGE, LABEL]'."
    )


def table_rows(
    source: Source,
    text: str,
    layout: TableLayout,
    quoted: bool = True,
    on_title: Callable[[Source, int, list[str]], None] = log_title,
) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the cells of each row below the header that is not empty."""
    rows = numbered_rows(source, _csv_rows(text, layout.delimiter, quoted, strict=True))
    for index, (line, cells) in enumerate(rows):
        if not count_filled(cells):
            continue
        if index < layout.skipped_rows:
            on_title(source, line, cells)
        else:
            yield line, _with_whole_label(source, layout, cells, line)


def numbered_rows(source: Source, rows: Iterator[list[str]]) -> Iterator[tuple[int, list[str]]]:
    """Yields each row of a `csv.reader` with the number of its first line."""
    number = 0
    try:
        for cells in rows:
            yield number + 1, cells
            number = rows.line_num  # type: ignore[attr-defined]
    except csv.Error as error:
        if "field limit" in str(error):
            problem = f"a cell is over the limit of {csv.field_size_limit():,} characters"
            raise source.error(number + 1, f"{problem}. Is a quote left open?") from None
        raise source.error(
            number + 1,
            f"its quotes do not pair up ({error}). In a table, a quote is written twice inside "
            f"quotes.{_if_unquoted(source)}",
        ) from None


def image_in(source: Source, layout: TableLayout, cells: list[str], line: int) -> str:
    if not cells[layout.image].strip():
        raise source.error(line, "it names no image. Fill that in, or delete the row.")
    return cells[layout.image].removeprefix("\ufeff")


def _with_whole_label(
    source: Source, layout: TableLayout, cells: list[str], line: int
) -> list[str]:
    cells += [""] * (layout.width - len(cells))
    label = cells[layout.label]
    spills, comes_last = "".join(cells[layout.named :]).strip(), layout.label == layout.named - 1
    if spills and not comes_last:
        raise source.error(line, "it has more cells than the header. Put its label in quotes.")
    if comes_last and (spills or len(cells) > layout.width):
        # The label is the last column, so extra cells are parts of it, as in EasyOCR's files.
        label = layout.delimiter.join(cells[layout.label :])
        label = label.removesuffix(layout.delimiter * (layout.width - layout.named))
        cells[layout.label :] = [label]
    for below in re.split(r"[\r\n]", label)[1:] if not label.isprintable() else ():
        parts = below.split(layout.delimiter)
        if len(parts) > 1 and (any(map(is_image, parts)) or len(parts) >= max(layout.named, 4)):
            raise source.error(
                line,
                f"its label runs over several rows. Is a quote left open?{_if_unquoted(source)}",
            )
    return cells


def _if_unquoted(source: Source) -> str:
    advice = " If the quotes belong to the labels, as in EasyOCR's files, set data.format=unquoted."
    return advice if source.format == "table" else ""  # That format would ignore any boxes.


def _is_image_cell(cell: str) -> bool:
    return is_image(cell) and "\n" not in cell  # An unclosed quote may take in the next row.


def count_filled(cells: list[str]) -> int:
    """Returns the number of cells up to the last one that is not empty."""
    return max((n + 1 for n, cell in enumerate(cells) if cell.strip()), default=0)


def quotes_pair_up(text: str, delimiter: str) -> bool:
    with suppress(csv.Error):
        return sum(1 for _ in _csv_rows(text, delimiter, quoted=True, strict=True)) > 0
    return False


def top_rows(text: str, delimiter: str, quoted: bool) -> list[list[str]]:
    with suppress(csv.Error):
        return list(islice(_csv_rows(text[:100_000], delimiter, quoted, strict=False), TOP_ROWS))
    return []


def _csv_rows(text: str, delimiter: str, quoted: bool, strict: bool) -> Iterator[list[str]]:
    file = io.StringIO(text, newline="")
    if not quoted:
        return csv.reader(file, delimiter=delimiter, quoting=csv.QUOTE_NONE)
    # In a file typed by hand, a space precedes a quoted cell. In other files, a leading space may
    # belong to the label.
    between = f"{re.escape(delimiter)} +"
    typed = bool(re.search(rf'\.\w+{between}"|\n(\d+{between}){{4}}', text[:100_000]))
    return csv.reader(file, delimiter=delimiter, strict=strict, skipinitialspace=typed)
