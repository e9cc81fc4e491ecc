"""Reads folders in which each image's file name holds its label."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from raytrain_ocr.data.formats.listing import files_below
from raytrain_ocr.data.formats.source import Source, is_image, stem_of
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError

_MJSYNTH = re.compile(r"\d+_(?P<label>[^_]+)_(?P<id>\d+)")
_TEXT_ID = re.compile(r"(?P<label>.+)_(?P<id>\d+)")
_ID_TEXT = re.compile(r"(?P<id>\d+)_(?P<label>.*)")
_WHOLE_NAME = re.compile(r"(?P<label>.*)", re.DOTALL)


def read_names(source: Source) -> Iterator[Sample]:
    """Reads `number_LABEL_number` (MJSynth) or `LABEL_number`, or takes the whole name."""
    return _read_folder(source, _MJSYNTH, _TEXT_ID, _WHOLE_NAME)


def read_id_text(source: Source) -> Iterator[Sample]:
    """Reads `number_LABEL`."""
    return _read_folder(source, _ID_TEXT)


def detect_names_format(images: Sequence[str]) -> str | None:
    """Returns "names" or "id_text" if the file names seem to hold labels, and otherwise None.

    `cat_1.png` beside `dog_2.png` holds a label. `img_1.png` and `page_3_crop_0.png` do not.
    """
    pattern = _first_matching(images, _MJSYNTH, _TEXT_ID, _ID_TEXT)
    if pattern is None:
        return None
    parts = [found for name in images if (found := pattern.fullmatch(stem_of(name)))]
    labels, ids = [found["label"] for found in parts], [int(found["id"]) for found in parts]
    if len(set(labels)) < 2 or sum("_" in label for label in labels) >= len(labels) / 2:
        return None
    # TextRecognitionDataGenerator (TRDG) numbers the images of each folder from 0, without a gap.
    distinct = len(set(zip(map(posixpath.dirname, images), ids, strict=True))) == len(ids)
    # A label's shape has a 0 in place of each number, so `crop12` and `crop7` share one.
    shapes = {re.sub(r"\d+", "0", label) for label in labels}
    if pattern is _ID_TEXT:
        varied = len(shapes) > max(1, min(len(labels) / 2, 20))
        return "id_text" if distinct and varied and max(ids) < 2 * len(ids) else None
    if not distinct and _are_page_crops(labels, ids):
        return None
    if len(shapes) > 1:
        return "names"
    # The labels differ only in their digits, so they could also be page or image numbers.
    numbers = [int(re.sub(r"\D", "", label)) for label in labels]
    if shapes != {"0"} and not _is_counter(numbers):
        return "names"
    return "names" if distinct and _are_numeric_labels(numbers, ids) else None


def no_labels_error(source: Source, images: Sequence[str]) -> InputError:
    """Returns an error that shows which label each `data.format` would take from a name."""
    message = f"{source.place} holds no label file, LMDB, Parquet or .gt.txt files."
    for pattern in (_TEXT_ID, _ID_TEXT):
        unmatched = [name for name in images if not pattern.fullmatch(stem_of(name))]
        if 0 < len(unmatched) < len(images) / 2 and not _first_matching(images, _TEXT_ID, _ID_TEXT):
            return InputError(
                f"{message} If the images' names hold their labels, rename or remove the "
                f"{len(unmatched):,} that are unlike the rest, such as {unmatched[0]!r}."
            )
    formats = {"names": (_MJSYNTH, _TEXT_ID, _WHOLE_NAME), "id_text": (_ID_TEXT,)}
    advice = [
        f" If {images[0]!r} shows {_label(images[0], fit)!r}, set data.format={key}."
        for key, patterns in formats.items()
        if (fit := _first_matching(images, *patterns))
    ]
    return InputError(message + "".join(advice))


def _are_page_crops(labels: list[str], ids: list[int]) -> bool:
    """Returns whether the names look like numbered crops of pages.

    In such names, a page's code repeats and its numbers restart: `X5102_0`, `X5102_1`, `X7733_0`.
    """
    crops = defaultdict(list)
    for label, number in zip(labels, ids, strict=True):
        crops[label].append(number)
    pages = sum(bool(re.search(r"\d", label)) and min(own) < 2 for label, own in crops.items())
    return len(labels) >= 2 * len(crops) and pages > len(crops) / 2


def _are_numeric_labels(numbers: list[int], ids: list[int]) -> bool:
    """Returns whether, in names such as `4071_0`, only the second number can be a counter."""
    if _spread(ids) > 20 * len(ids):
        return False
    if len(set(numbers)) == len(numbers):
        return _spread(ids) < _spread(numbers) and not _is_counter(numbers)
    # Page numbers would rise together with the numbers of their crops.
    in_order = [number for _, number in sorted(zip(ids, numbers, strict=True))]
    return in_order != sorted(numbers)


def _is_counter(numbers: list[int]) -> bool:
    """Returns whether the numbers fill more than half of their range, as a counter's do."""
    return _spread(numbers) < 2 * len(set(numbers))


def _spread(numbers: list[int]) -> int:
    return max(numbers) - min(numbers)


def _read_folder(source: Source, *patterns: re.Pattern[str]) -> Iterator[Sample]:
    """Takes the labels by the first pattern that matches every name, or else by the last one.

    A name that does not match gets an empty label.
    """
    images = list(filter(is_image, files_below(source.place)))
    pattern = _first_matching(images, *patterns) or patterns[-1]
    for name in images[:1]:
        source.log_once(f"Taking the labels from the names: {name!r} is {_label(name, pattern)!r}.")
    if others := sorted(set(files_below(source.place, hidden=True)).difference(images)):
        source.warn_once(
            f"Leaving out the files of {source.place} that are hidden or have no image's suffix: "
            f"{len(others):,}, such as {', '.join(map(repr, others[:5]))}."
        )
    for name in images:
        yield Sample(name, _label(name, pattern), image=source.place / name)


def _first_matching(images: Sequence[str], *patterns: re.Pattern[str]) -> re.Pattern[str] | None:
    stems = list(map(stem_of, images))
    return next((p for p in patterns if stems and all(map(p.fullmatch, stems))), None)


def _label(name: str, pattern: re.Pattern[str]) -> str:
    found = pattern.fullmatch(stem_of(name))
    return found["label"] if found else ""
