"""Reads `lines.txt`, `sentences.txt` and `words.txt` of the IAM Handwriting Database."""

import re
from collections.abc import Iterator
from itertools import islice

from raytrain_ocr.data.formats.image_paths import first_spelling
from raytrain_ocr.data.formats.source import TOP_ROWS, Source
from raytrain_ocr.data.sample import Sample

# A row has an id, a sentence's number, `ok` or `err`, a grey level, a count of components, a box,
# a word's grammatical tag, and the text. A word's row usually lacks the count.
_ROW = re.compile(
    r"(?P<id>\S+)(?P<sentence>\s+\d+)?\s+(?P<result>ok|err?)"
    r"(?P<numbers>(?:\s+-?\d+(?!\S)){5,6})(?:\s+(?P<text>.*))?"
)
_WORD_ID = re.compile(r"-\d\d-\d\d(\.\w+)?$")


def read_iam(source: Source) -> Iterator[Sample]:
    """Reads rows such as `a01-000u-00 ok 154 19 408 746 1663 91 A|MOVE|to|stop`."""
    first = [_paths(source, _parse(source, *row)) for row in islice(_rows(source), TOP_ROWS)]
    best = first_spelling(source, first)
    for number, line in _rows(source):
        row = _parse(source, number, line)
        name, text = _paths(source, row)[best], row["text"] or ""
        if _kind(row) != "words":
            yield Sample(name, text.replace("|", " "), number)
            continue
        # For a line, `err` is about its division into words. For a word, its image may be wrong.
        word = "".join(text.split(maxsplit=1)[1:])
        yield Sample(name, word, number, left_out=None if row["result"] == "ok" else "illegible")


def looks_like_iam(source: Source) -> bool:
    rows = [line[:5000] for _, line in islice(_rows(source), TOP_ROWS)]
    return 2 * sum(bool(_ROW.fullmatch(row.strip())) for row in rows) > len(rows)


def _rows(source: Source) -> Iterator[tuple[int, str]]:
    return (row for row in source.lines() if not row[1].lstrip().startswith("#"))


def _parse(source: Source, number: int, line: str) -> re.Match[str]:
    if row := _ROW.fullmatch(line.strip()):
        return row
    raise source.error(
        number, f"expected IAM's id, result, numbers and text, but found {line[:60]!r}."
    )


def _kind(row: re.Match[str]) -> str:
    if row["sentence"]:
        return "sentences"
    return "words" if _WORD_ID.search(row["id"]) else "lines"


def _paths(source: Source, row: re.Match[str]) -> list[str]:
    """Returns where the image may be. IAM itself has `lines/a01/a01-000u/` beside `ascii/`."""
    name, kind = row["id"], _kind(row)
    parts = name.split("-")
    nested = f"{parts[0]}/{'-'.join(parts[:2])}/{name}"
    folders = [f"../{kind}/"] * (source.place.parent.name == "ascii") + [f"{kind}/", ""]
    return [folder + path for folder in folders for path in (nested, name)]
