"""A model's labels as Parquet files, which hold their images and are a source."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import tee
from typing import Any

import numpy as np
import pyarrow as pa

from raytrain_ocr.data.images import printable
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.storage.scan import scan_sample
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.bulk.part_folder import open_part
from raytrain_ocr.inference.bulk.part_predictor import Layout, Row
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.inference.fetching import cut_pages
from raytrain_ocr.inference.pipeline import Pipeline
from raytrain_ocr.inference.prediction import ImageResult
from raytrain_ocr.labelling.readings import Reading
from raytrain_ocr.labelling.review import ReviewLine, describe_origin, write_crop

DOUBTFUL_BELOW = 0.9
# It has the keys of `ReviewLine.record`, but `image` is the content of the file.
SCHEMA = pa.schema(
    {
        "image": pa.large_binary(),
        "text": pa.string(),
        "confidence": pa.float64(),
        "labelled_by": pa.string(),
        "origin": pa.string(),
        "location": pa.string(),  # Of the image's own file, if it has one.
        "review": pa.string(),
        "fingerprint": pa.string(),
        "page": pa.string(),
        "probability": pa.float64(),
        "doubts": pa.list_(pa.int32()),
        "by_person": pa.string(),  # The source's own label. Files of earlier releases lack it.
    }
)


def label_rows(engine: Engine, samples: Iterable[Sample]) -> Iterator[Row]:
    """Yields a row for each sample. That of an unreadable one has only an `error`."""
    samples, to_scan = tee(samples)
    scanned, to_read = tee(scan_sample(line, keep_images=True) for line in cut_pages(to_scan))
    images = (Sample(r["name"], "", image=r.get("image"), fault=r.get("fault")) for r in to_read)
    results = Pipeline(engine, with_characters=engine.has_tokens)(images)
    for result, sample, row in zip(results, samples, scanned, strict=True):
        if result.error:
            yield {"error": result.error}
            continue
        line = ReviewLine("", result.text or "", row["fingerprint"], row["page"], engine.name)
        has_file = isinstance(sample.image, Location) and not sample.region
        yield line.record() | {
            "image": row["image"],
            "confidence": result.confidence,
            "origin": describe_origin(printable(sample.name), sample.line),
            "location": str(sample.image) if has_file else None,
            "probability": result.probability,
            "doubts": list(doubts_of(result)),
            "by_person": None if sample.labelled_by else sample.label or None,
            "warning": result.warning,
        }


LAYOUT = Layout("label", SCHEMA, label_rows)


def doubts_of(result: ImageResult) -> Iterator[int]:
    """Yields the positions in the text that the model is not sure of."""
    text, end = result.text or "", 0
    for piece in result.characters or ():
        start = text.index(piece.text, end)  # There may be a space between tokens.
        end = start + len(piece.text)
        if piece.confidence < DOUBTFUL_BELOW:
            yield from range(start, end)


class LabelTable:
    """The rows of several files, in order. Only a few of their images are in memory at once.

    Args:
        crops: The folder for the lines that have no file, such as those of a page or an LMDB.
    """

    def __init__(self, files: Sequence[Location], crops: Location) -> None:
        self._files, self._crops, self._written = files, crops, dict[int, Location]()
        hashes = (int(value, 16) for (value,) in self._values("fingerprint"))
        self.fingerprints = np.fromiter(hashes, np.uint64)

    def __len__(self) -> int:
        return len(self.fingerprints)

    def readings(self) -> Iterator[Reading]:
        values = self._values("text", "confidence", "probability")
        return (Reading(row, *reading) for row, reading in enumerate(values))

    def lines(self, rows: Iterable[int]) -> Iterator[tuple[int, ReviewLine, Row]]:
        """Yields each of these rows with its line and its record, in the order of the table."""
        for row, record in self._records(np.sort(np.fromiter(rows, np.int64))):
            fingerprint = int(record["fingerprint"], 16)
            if not (file := record["location"] or self._written.get(fingerprint)):
                file = self._written[fingerprint] = write_crop(
                    record["image"], fingerprint, self._crops
                )
            page = record["page"] and int(record["page"], 16)
            same = {key: record[key] for key in ("labelled_by", "origin", "doubts", "confidence")}
            yield row, ReviewLine(str(file), record["text"], fingerprint, page, **same), record

    def _values(self, *columns: str) -> Iterator[tuple[Any, ...]]:
        for file in self._files:
            table = open_part(file).read(columns)
            yield from zip(*(table[name].to_pylist() for name in columns), strict=True)

    def _records(self, rows: np.ndarray) -> Iterator[tuple[int, Row]]:
        """It reads only the row groups that hold these sorted rows."""
        start = 0
        for part in map(open_part, self._files):
            for group in range(part.num_row_groups):
                end = start + part.metadata.row_group(group).num_rows
                if len(inside := rows[slice(*rows.searchsorted([start, end]))]):
                    records = part.read_row_group(group).take(inside - start).to_pylist()
                    yield from zip(inside.tolist(), records, strict=True)
                start = end
