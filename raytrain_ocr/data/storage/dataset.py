"""Opens one or more packs as a single table."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytrain_ocr.data.shards import SCHEMA, LeftOut, map_shards, read_manifest, write_shards
from raytrain_ocr.data.storage.corrections import corrected
from raytrain_ocr.data.storage.packing import Pack
from raytrain_ocr.files.location import Location

Rows = NDArray[np.int64]  # Indices into a dataset.
Fingerprints = NDArray[np.uint64]  # See `shards.SCHEMA`.

CASES_NAMED = 3  # How many examples of each kind of problem a message shows.
MAX_LABEL_TEXTS = 100_000  # The most labels that synthetic lines and n-grams take their text from.
_SAVED_AT_ONCE = 64  # Arrow's own `take` would first copy every image into memory.


class Dataset:
    """The rows of several packs, with the columns of `shards.SCHEMA`.

    The shards are memory-mapped, and there is no Python object per sample.
    """

    def __init__(self, packs: Sequence[Pack]) -> None:
        self.packs = packs
        tables = [corrected(map_shards(pack.folder), pack.corrections) for pack in packs]
        self._sizes = [len(table) for table in tables]
        table = pa.concat_tables(tables)
        self._columns = dict(zip(table.column_names, table.columns, strict=True))

    def __len__(self) -> int:
        return sum(self._sizes)

    @cached_property
    def readable(self) -> NDArray[np.bool_]:
        """(len(self),): whether each row's image could be decoded."""
        return self.column("height") > 0

    def whole(self) -> "Split":
        """Returns a split that has every row."""
        return Split(self, np.arange(len(self)))

    def weights(self) -> NDArray[np.float32]:
        """Returns the sampling weight of each row, as (len(self),)."""
        return np.repeat(np.array([pack.weight for pack in self.packs], np.float32), self._sizes)

    def sources(self) -> NDArray[np.intp]:
        """Returns the index of each row's pack, as (len(self),)."""
        return np.repeat(np.arange(len(self.packs)), self._sizes)

    def real(self) -> NDArray[np.bool_]:
        """Returns (len(self),), False for the synthetic lines that were added to real data."""
        return np.repeat([not pack.is_synthetic for pack in self.packs], self._sizes)

    def own(self) -> NDArray[np.bool_]:
        """Returns (len(self),), True for the lines that are neither synthetic nor taught."""
        return self.real() & np.repeat([not pack.is_taught for pack in self.packs], self._sizes)

    def by_model(self) -> NDArray[np.bool_]:
        """Returns (len(self),), True for the labels that a model made and no person has checked."""
        return np.asarray(self._columns["labelled_by"].is_valid())

    def pages(self) -> NDArray[np.uint64]:
        """Returns (len(self),): the hash of each line's page, or 0 if it is not from a page."""
        return np.asarray(self._columns["page"].fill_null(0))

    def without_copies(self, rows: Rows) -> Rows:
        """Returns the first of `rows` for each distinct image."""
        return rows[np.sort(np.unique(self.column("fingerprint")[rows], return_index=True)[1])]

    def checked_images(self) -> Fingerprints:
        """Returns the real images that a person has labelled, or has marked as illegible."""
        labelled = self.column("fingerprint")[self.readable & self.real() & ~self.by_model()]
        marked = [
            fingerprint
            for pack in self.packs
            for fingerprint in (*pack.corrections, *read_manifest(pack.folder)["illegible_images"])
        ]
        return np.concatenate([labelled, np.array(marked, np.uint64)])

    def left_out(self) -> dict[str, list[str]]:
        """Returns the lines that the sources mark as no samples. They have no rows."""
        lines: dict[str, list[str]] = {}
        for pack in self.packs:
            for why, names in read_manifest(pack.folder)["left_out"].items():
                lines.setdefault(why, []).extend(f"{pack.source} ({name})" for name in names)
        return lines

    def column(self, name: str) -> NDArray[Any]:
        """Returns a numeric column, as (len(self),)."""
        return np.asarray(self._columns[name].to_numpy())

    def value(self, name: str, row: int) -> Any:
        return self._columns[name][int(row)].as_py()

    def texts(self, name: str) -> pa.ChunkedArray:
        """Returns a string column without converting it to Python objects."""
        return self._columns[name]

    def labels(self) -> Iterator[str]:
        for chunk in self._columns["label"].chunks:
            yield from chunk.to_pylist()

    def origin(self, row: int) -> str:
        """Returns the source, line and image name by which a user can find this sample."""
        source = self.packs[int(np.searchsorted(np.cumsum(self._sizes), row, "right"))].source
        line = self.value("line", row)
        return f"{source}{f', line {line}' if line else ''} ({self.value('name', row)})"

    def describe_marked(self) -> list[str]:
        """Returns notes on the lines that the sources leave out, and on labels by a model."""
        notes = [
            f"Left out as {why}: {len(lines):,}, such as {', '.join(lines[:CASES_NAMED])}"
            + ("." if len(lines) <= CASES_NAMED else ". `data check --json` names them all.")
            for why, lines in self.left_out().items()
        ]
        for model, count in Counter(self.texts("labelled_by").drop_null().to_pylist()).items():
            notes.append(f"{count:,} labels were made by {model}, and no person has checked them.")
        return notes

    def describe_fault(self, row: int) -> str:
        return f"{self.origin(row)}: the image {self.value('fault', row)}"


class Split(NamedTuple):
    """A subset of a dataset's rows, for training or for validation."""

    dataset: Dataset
    rows: Rows

    def real_labels(self, limit: int = MAX_LABEL_TEXTS) -> list[str]:
        """Returns up to `limit` labels of real samples, at even intervals through the data."""
        rows = self.rows[self.dataset.real()[self.rows]]
        return [self.dataset.value("label", row) for row in rows[:: len(rows) // limit + 1]]

    def distinct_labels(self, limit: int = MAX_LABEL_TEXTS) -> list[str]:
        """Returns `real_labels` without repeats."""
        return list(dict.fromkeys(self.real_labels(limit)))

    def save(self, folder: Location, columns: Mapping[str, Sequence[str]] | None = None) -> None:
        """Writes these rows as a pack. `columns` may give new values, one for each row."""

        def batches() -> Iterator[pa.RecordBatch]:
            for start in range(0, len(self.rows), _SAVED_AT_ONCE):
                part = slice(start, start + _SAVED_AT_ONCE)
                values = {
                    name: [self.dataset.value(name, row) for row in self.rows[part]]
                    for name in SCHEMA.names
                }
                new = {name: column[part] for name, column in (columns or {}).items()}
                yield pa.RecordBatch.from_pydict(values | new, SCHEMA)

        write_shards(batches(), folder, self.dataset.packs[0].source, LeftOut())
