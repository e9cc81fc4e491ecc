"""Reads folders in which each image's file name holds its label.

These formats are never detected, because `invoice_0.png` looks the same with and without a label.
"""

import re
from collections.abc import Iterator, Sequence

from raytrain_ocr.data.formats.folder_files import files_below
from raytrain_ocr.data.formats.source import Source, is_image, stem_of
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError

_MJSYNTH = re.compile(r"\d+_(?P<label>[^_]+)_(?P<id>\d+)")
_TEXT_ID = re.compile(r"(?P<label>.+)_(?P<id>\d+)")
_ID_TEXT = re.compile(r"(?P<id>\d+)_(?P<label>.*)")
_WHOLE_NAME = re.compile(r"(?P<label>.*)", re.DOTALL)


class NoLabels(InputError):
    """A folder has no file that could hold labels."""


def read_names(source: Source) -> Iterator[Sample]:
    """Reads `number_LABEL_number` (MJSynth) or `LABEL_number`, or takes the whole name."""
    return _read_folder(source, _MJSYNTH, _TEXT_ID, _WHOLE_NAME)


def read_id_text(source: Source) -> Iterator[Sample]:
    """Reads `number_LABEL`."""
    return _read_folder(source, _ID_TEXT)


def no_labels_error(source: Source, images: Sequence[str]) -> NoLabels:
    """Returns an error that shows which label each `data.format` would take from a name."""
    message = f"{source.place} holds no label file, LMDB, Parquet or .gt.txt files."
    for key, pattern in (("names", _TEXT_ID), ("id_text", _ID_TEXT)):
        unmatched = [name for name in images if not pattern.fullmatch(stem_of(name))]
        if 0 < len(unmatched) < len(images) / 2 and not _first_matching(images, _TEXT_ID, _ID_TEXT):
            return NoLabels(
                f"{message} If the images' names hold their labels, set data.format={key}, and "
                f"rename or remove the {len(unmatched):,} that are unlike the rest, such as "
                f"{unmatched[0]!r}."
            )
    formats = {"names": (_MJSYNTH, _TEXT_ID, _WHOLE_NAME), "id_text": (_ID_TEXT,)}
    advice = [
        f" If {images[0]!r} shows {_label(images[0], fit)!r}, set data.format={key}."
        for key, patterns in formats.items()
        if (fit := _first_matching(images, *patterns))
    ]
    return NoLabels(message + "".join(advice))


def _read_folder(source: Source, *patterns: re.Pattern[str]) -> Iterator[Sample]:
    """Takes the labels by the first pattern that matches every name, or else by the last one.

    A name that does not match gets an empty label.
    """
    images = list(filter(is_image, files_below(source.place)))
    pattern = _first_matching(images, *patterns) or patterns[-1]
    for name in images[:1]:
        source.log_once(f"Taking the labels from the names: {name!r} is {_label(name, pattern)!r}.")
    others = sorted(set(files_below(source.place, hidden=True)).difference(images))
    what = f"Leaving out the files of {source.place} that are hidden or have no image's suffix"
    source.warn_of(what, list(map(repr, others)))
    for name in images:
        yield Sample(name, _label(name, pattern), image=source.place / name)


def _first_matching(images: Sequence[str], *patterns: re.Pattern[str]) -> re.Pattern[str] | None:
    stems = list(map(stem_of, images))
    return next((p for p in patterns if stems and all(map(p.fullmatch, stems))), None)


def _label(name: str, pattern: re.Pattern[str]) -> str:
    found = pattern.fullmatch(stem_of(name))
    return found["label"] if found else ""
