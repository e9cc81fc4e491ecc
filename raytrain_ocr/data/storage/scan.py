"""Reads and decodes every image of a source once, on all cores."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice, takewhile
from typing import Any

import pyarrow as pa

from raytrain_ocr.data.images import UnreadableImage, decode, read_image_file
from raytrain_ocr.data.parallel import in_parallel
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.storage.shards import SCHEMA
from raytrain_ocr.location import Location

# A chunk aims at these, and is cut short at twice the bytes.
CHUNK = 500
CHUNK_BYTES = 4 * 2**20
S3_THREADS = 16


def scan(samples: Iterator[Sample], source: str, keep_images: bool) -> Iterator[pa.RecordBatch]:
    """Rows for shards, in order.

    Asking for each file's size would cost a round trip on network storage. So a chunk is sized by
    the files before it, and a worker hands back the samples that turn out not to fit.
    """
    work = partial(_rows, keep_images=keep_images)
    if not (first := _take(samples, CHUNK)):
        return
    batch, rest = work(first)
    yield batch
    samples = chain(rest, samples)
    chunks = iter(lambda: _take(samples, _fitting(batch)), [])
    for batch, rest in in_parallel(work, chunks):
        yield batch
        yield from scan(iter(rest), source, keep_images)


def _fitting(batch: pa.RecordBatch) -> int:
    """How many samples like these make a chunk."""
    return min(CHUNK, 1 + int(CHUNK_BYTES * batch.num_rows / batch.nbytes))


def _take(samples: Iterator[Sample], most: int) -> list[Sample]:
    chunk, held = [], 0
    for sample in islice(samples, most):
        chunk.append(sample)
        held += len(sample.image) if isinstance(sample.image, bytes) else 0
        if held >= CHUNK_BYTES:
            break
    return chunk


def _rows(samples: list[Sample], keep_images: bool) -> tuple[pa.RecordBatch, list[Sample]]:
    """The rows of the first samples, at least one, and the samples that did not fit."""
    held = 0

    def row_if_it_fits(sample: Sample) -> dict[str, Any]:
        nonlocal held
        if held >= 2 * CHUNK_BYTES and sample is not samples[0]:
            return {}
        row = _row(sample) if keep_images else _row(sample) | {"image": None}
        held += len(row.get("image") or b"")
        return row

    if isinstance(samples[0].image, Location) and samples[0].image.remote:
        with ThreadPoolExecutor(S3_THREADS) as threads:
            rows = list(takewhile(bool, threads.map(row_if_it_fits, samples)))
    else:
        rows = list(takewhile(bool, map(row_if_it_fits, samples)))
    return pa.RecordBatch.from_pylist(rows, SCHEMA), samples[len(rows) :]


def _row(sample: Sample) -> dict[str, Any]:
    row = {"name": sample.name, "line": sample.line, "label": sample.label}
    try:
        if sample.fault:
            raise UnreadableImage(sample.fault)
        data = read_image_file(sample.image) if isinstance(sample.image, Location) else sample.image
        pixels = decode(data or b"", channels=1)
    except UnreadableImage as fault:
        return row | {"height": 0, "width": 0, "fingerprint": 0, "fault": str(fault)}
    fingerprint = int.from_bytes(hashlib.blake2b(pixels.tobytes(), digest_size=8).digest())
    height, width, _ = pixels.shape
    return row | {"image": data, "height": height, "width": width, "fingerprint": fingerprint}
