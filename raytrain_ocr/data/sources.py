"""Turns a place into samples, in the same way for every command, and accounts for its files."""

import logging
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, groupby, islice
from typing import Any, Literal

from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data import shards
from raytrain_ocr.data.formats import PAGE_FORMATS, Source, open_source, read_samples, unlabelled
from raytrain_ocr.data.formats.folder_files import files_below, is_hidden, names_in
from raytrain_ocr.data.formats.labels import clean_samples
from raytrain_ocr.data.formats.names import NoLabels
from raytrain_ocr.data.formats.pages import xml_files
from raytrain_ocr.data.formats.plugin_formats import plugin_format_of
from raytrain_ocr.data.formats.source import is_image
from raytrain_ocr.data.formats.unlabelled import IMAGES
from raytrain_ocr.data.images import SUFFIXES, printable
from raytrain_ocr.data.parallel import in_threads
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import S3_THREADS, Location
from raytrain_ocr.plugins.registry import FORMATS

# `train` and `eval` require labels. `label` shows those that exist, and `predict` ignores them.
Labels = Literal["required", "optional", "ignored"]
FileState = tuple[int, int] | None  # The size and the time of a file, if it exists.

SHARDS = "shards"
_ANNOTATIONS = (*unlabelled.TEXT_SUFFIXES, *xml_files.SUFFIXES, ".json", ".jsonl", ".ndjson")
_LABEL_FILES = (*_ANNOTATIONS, *unlabelled.CONTAINER_SUFFIXES)
PACKED_FIELDS = ("name", "line", "label", "image", "fault", "page", "labelled_by")
_NAMED = 5


@dataclass(frozen=True)
class Samples:
    """The samples of one place. They can be iterated more than once, and no image is opened."""

    source: Source  # With its format.
    read: Callable[[], Iterator[Sample]]
    total: int | None = None  # It is unknown for a source that is read as a stream.

    def __iter__(self) -> Iterator[Sample]:
        return self.read()


def find_samples(given: SourceConfig, data: DataConfig, labels: Labels = "required") -> Samples:
    """Opens a place, and raises InputError at once if it is no source.

    Args:
        given: A label file, a folder or a pack. Unless labels are required, it may also be an
            image, a folder of images or a list of their paths.
        data: Says how to read it.
        labels: Unless they are required, an untranscribed line is a sample too.
    """
    source = Source.of(given, data)
    place, needs_labels = source.place, labels == "required"
    if not needs_labels and _is_one_image(source):
        image = Sample(given.path, "", image=place)
        return Samples(replace(source, format=IMAGES), lambda: iter([image]), 1)
    if is_pack(place):
        return _open_pack(replace(source, format=SHARDS))
    if not needs_labels and (images := _open_unlabelled(source, given, data, labels)):
        return images
    try:
        source = open_source(given, data)
    except NoLabels:
        if not data.corrections:
            raise
        advice = f"Give {data.corrections[-1]} as the source instead."
        raise InputError(f"{place} has no labels to correct. {advice}") from None
    is_accounted = False

    def read() -> Iterator[Sample]:
        nonlocal is_accounted
        samples = read_samples(source)
        for sample in samples if is_accounted else _accounted(place, source, samples):
            yield sample if needs_labels else _as_line(sample, labels == "optional")
        is_accounted = True  # A later pass need not list the folder again.

    return Samples(source, read)


def is_pack(place: Location) -> bool:
    return (place / shards.MANIFEST).exists()


def with_file_states(samples: Iterable[Sample]) -> Iterator[tuple[Sample, FileState]]:
    """Yields each sample with the state of its file, which shows when the file has changed."""

    @lru_cache(maxsize=256)  # The lines of a page share one file.
    def state_of(file: Location) -> FileState:
        with suppress(OSError, ValueError):  # Reading the file reports the error.
            if (info := file.info()).is_file:
                return info.size, info.mtime_ns
        return None

    def with_states(group: list[Any]) -> list[tuple[Sample, FileState]]:
        return [(sample, state_of(sample.image)) for sample in group]

    for has_file, group in groupby(samples, lambda sample: isinstance(sample.image, Location)):
        if has_file:  # On network storage, each call is a round trip.
            chunks = iter(partial(_take, group, 64), [])
            yield from chain.from_iterable(in_threads(with_states, chunks, S3_THREADS, ahead=1))
        else:
            yield from ((sample, None) for sample in group)


def _take(samples: Iterator[Sample], count: int) -> list[Sample]:
    return list(islice(samples, count))


def _is_one_image(source: Source) -> bool:
    place = source.place
    if is_image(place.name):
        return not os.path.isdir(place.uri)  # This spares S3 a request for each file.
    has_format = source.format not in (None, IMAGES) or plugin_format_of(place)
    return not (has_format or place.name.lower().endswith(_LABEL_FILES) or place.is_folder())


def _open_pack(source: Source) -> Samples:
    table = shards.map_shards(source.place).select(PACKED_FIELDS)

    def read() -> Iterator[Sample]:
        return (Sample(**row) for batch in table.to_batches(16) for row in batch.to_pylist())

    return Samples(source, read, len(table))


def _open_unlabelled(
    source: Source, given: SourceConfig, data: DataConfig, labels: Labels
) -> Samples | None:
    """Opens a folder of images or a list of their paths. For any other source, returns None."""
    images, is_declared = replace(source, format=IMAGES), source.format == IMAGES
    if source.format and not is_declared:
        return None
    if source.place.is_folder():
        files = files_below(source.place, hidden=True)
        is_plain = is_declared or unlabelled.is_image_folder(source, files)
        return _open_images(images, given, data, labels, files) if is_plain else None
    if layout := unlabelled.find_path_column(source):
        return Samples(images, partial(unlabelled.read_path_column, images, layout))
    if is_declared or unlabelled.is_list_of_paths(source):
        return Samples(images, partial(unlabelled.read_paths, images))
    return None


def _open_images(
    source: Source, given: SourceConfig, data: DataConfig, labels: Labels, files: list[str]
) -> Samples:
    folder, names, others = source.place, list[str](), list[str]()
    for name in files:
        (names if is_image(name) and not is_hidden(name) else others).append(name)
    if not names:
        held = f" It has {_describe(others)}." if others else ""
        raise InputError(f"{given.path} holds no image ({', '.join(SUFFIXES)}).{held}")
    if foreign := xml_files.foreign_markup([folder / name for name in others]):
        source.warn_once(foreign)
    known = _labels_in(given, data) if others and labels == "optional" else {}
    _name_unread(source, folder, [n for n in others if not (known and _is_label_file(n))])
    joined = "\0".join(names)  # One string takes a fraction of the memory of a list.

    def read() -> Iterator[Sample]:
        names = (match[0] for match in re.finditer("[^\0]+", joined))
        if labels == "ignored":  # Results are named by the path that the user gave.
            return (Sample(os.path.join(given.path, n), "", image=folder / n) for n in names)
        samples = (Sample(name, "", image=folder / name) for name in names)
        return clean_samples((known.get(str(s.image), s) for s in samples), source)

    return Samples(source, read, len(names))


def _labels_in(given: SourceConfig, data: DataConfig) -> dict[str, Sample]:
    """Returns what `train` would read from a folder of images, by the path of each image."""
    try:
        samples = read_samples(open_source(given.model_copy(update={"format": None}), data))
        return {_path_of(s.image): s for s in samples if isinstance(s.image, Location)}
    except InputError:
        return {}  # Its other files are then named as not read.


def _as_line(sample: Sample, keep_label: bool) -> Sample:
    left_out = sample.left_out if sample.left_out == "illegible" else None
    if keep_label:
        return replace(sample, left_out=left_out)
    return replace(sample, label="", labelled_by=None, left_out=left_out)


def _accounted(place: Location, source: Source, samples: Iterator[Sample]) -> Iterator[Sample]:
    """Yields the samples, and then names the files that they have not used.

    Those are the files of a folder, or the images beside the pages that a file lists.
    """
    is_folder = place.is_folder()
    lists_pages = source.format in PAGE_FORMATS
    if source.format in FORMATS or not (is_folder or lists_pages):  # A plugin may read any file.
        yield from samples
        return
    used = set[str]()
    for sample in samples:
        if isinstance(sample.image, Location):
            used.add(_path_of(sample.image))
        yield sample
    files = set[str]()
    if is_folder:
        files = {_path_of(place / n) for n in files_below(place, True) if not _is_label_file(n)}
    if lists_pages and (is_folder or len(used) > 1):
        for folder in map(Location, {posixpath.dirname(path) for path in used}):
            files |= {str(folder / name) for name in names_in(folder) if is_image(name)}
    _name_unread(source, place, [path.removeprefix(f"{place}/") for path in sorted(files - used)])


def _name_unread(source: Source, place: Location, names: list[str]) -> None:
    if names:
        why = ""
        if source.format != IMAGES and any(map(is_image, names)):
            lack = "outlined lines" if source.format in PAGE_FORMATS else "label"
            why = f" The images have no {lack}."
        level = logging.INFO if all(map(_is_label_file, names)) else logging.WARNING
        source.log_once(f"Files of {place} that are not read: {_describe(names)}.{why}", level)


def _describe(names: list[str]) -> str:
    """Counts the files of each kind, and names the first ones. Rare kinds come first."""
    suffixes = [posixpath.splitext(name)[1].lower() or "without a suffix" for name in names]
    counts = Counter(suffixes)
    ranked = sorted(zip(suffixes, names, strict=True), key=lambda pair: counts[pair[0]])
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common(2 * _NAMED))
    examples = ", ".join(name for _, name in ranked[:_NAMED])
    return printable(f"{len(names):,} ({kinds}){', such as' if names[_NAMED:] else ':'} {examples}")


def _is_label_file(name: str) -> bool:
    return name.lower().endswith(_LABEL_FILES)


def _path_of(file: Location) -> str:
    return file.uri if file.remote else os.path.normpath(file.uri)
