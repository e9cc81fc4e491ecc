"""Reads and decodes every image of a source once, on all cores."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa

from raytrain_ocr.data.images import UnreadableImage, decode, read_image_file
from raytrain_ocr.data.parallel import in_parallel
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.shards import SCHEMA
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

MAX_LABEL_CHARACTERS = 10_000
CHUNK = 500
S3_THREADS = 16


def scan(samples: Iterator[Sample], source: str, keep_images: bool) -> Iterator[pa.RecordBatch]:
    """Rows for shards, in order."""
    checked = (_checked(sample, source) for sample in samples)
    chunks = iter(lambda: list(islice(checked, CHUNK)), [])
    return in_parallel(partial(_rows, keep_images=keep_images), chunks)


def _checked(sample: Sample, source: str) -> Sample:
    problem = None
    if len(sample.label) > MAX_LABEL_CHARACTERS:
        problem = f"has a label over the limit of {MAX_LABEL_CHARACTERS:,} characters"
    try:
        (sample.name + sample.label).encode()
    except UnicodeError:
        problem = "has a name or label that is not valid Unicode"
    if problem:
        line = f", line {sample.line}" if sample.line else ""
        raise InputError(f"{source}{line}: {sample.name[:200]!r} {problem}.")
    return sample


def _rows(samples: list[Sample], keep_images: bool) -> pa.RecordBatch:
    if isinstance(samples[0].image, Location) and samples[0].image.remote:
        with ThreadPoolExecutor(S3_THREADS) as threads:
            rows = list(threads.map(_row, samples))
    else:
        rows = list(map(_row, samples))
    return pa.RecordBatch.from_pylist(
        rows if keep_images else [r | {"image": None} for r in rows], SCHEMA
    )


def _row(sample: Sample) -> dict[str, Any]:
    row = {"name": sample.name, "line": sample.line, "label": sample.label}
    try:
        data = read_image_file(sample.image) if isinstance(sample.image, Location) else sample.image
        pixels = decode(data or b"", channels=1)
    except UnreadableImage as fault:
        return row | {"height": 0, "width": 0, "fingerprint": 0, "fault": str(fault)}
    fingerprint = int.from_bytes(hashlib.blake2b(pixels.tobytes(), digest_size=8).digest())
    height, width, _ = pixels.shape
    return row | {"image": data, "height": height, "width": width, "fingerprint": fingerprint}
