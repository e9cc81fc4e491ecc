"""Packs, opened as one table."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytrain_ocr.data.storage.packing import Pack
from raytrain_ocr.data.storage.shards import map_shards

Rows = NDArray[np.int64]


class Dataset:
    """It holds no Python object per sample."""

    def __init__(self, packs: Sequence[Pack]) -> None:
        self.packs = packs
        tables = [map_shards(pack.folder) for pack in packs]
        self._sizes = [len(table) for table in tables]
        table = pa.concat_tables(tables)
        self._columns = dict(zip(table.column_names, table.columns, strict=True))

    def __len__(self) -> int:
        return sum(self._sizes)

    @cached_property
    def readable(self) -> NDArray[np.bool_]:
        return self.column("height") > 0

    def whole(self) -> "Split":
        return Split(self, np.arange(len(self)))

    def weights(self) -> NDArray[np.float32]:
        return np.repeat(np.array([pack.weight for pack in self.packs], np.float32), self._sizes)

    def real(self) -> NDArray[np.bool_]:
        return np.repeat([not pack.is_synthetic for pack in self.packs], self._sizes)

    def column(self, name: str) -> NDArray[Any]:
        return np.asarray(self._columns[name].to_numpy())

    def value(self, name: str, row: int) -> Any:
        return self._columns[name][int(row)].as_py()

    def texts(self, name: str) -> pa.ChunkedArray:
        return self._columns[name]

    def labels(self) -> Iterator[str]:
        for chunk in self._columns["label"].chunks:
            yield from chunk.to_pylist()

    def origin(self, row: int) -> str:
        """Where a user finds this sample."""
        source = self.packs[int(np.searchsorted(np.cumsum(self._sizes), row, "right"))].source
        line = self.value("line", row)
        return f"{source}{f', line {line}' if line else ''} ({self.value('name', row)})"


class Split(NamedTuple):
    dataset: Dataset
    rows: Rows

    def real_labels(self, most: int) -> list[str]:
        """Where there are more, those of rows from all over the data."""
        rows = self.rows[self.dataset.real()[self.rows]]
        return [self.dataset.value("label", row) for row in rows[:: len(rows) // most + 1]]

    def distinct_labels(self, most: int) -> list[str]:
        return list(dict.fromkeys(self.real_labels(most)))
