"""Label formats. Each is one generator of samples; `detect` says which a source is in."""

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
from raytrain_ocr.data.formats.detect import detect
from raytrain_ocr.data.formats.labels import clean_samples
from raytrain_ocr.data.formats.locate import locate_images
from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError

__all__ = ["Source", "open_source", "read_samples"]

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
}


def open_source(given: SourceConfig, data: DataConfig) -> Source:
    source = Source.of(given, data)
    if source.format not in (None, *_READERS):
        raise InputError(f"data.format cannot be {source.format!r}. Use {', '.join(_READERS)}.")
    return detect(source)


def read_samples(source: Source) -> Iterator[Sample]:
    assert source.format is not None, "open_source tells it"
    return locate_images(clean_samples(_READERS[source.format](source), source), source)
