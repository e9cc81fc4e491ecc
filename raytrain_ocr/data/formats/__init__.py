"""Reads labelled data in any supported format as a stream of `Sample`s.

`open_source` detects a source's format, and `read_samples` runs that format's reader.
CONTRIBUTING.md explains how to add a format.
"""

from collections.abc import Callable, Iterator

from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.formats import (
    containers,
    folders,
    json_records,
    lists,
    names,
    predictions,
    tables,
)
from raytrain_ocr.data.formats.detect import PAGE_FORMATS, detect, holds_pages
from raytrain_ocr.data.formats.labels import clean_samples
from raytrain_ocr.data.formats.locate import locate_images
from raytrain_ocr.data.formats.pages import boxes, label_studio, ppocrlabel, xml_files
from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError

__all__ = ["PAGE_FORMATS", "Source", "holds_pages", "open_source", "read_samples"]

# The reader for each value of `data.format`. docs/data.md describes the formats.
_READERS: dict[str, Callable[[Source], Iterator[Sample]]] = {
    "tab": lists.read_tab,
    "space": lists.read_first_space,
    "icdar": lists.read_icdar,
    "pylaia": lists.read_pylaia,
    "predictions": predictions.read_predictions,
    "table": tables.read_table,
    "unquoted": tables.read_unquoted,
    "json": json_records.read_json,
    "jsonl": json_records.read_json_lines,
    "parquet": containers.read_parquet,
    "lmdb": containers.read_lmdb,
    "pairs": folders.read_pairs,
    "names": names.read_names,
    "id_text": names.read_id_text,
    "numbered": folders.read_numbered,
    "alto": xml_files.read_xml,
    "page_xml": xml_files.read_xml,
    "boxes": boxes.read_boxes,
    "ppocrlabel": ppocrlabel.read_ppocrlabel,
    "label_studio": label_studio.read_pages,
    "label_studio_crops": label_studio.read_crops,
}


def open_source(given: SourceConfig, data: DataConfig) -> Source:
    """Checks that a source exists, and detects its format unless the config names it.

    Args:
        given: One entry of `data.train` or `data.val`.
        data: The `data` section, which gives the encoding, the columns and the entry's defaults.

    Returns:
        The source with its `format` set.
    """
    source = Source.of(given, data)
    if source.format not in (None, *_READERS):
        raise InputError(f"data.format cannot be {source.format!r}. Use {', '.join(_READERS)}.")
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
    samples = _READERS[source.format](source)
    samples = clean_samples(samples, source)
    return locate_images(samples, source)
