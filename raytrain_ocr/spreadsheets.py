"""Adds and removes the leading apostrophe that makes a spreadsheet treat a cell as text."""

import re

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
