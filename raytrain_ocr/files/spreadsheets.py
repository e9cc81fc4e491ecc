"""Writes CSV, with the leading apostrophe that makes a spreadsheet treat a cell as text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

# A spreadsheet would run these as a formula, or turn them into a number, a date or a boolean.
_NEEDS_ESCAPE = re.compile(
    r"""[\t\r\n'].* | \s*[-=+@－＝＋＠].* | \s*(true|false)\s*
    | (?=.*\d) ( [\d\s.,:/%$€£¥()e+-] | [ap]m
                 | (jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)
                   (r?uary|ch|il|y|ust|t?ember|ober|t)? )++""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def escape_cell(cell: str) -> str:
    """Returns the cell with a leading apostrophe if a spreadsheet would interpret it."""
    return "'" + cell if _NEEDS_ESCAPE.fullmatch(cell) else cell


def unescape_cell(cell: str) -> str:
    """Undoes `escape_cell`. An apostrophe that it would not have added, as in '90s, is kept."""
    return cell[1:] if cell.startswith("'") and escape_cell(cell[1:]) == cell else cell


def as_csv(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    """Returns CSV without a final line break, in which a spreadsheet changes or runs no text."""
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([escape_cell(c) if isinstance(c, str) else c for c in row] for row in rows)
    text = file.getvalue().removesuffix("\n")
    return text if text.isascii() else "\ufeff" + text  # Excel needs the BOM to detect UTF-8.
