"""The apostrophe by which a cell stays text in a spreadsheet."""

import re

# A spreadsheet would run these as a formula, or turn them into a number, a date or a truth value.
_NOT_TAKEN_FOR_TEXT = re.compile(
    r"""[\t\r\n'].* | \s*[-=+@－＝＋＠].* | \s*(true|false)\s*
    | (?=.*\d) ( [\d\s.,:/%$€£¥()e+-] | [ap]m
                 | (jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)
                   (r?uary|ch|il|y|ust|t?ember|ober|t)? )++""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def escape_cell(cell: str) -> str:
    return "'" + cell if _NOT_TAKEN_FOR_TEXT.fullmatch(cell) else cell


def unescape_cell(cell: str) -> str:
    """An apostrophe that `escape_cell` would not have added, as in '90s, is the text's own."""
    return cell[1:] if cell.startswith("'") and escape_cell(cell[1:]) == cell else cell
