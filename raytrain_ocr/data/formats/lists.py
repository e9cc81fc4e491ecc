"""Lists of one image and one label a line."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

from raytrain_ocr.data.formats.source import IMAGE_SUFFIX, Source
from raytrain_ocr.data.formats.titles import TOP_ROWS, count_titles, print_title
from raytrain_ocr.data.sample import Sample

# An image's name, which may hold spaces and commas, up to the first separator after its suffix.
IMAGE_NAME = rf".+?{IMAGE_SUFFIX}"
_TOKENS = rf"({IMAGE_NAME}|\S+)(?:[ \t]+|$)(.*)"
_SPACE_TOKENS = ("<space>", "<SPACE>", "{space}")


def read_tab(source: Source) -> Iterator[Sample]:
    """No quoting: all that follows the first tab is the label."""
    for sample in _read(source, r"([^\t]+)\t(.*)", "an image path, a tab and the label"):
        if sample.label.startswith("[{") and '"points"' in sample.label:
            raise source.error(
                sample.line or 1,
                "these are boxes for text detection. Give the list of crops, such as rec_gt.txt.",
            )
        yield _first_view(source, sample) if sample.name.startswith("[") else sample


def read_first_space(source: Source) -> Iterator[Sample]:
    pattern = rf"({IMAGE_NAME}|\S+)(?: |$)(.*)"
    return _read(source, pattern, "an image path, a space and the label")


def read_icdar(source: Source) -> Iterator[Sample]:
    def unescape(label: str) -> str:
        return re.sub(r'\\(["\\])', r"\1", label)

    return _read(source, r'(.+?),\s*"(.*)"\s*', 'image.png, "label"', unescape)


def read_pylaia(source: Source) -> Iterator[Sample]:
    """`id t o <space> b e`."""

    def joined(label: str) -> str:
        return "".join(" " if token in _SPACE_TOKENS else token for token in label.split(" "))

    plain = "tab" if any("\t" in line for _, line in islice(source.lines(), TOP_ROWS)) else "space"
    source.tell(
        f"Joining the characters of each label in {source.place}, as PyLaia does. To keep the "
        f"spaces between them, set data.format={plain}."
    )
    return _read(source, _TOKENS, "an image, a space and the label's characters", joined)


def look_like_pylaia(source: Source, lines: Sequence[str]) -> bool:
    """Single characters with spaces between them may be a formula too, so more must point to it."""
    rows = [found.groups() for line in lines if (found := re.fullmatch(_TOKENS, line))]
    tokens = [token for _, label in rows for token in label.split()]
    single = sum(len(token) == 1 or token in _SPACE_TOKENS for token in tokens)
    if single <= 0.8 * len(tokens) or len(tokens) <= len(rows):
        return False
    as_pylaia_writes = not any("." in name for name, _ in rows) and "\t" not in "".join(lines)
    symbols, text = source.place.parent / "syms.txt", source.text()
    return (
        any(f" {token} " in text for token in _SPACE_TOKENS)
        or (symbols.exists() and b"<ctc>" in symbols.read())
        or (single == len(tokens) and as_pylaia_writes)
    )


def _first_view(source: Source, sample: Sample) -> Sample:
    """PaddleOCR's `["a.jpg", "b.jpg"]` shows one line in several ways, and counts once."""
    with suppress(ValueError, RecursionError):
        views = json.loads(sample.name)
        if views and isinstance(views[0], str):
            source.tell(f"Where a row of {source.place} lists several images, taking the first.")
            return replace(sample, name=views[0])
    return sample


def _read(
    source: Source, pattern: str, shape: str, unescape: Callable[[str], str] = str
) -> Iterator[Sample]:
    compiled, lines = re.compile(pattern, re.DOTALL), source.lines()

    def cells(line: str) -> tuple[str, str]:
        found = compiled.fullmatch(line[:5000])
        return (found[1], found[2]) if found else (line[:5000], "")

    top = list(islice(lines, TOP_ROWS))
    titles = count_titles(source, [cells(line) for _, line in top])
    for number, line in top[:titles]:
        print_title(source, number, cells(line))
    for number, line in chain(top[titles:], lines):
        found = compiled.fullmatch(line)
        if not found:
            raise source.error(number, f"expected {shape}, but found {line[:60]!r}.")
        yield Sample(found[1], unescape(found[2]), number)
