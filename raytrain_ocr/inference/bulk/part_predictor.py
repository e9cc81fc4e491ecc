"""Turns a part into its Parquet file, on a machine that needs none of the model's files."""

import hashlib
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raytrain_ocr.config import CtcConfig, flatten
from raytrain_ocr.config.loading import Overrides, as_strings
from raytrain_ocr.data.images import CANNOT_OPEN, MISSING, printable
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.bulk.part_folder import Footer, encode_part
from raytrain_ocr.inference.bulk.parts import FinishedPart, Part, stamps_of
from raytrain_ocr.inference.engine import OVERRIDABLE_KEYS, Engine, reader_config
from raytrain_ocr.inference.fetching import cut_pages
from raytrain_ocr.inference.opening import StoredModel, find_model, open_engine
from raytrain_ocr.inference.pipeline import Pipeline
from raytrain_ocr.plugins.shipping import Shipment
from raytrain_ocr.runs.checkpoint import OPTIMIZER, Checkpoint

_BOX = pa.list_(pa.int32())
_PIECES = pa.list_(pa.struct({"text": pa.string(), "confidence": pa.float64(), "box": _BOX}))
_COLUMNS = {
    "image": pa.string(),
    "location": pa.string(),
    "text": pa.string(),
    "confidence": pa.float64(),
    "error": pa.string(),
    "warning": pa.string(),
}
_LOCATED_COLUMNS = _COLUMNS | {"box": _BOX, "words": _PIECES, "characters": _PIECES}
_ROWS_AT_ONCE = 256  # Python's objects take many times the memory of Arrow's.

Row = dict[str, Any]
# It yields a row for each image. A row has `error` and `warning` if the image has them.
RowMaker = Callable[[Engine, list[Sample]], Iterator[Row]]


class Layout(NamedTuple):
    """The table that a command writes. An unreadable image has a row if `error` is a column."""

    command: str
    schema: pa.Schema
    rows: RowMaker


def prediction_layout(characters: bool) -> Layout:
    def rows(engine: Engine, samples: list[Sample]) -> Iterator[Row]:
        results = Pipeline(engine, with_characters=characters)(cut_pages(samples))
        for sample, result in zip(samples, results, strict=True):
            file = printable(sample.image.uri) if isinstance(sample.image, Location) else None
            yield result.record() | {"location": file}

    schema = pa.schema(_LOCATED_COLUMNS if characters else _COLUMNS)
    return Layout("predict --characters" if characters else "predict", schema, rows)


@dataclass(frozen=True)
class PortableModel:
    """A model with the content of all its files, so that it can be sent to another machine."""

    stored: StoredModel
    overrides: tuple[str, ...]
    language: LanguageModel  # It has the user's lexicon and corpus.
    device: str  # What `cluster.device` asks for.
    plugins: Shipment = field(default_factory=Shipment.pack)

    @classmethod
    def open(cls, place: str, overrides: Overrides) -> tuple["PortableModel", Engine]:
        """Also returns its engine, which is on the CPU so that it takes no worker's GPU."""
        stored, overrides, device = find_model(place), tuple(as_strings(overrides)), "cpu"
        if isinstance(stored, Checkpoint):
            checksums = {name: crc for name, crc in stored.checksums.items() if name != OPTIMIZER}
            contents = {name: stored.read(name) for name in checksums}
            stored = replace(stored, checksums=checksums, contents=contents)
            device = reader_config(stored.config, overrides).cluster.device
            overrides += ("cluster.device=cpu",)
        engine = open_engine(stored, overrides)
        # These have been imported, and another machine may not have their paths.
        overrides = tuple(given for given in overrides if not given.startswith("plugins="))
        return cls(stored, overrides, engine.language, device), engine

    @property
    def leaves_gpu_idle(self) -> bool:
        """Whether the host's work limits it, so that several workers should share a GPU."""
        stored = self.stored
        return isinstance(stored, Checkpoint) and isinstance(stored.config.model, CtcConfig)

    def engine(self, device: str, gpu_share: float = 1.0) -> Engine:
        self.plugins.install()
        overrides = [*self.overrides, f"cluster.device={device}"]
        engine = open_engine(self.stored, overrides, self.language)
        engine.gpu_share = gpu_share
        return engine

    def settings(self, engine: Engine) -> dict[str, Any]:
        """Returns what decides a result, under the names that a message gives them."""
        stored, arrays = self.stored, sorted(self.language.arrays().items())
        files = stored.contents.values() if isinstance(stored, Checkpoint) else [stored.content]
        decoding = flatten(engine.config.model_dump(include={"model"}))
        return {
            "the model": sorted(hashlib.sha256(content).hexdigest() for content in files),
            "the plugins": sorted(
                hashlib.sha256(content).hexdigest() for content in self.plugins.files.values()
            ),
            "the lexicon or n-grams": [hashlib.sha256(a.tobytes()).hexdigest() for _, a in arrays],
        } | {key: value for key, value in decoding.items() if key in OVERRIDABLE_KEYS}


def predict_part(engine: Engine, layout: Layout, part: Part) -> FinishedPart:
    began, schema, warnings = time.perf_counter(), layout.schema, 0
    stamps = np.array([stamp for _, stamp in stamps_of(part.samples)], np.uint32)
    failed, batches, rows = dict[int, Row](), list[pa.RecordBatch](), list[Row]()
    for index, row in enumerate(layout.rows(engine, part.samples)):
        if row.get("error"):
            failed[index] = row
            continue
        warnings += bool(row.get("warning"))
        rows.append(row)
        if len(rows) == _ROWS_AT_ONCE:
            batches.append(pa.RecordBatch.from_pylist(rows, schema))
            rows.clear()
    table = pa.Table.from_batches([*batches, pa.RecordBatch.from_pylist(rows, schema)])
    bad, unreadable = list(failed), None
    content = encode_part(
        table, Footer(np.delete(part.keys, bad), np.delete(stamps, bad), warnings)
    )
    if failed and "error" in schema.names:
        others = pa.Table.from_pylist(list(failed.values()), schema)
        unreadable = encode_part(others, Footer(part.keys[bad], stamps[bad], 0))
    errors = [row["error"] for row in failed.values()]
    files = map(_unopened_file, (part.samples[index] for index in failed), errors)
    work = len(part.keys), time.perf_counter() - began, socket.gethostname()
    return FinishedPart(part.name, content, unreadable, errors, *work, set(filter(None, files)))


def _unopened_file(sample: Sample, error: str) -> Location | None:
    fault = error.removeprefix(f"The image {printable(sample.name)} ")
    is_unopened = fault.startswith((MISSING, CANNOT_OPEN))
    return sample.image if is_unopened and isinstance(sample.image, Location) else None
