"""The labels of `label --cluster`: Parquet files that hold their images, and are a source."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import tee
from typing import Any

import numpy as np
import pyarrow as pa

from raytrain_ocr.data.images import printable
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.storage.corrections import read_decisions
from raytrain_ocr.data.storage.scan import scan_sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.bulk.part_folder import PartFolder, open_part
from raytrain_ocr.inference.bulk.part_predictor import Layout
from raytrain_ocr.inference.fetching import cut_pages
from raytrain_ocr.inference.pipeline import Pipeline
from raytrain_ocr.inference.reader import Reader
from raytrain_ocr.labelling.picking import pick
from raytrain_ocr.labelling.prelabel import CROPS, PAGE, least_sure, not_checked, write_page
from raytrain_ocr.labelling.readings import Reading, reading_of
from raytrain_ocr.labelling.review import ReviewLine, Rounds, decided_record
from raytrain_ocr.labelling.review_files import describe_origin, write_crop

PARTS = "labels"
_READING = ("text", "confidence", "probability", "doubts")
# It has the keys of `ReviewLine.record`, but `image` is the content of the file.
_SCHEMA = pa.schema(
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


def _rows(reader: Reader, samples: list[Sample]) -> Iterator[dict[str, Any]]:
    scanned, ahead = tee(scan_sample(line, keep_images=True) for line in cut_pages(samples))
    images = (Sample(r["name"], "", image=r.get("image"), fault=r.get("fault")) for r in ahead)
    results = Pipeline(reader.engine, reader.decoder, reader.engine.has_tokens)(images)
    for sample, row, result in zip(samples, scanned, results, strict=True):
        if result.error:
            yield {"error": result.error}
            continue
        reading = reading_of(0, result)
        line = ReviewLine("", reading.text, row["fingerprint"], row["page"], reader.checkpoint)
        has_file = isinstance(sample.image, Location) and not sample.region
        own = {
            "image": row["image"],
            "origin": describe_origin(printable(sample.name), sample.line),
            "location": str(sample.image) if has_file else None,
            "by_person": None if sample.labelled_by else sample.label or None,
            "warning": result.warning,
        }
        yield line.record() | reading._asdict() | own


LAYOUT = Layout("label", _SCHEMA, _rows)


def review_parts(reader: Reader, folder: PartFolder, source: str, count: int | None) -> int:
    """Writes the page of the least sure lines, or of `count` picks. Returns its number of lines."""
    files = folder.files()
    starts = np.cumsum([0, *(open_part(file).metadata.num_rows for file in files)])
    if not (total := int(starts[-1])):
        raise InputError(f"No image of {source} is readable.")
    readings = (Reading(row, *values) for row, values in enumerate(_values(files, _READING)))
    hashes = (int(value, 16) for (value,) in _values(files, ["fingerprint"]))
    images = np.fromiter(hashes, np.uint64, total)
    if count:
        is_new = np.zeros(total, bool)
        is_new[not_checked(reader, images)] = True
        shown = pick((reading for reading in readings if is_new[reading.row]), count)
    else:
        shown = least_sure(readings, total)

    records, lines = _records(files, starts, [reading.row for reading in shown]), []
    old_records = []
    for row, text, confidence, _, doubts in shown:
        record = records[row]
        image, fingerprint = record["image"], int(record["fingerprint"], 16)
        file = record["location"] or write_crop(image, fingerprint, folder.place / CROPS)
        page, model = record["page"] and int(record["page"], 16), record["labelled_by"]
        line = ReviewLine(
            str(file), text, fingerprint, page, model, record["origin"], doubts, None, confidence
        )
        lines.append((line.beside(record.get("by_person")), image))
        old_records.append(line.record())
    decisions = list(map(decided_record, read_decisions(reader.config.data).values()))
    rounds = Rounds(source, map(int, images), decisions, old_records)
    write_page(folder.place / PAGE, reader, rounds, lines, None if count else total)
    return len(lines)


def _values(files: list[Location], columns: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    for file in files:
        table = open_part(file).read(columns)
        yield from zip(*(table[name].to_pylist() for name in columns), strict=True)


def _records(files: list[Location], starts: np.ndarray, rows: list[int]) -> dict[int, Any]:
    """Returns the whole records of these rows. It reads only the row groups that hold them."""
    by_file, records = defaultdict[int, list[int]](list), dict[int, Any]()
    for row in rows:
        by_file[int(starts.searchsorted(row, "right")) - 1].append(row)
    for number, wanted in by_file.items():
        part, start = open_part(files[number]), int(starts[number])
        for group in range(part.num_row_groups):
            end = start + part.metadata.row_group(group).num_rows
            if inside := [row for row in wanted if start <= row < end]:
                found = part.read_row_group(group).take([row - start for row in inside])
                records.update(zip(inside, found.to_pylist(), strict=True))
            start = end
    return records
