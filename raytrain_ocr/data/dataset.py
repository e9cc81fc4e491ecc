"""Sources of labelled images, packed once and then opened as one table."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytrain_ocr.config import DataConfig
from raytrain_ocr.config.schema import SYNTHETIC
from raytrain_ocr.data import shards
from raytrain_ocr.data.dictionary import read_dictionary
from raytrain_ocr.data.label_list import read_label_list
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

log = logging.getLogger(__name__)

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Pack:
    source: str
    folder: Location


class Dataset:
    """Several packs as one. It holds no Python object per sample."""

    def __init__(self, packs: Sequence[Pack]) -> None:
        self.packs = packs
        tables = [shards.map_shards(pack.folder) for pack in packs]
        self._ends = np.cumsum([len(table) for table in tables])
        table = pa.concat_tables(tables)
        self._columns = dict(zip(table.column_names, table.columns, strict=True))

    def __len__(self) -> int:
        return int(self._ends[-1])

    @cached_property
    def readable(self) -> NDArray[np.bool_]:
        return self.column("height") > 0

    def column(self, name: str) -> NDArray[Any]:
        return np.asarray(self._columns[name].to_numpy())

    def value(self, name: str, row: int) -> Any:
        return self._columns[name][int(row)].as_py()

    def labels(self) -> Iterator[str]:
        for chunk in self._columns["label"].chunks:
            yield from chunk.to_pylist()

    def origin(self, row: int) -> str:
        """Where a user finds this sample."""
        source = self.packs[int(np.searchsorted(self._ends, row, side="right"))].source
        line = self.value("line", row)
        return f"{source}{f', line {line}' if line else ''} ({self.value('name', row)})"


def pack_source(source: str, data: DataConfig, cache: Location, validation: bool = False) -> Pack:
    """Packs a source into `cache`, unless it is there and none of its files has changed."""
    if source == SYNTHETIC:
        samples, key = _synthetic(data, validation)
    else:
        file = Location.of(source)
        if file.is_folder():
            raise InputError(f"{file} is a folder. Give the label file that lists its images.")
        samples, key = read_label_list(file, data), _state_of(read_label_list(file, data))
    folder = cache / hashlib.sha256(f"{shards.FORMAT_VERSION} {key}".encode()).hexdigest()[:24]
    if not (folder / shards.MANIFEST).exists():
        log.info("Rendering text." if source == SYNTHETIC else f"Checking the images of {source}.")
        shards.write_shards(samples, folder, source)
    return Pack(source, folder)


def _synthetic(data: DataConfig, validation: bool) -> tuple[Iterator[Sample], str]:
    from raytrain_ocr.data.synth import render_lines  # matplotlib is slow to import.

    count = min(data.synthetic_samples, 1000) if validation else data.synthetic_samples
    tokens = read_dictionary(data) if data.dictionary else None
    return render_lines(count, int(validation), tokens), repr((count, validation, tokens))


def _state_of(samples: Iterator[Sample]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(repr(sample).encode())
        if isinstance(sample.image, Location):
            try:
                info = sample.image.info()
                digest.update(f"{info.size} {info.mtime_ns}".encode())
            except OSError:
                pass  # Packing says what is wrong with it.
    return digest.hexdigest()
