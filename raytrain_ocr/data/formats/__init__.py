"""Reads labelled data in any supported format as a stream of `Sample`s.

`open_source` detects a source's format, and `read_samples` runs that format's reader.
CONTRIBUTING.md explains how to add a format.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.formats import containers, folders, iam, json_records, lists, names, tables
from raytrain_ocr.data.formats.detect import detect
from raytrain_ocr.data.formats.image_paths import locate_images
from raytrain_ocr.data.formats.pages.label_studio import read_crops
from raytrain_ocr.data.formats.pages.reading import PAGE_FORMATS, read_pages
from raytrain_ocr.data.formats.plugin_formats import (
    PluginFormat,
    plugin_format_of,
    read_with_plugin,
)
from raytrain_ocr.data.formats.predictions import read_predictions
from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.plugins.registry import FORMATS, how_to_allow

__all__ = ["PAGE_FORMATS", "Source", "open_source", "read_samples", "register_format"]

# The reader for each value of `data.format`. docs/formats.md describes the formats.
_READERS: dict[str, Callable[[Source], Iterator[Sample]]] = {
    "tab": lists.read_tab,
    "space": lists.read_first_space,
    "icdar": lists.read_icdar,
    "pylaia": lists.read_pylaia,
    "iam": iam.read_iam,
    "predictions": read_predictions,
    "predicted_parquet": containers.read_predicted_parquet,
    "table": tables.read_table,
    "unquoted": tables.read_table,
    "json": json_records.read_json,
    "jsonl": json_records.read_json_lines,
    "parquet": containers.read_parquet,
    "lmdb": containers.read_lmdb,
    "pairs": folders.read_pairs,
    "names": names.read_names,
    "id_text": names.read_id_text,
    "numbered": folders.read_numbered,
    **dict.fromkeys(PAGE_FORMATS, read_pages),
    "label_studio_crops": read_crops,
}


def register_format(name: Any = None, /, *, suffix: str | None = None) -> Any:
    """Registers a label format, which `data.format` can then select.

    It decorates a function that takes a `Source`, and yields `(image, label)` for each sample. The
    image is a path, or the bytes of an image file.

    Args:
        name: By default, that of the function.
        suffix: A file whose name ends with it is read in this format without `data.format`.
    """
    return FORMATS.register(name, [*_READERS, "images"], lambda read: PluginFormat(read, suffix))


def open_source(given: SourceConfig, data: DataConfig) -> Source:
    """Checks that a source exists, and detects its format unless the config names it.

    Args:
        given: One entry of `data.train` or `data.val`.
        data: The `data` section, which gives the encoding, the columns and the entry's defaults.

    Returns:
        The source with its `format` set.
    """
    source = Source.of(given, data)
    if source.format not in (None, *_READERS, *FORMATS):
        raise InputError(
            f"data.format cannot be {source.format!r}. Use {', '.join([*_READERS, *FORMATS])}. If "
            f"a plugin has it, {how_to_allow()}."
        )
    if not source.place.exists():
        raise InputError(f"{source.place} does not exist.")
    if (name := source.format or plugin_format_of(source.place)) in FORMATS:
        # The names that a folder's reader yields start in that folder.
        folder = source.place if source.place.is_folder() else None
        return replace(source, format=name, root=source.root or folder)
    return detect(source)


def read_samples(source: Source) -> Iterator[Sample]:
    """Reads the samples of a source, without decoding their images.

    Args:
        source: The result of `open_source`.

    Returns:
        The samples in the source's order. Each has a cleaned label, and its image as a location
        or as bytes.
    """
    assert source.format is not None, "open_source sets the format"
    return locate_images(_READERS.get(source.format, read_with_plugin)(source), source)
