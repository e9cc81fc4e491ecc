"""Reads text files that have one image name and one label on each line."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from raytrain_ocr.data.formats.source import IMAGE_SUFFIX, Source
from raytrain_ocr.data.formats.titles import sample_lines
from raytrain_ocr.data.sample import Sample

# An image's name may hold spaces and commas. It ends at the first separator after its suffix.
IMAGE_NAME = rf".+?{IMAGE_SUFFIX}"
_TOKENS = rf"({IMAGE_NAME}|\S+)(?:[ \t]+|$)(.*)"
_SPACE_TOKENS = ("<space>", "<SPACE>", "{space}")
# What PPOCRLabel writes for a box that is new, that its model cannot read, or that is locked.
PPOCRLABEL_PLACEHOLDERS = {"TEMPORARY", "待识别", "NULL", "无法识别", "锁定框：待检测"}
_PPOCRLABEL_CROP = re.compile(r"_crop_\d+\.jpg$")


def read_tab(source: Source) -> Iterator[Sample]:
    """Reads `image<TAB>label`. There is no quoting: everything after the first tab is the label."""
    for sample in _read_list(source, r"([^\t]+)\t(.*)", "an image path, a tab and the label"):
        if sample.label in PPOCRLABEL_PLACEHOLDERS and _PPOCRLABEL_CROP.search(sample.name):
            sample = replace(sample, label="", left_out="untranscribed")
        yield _first_image(source, sample) if sample.name.startswith("[") else sample


def read_first_space(source: Source) -> Iterator[Sample]:
    """Reads `image label`."""
    pattern = rf"({IMAGE_NAME}|\S+)(?: |$)(.*)"
    return _read_list(source, pattern, "an image path, a space and the label")


def read_icdar(source: Source) -> Iterator[Sample]:
    """Reads `image, "label"`, in which a backslash escapes a quote or a backslash."""
    return _read_list(source, r'(.+?),\s*"(.*)"\s*', 'image.png, "label"', unescape_icdar)


def unescape_icdar(label: str) -> str:
    return re.sub(r'\\(["\\])', r"\1", label)


def read_pylaia(source: Source) -> Iterator[Sample]:
    """Reads PyLaia's format, such as `id t o <space> b e`."""

    def join_characters(label: str) -> str:
        return "".join(" " if token in _SPACE_TOKENS else token for token in label.split(" "))

    plain_format = "tab" if "\t" in "".join(source.top_lines()) else "space"
    source.log_once(
        f"Joining the characters of each label in {source.place}, as PyLaia does. To keep the "
        f"spaces between them, set data.format={plain_format}."
    )
    return _read_list(
        source, _TOKENS, "an image, a space and the label's characters", join_characters
    )


def looks_like_pylaia(source: Source, lines: Sequence[str]) -> bool:
    """Returns whether the lines are in PyLaia's format.

    Single characters with spaces between them could also be a formula, so one more sign is
    required.
    """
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


def _first_image(source: Source, sample: Sample) -> Sample:
    """Keeps the first image of PaddleOCR's `["a.jpg", "b.jpg"]`, which are variants of one line."""
    with suppress(ValueError, RecursionError):
        images = json.loads(sample.name)
        if images and isinstance(images[0], str):
            source.log_once(
                f"Where a row of {source.place} lists several images, taking the first."
            )
            return replace(sample, name=images[0])
    return sample


def _read_list(
    source: Source, pattern: str, expected: str, unescape: Callable[[str], str] = str
) -> Iterator[Sample]:
    """Skips the title rows, and yields a sample for each other line.

    `pattern` has two groups, the name and the label. `expected` describes a line, for error
    messages.
    """
    compiled = re.compile(pattern, re.DOTALL)

    def cells(line: str) -> tuple[str, str]:
        found = compiled.fullmatch(line[:5000])
        return (found[1], found[2]) if found else (line[:5000], "")

    for number, line in sample_lines(source, cells):
        found = compiled.fullmatch(line)
        if not found:
            raise source.error(number, f"expected {expected}, but found {line[:60]!r}.")
        yield Sample(found[1], unescape(found[2]), number)
