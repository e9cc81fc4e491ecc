"""Separates the title and header rows at the top of a list or a table from its samples."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from raytrain_ocr.data.formats.image_paths import count_nearby
from raytrain_ocr.data.formats.source import TOP_ROWS, Source, is_label_column, names_image

# What pandas and spreadsheets call columns that have no names: `0,1` and `Column1,Column2`.
_NUMBERED_COLUMNS = re.compile(r"0\t1|(\D+)[01]\t\1[12]")


def sample_lines(
    source: Source, split: Callable[[str], tuple[str, str]]
) -> Iterator[tuple[int, str]]:
    """Yields the numbered lines of a list, after printing and skipping its titles and header.

    Args:
        split: Returns the image's name and the label of a line. It must accept any line.
    """
    lines = source.lines()
    top = list(islice(lines, TOP_ROWS))
    titles = count_titles(source, [split(line) for _, line in top])
    for number, line in top[:titles]:
        log_title(source, number, split(line))
    yield from top[titles:]
    yield from lines


def count_titles(source: Source, rows: Sequence[tuple[str, str]]) -> int:
    """Returns how many (name, label) rows come before the first one that may be a sample."""
    for index, row in enumerate(rows):
        if names_image(row[0]):
            if index and _NUMBERED_COLUMNS.fullmatch("\t".join(rows[index - 1])):
                return index
            break
        if source.find_columns(row):
            return index + 1
    return next((index for index, row in enumerate(rows) if _may_be_sample(source, *row)), 0)


def log_title(source: Source, line: int, cells: Sequence[str]) -> None:
    """Tells the user that a row is skipped, so that no row disappears silently."""
    shown = ", ".join(repr(cell[:60]) for cell in cells[:8] if cell.strip())
    if source.find_columns(cells):
        source.log_once(f"{source.place}, line {line}: taking {shown} for the header.")
    else:
        source.warn_once(f"{source.place}, line {line}: skipping {shown} as a title, not a sample.")


def _may_be_sample(source: Source, name: str, label: str) -> bool:
    name, label = name.strip(), label.strip()
    if names_image(name):
        return True
    # A title of one cell may end in a file's name, but is seldom a whole path.
    suffix, folder = re.search(r"\.[A-Za-z]\w*$", name), re.search(r"[A-Za-z][/\\]\S+$", name)
    if (suffix and folder) or ((suffix or folder) and (label or " " not in name)):
        return True
    if label and re.search(r"[/\\\d]", name) and not is_label_column(label):
        return True
    return bool(name) and count_nearby(source, [name]) > 0
