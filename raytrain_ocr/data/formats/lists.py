"""Lists of one image and one label a line."""

import re
from collections.abc import Callable, Iterator

from raytrain_ocr.data.formats.source import Source, is_image
from raytrain_ocr.data.images import SUFFIXES
from raytrain_ocr.data.sample import Sample

# An image's name, which may hold spaces and commas, up to the first separator after its suffix.
IMAGE_NAME = rf"(?i:.+?(?:{'|'.join(map(re.escape, SUFFIXES))}))"


def read_tab(source: Source) -> Iterator[Sample]:
    """No quoting: all that follows the first tab is the label."""
    for sample in _read(source, r"([^\t]+)\t(.*)", "an image path, a tab and the label"):
        if sample.label.startswith('[{"') and '"points"' in sample.label:
            raise source.error(
                sample.line or 1,
                "these are boxes for text detection. Give the list of crops, such as rec_gt.txt.",
            )
        yield sample


def read_first_space(source: Source) -> Iterator[Sample]:
    pattern = rf"({IMAGE_NAME}|\S+)(?: |$)(.*)"
    return _read(source, pattern, "an image path, a space and the label")


def read_icdar(source: Source) -> Iterator[Sample]:
    def unescape(label: str) -> str:
        return re.sub(r'\\(["\\])', r"\1", label)

    return _read(source, r'(.+?),\s*"(.*)"\s*', 'image.png, "label"', unescape)


def _read(
    source: Source, pattern: str, shape: str, unescape: Callable[[str], str] = str
) -> Iterator[Sample]:
    compiled = re.compile(pattern, re.DOTALL)
    for index, (number, line) in enumerate(source.lines()):
        if index == 0 and _is_header(source, line):
            continue
        found = compiled.fullmatch(line)
        if not found:
            raise source.error(number, f"expected {shape}, but found {line[:60]!r}.")
        yield Sample(found[1], unescape(found[2]), number)


def _is_header(source: Source, line: str) -> bool:
    """It names no image, whether by a suffix or by being there."""
    if any(is_image(word.strip('"')) for word in re.split(r"[\s,]", line[:5000])):
        return False
    first = line.split("\t" if "\t" in line else None)[0][:200]
    return not ((source.root or source.place.parent) / first).info().is_file
