"""Reads and decodes every image of a source once, on all cores, to check and measure it."""

import hashlib
from collections.abc import Iterator
from functools import partial
from itertools import chain, groupby, islice, takewhile
from typing import Any

import pyarrow as pa

from raytrain_ocr.data.cutting import by_page, cut_lines
from raytrain_ocr.data.images import UnreadableImage, decode, read_image_file
from raytrain_ocr.data.parallel import in_parallel
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.shards import SCHEMA
from raytrain_ocr.files.location import Location

# The target size of a chunk, in samples and in bytes. A worker stops at twice these bytes.
CHUNK = 500
CHUNK_BYTES = 4 * 2**20
_COPIED = ("name", "line", "label", "labelled_by", "page", "orientation")


def scan(samples: Iterator[Sample], keep_images: bool) -> Iterator[pa.RecordBatch]:
    """Yields the samples as record batches with the columns of `shards.SCHEMA`, in order."""
    for on_pages, group in groupby(samples, lambda sample: sample.region is not None):
        if on_pages:  # A page is one chunk, however many lines it has, so it is decoded once.
            yield from in_parallel(partial(_scan_page, keep_images=keep_images), by_page(group))
        else:
            yield from _scan_files(group, keep_images)


def _scan_page(lines: list[Sample], keep_images: bool) -> pa.RecordBatch:
    rows = [scan_sample(line, keep_images) for line in cut_lines(lines)]
    return pa.RecordBatch.from_pylist(rows, SCHEMA)


def _scan_files(samples: Iterator[Sample], keep_images: bool) -> Iterator[pa.RecordBatch]:
    """Scans samples that each have an image of their own.

    Asking for each file's size would cost a round trip on network storage. So a chunk's length is
    estimated from the files before it, and a worker returns the samples that did not fit.
    """
    work = partial(_scan_chunk, keep_images=keep_images)
    if not (first := _take_chunk(samples, CHUNK)):
        return
    batch, rest = work(first)
    yield batch
    samples = chain(rest, samples)
    chunks = iter(lambda: _take_chunk(samples, _chunk_size(batch)), [])
    for batch, rest in in_parallel(work, chunks):
        yield batch
        yield from _scan_files(iter(rest), keep_images)


def _chunk_size(batch: pa.RecordBatch) -> int:
    """Returns how many samples make a chunk, if they are as large as those of `batch`."""
    return min(CHUNK, 1 + int(CHUNK_BYTES * batch.num_rows / batch.nbytes))


def _take_chunk(samples: Iterator[Sample], limit: int) -> list[Sample]:
    chunk, num_bytes = [], 0
    for sample in islice(samples, limit):
        chunk.append(sample)
        num_bytes += len(sample.image) if isinstance(sample.image, bytes) else 0
        if num_bytes >= CHUNK_BYTES:
            break
    return chunk


def _scan_chunk(samples: list[Sample], keep_images: bool) -> tuple[pa.RecordBatch, list[Sample]]:
    """Returns the rows of the samples that fit, which are at least one, and the other samples."""
    num_bytes = 0

    def row_if_it_fits(sample: Sample) -> dict[str, Any]:
        nonlocal num_bytes
        if num_bytes >= 2 * CHUNK_BYTES and sample is not samples[0]:
            return {}
        row = scan_sample(sample, keep_images)
        num_bytes += len(row.get("image") or b"")
        return row

    map_in_place = first.map if isinstance(first := samples[0].image, Location) else map
    rows = list(takewhile(bool, map_in_place(row_if_it_fits, samples)))
    return pa.RecordBatch.from_pylist(rows, SCHEMA), samples[len(rows) :]


def scan_sample(sample: Sample, keep_images: bool) -> dict[str, Any]:
    """Returns the sample's values for the columns of `shards.SCHEMA`. It leaves out null ones."""
    row = {key: getattr(sample, key) for key in _COPIED}
    try:
        if sample.fault:
            raise UnreadableImage(sample.fault)
        data = read_image_file(sample.image) if isinstance(sample.image, Location) else sample.image
        pixels = decode(data or b"", channels=1)
    except UnreadableImage as error:
        return row | {"height": 0, "width": 0, "fingerprint": 0, "fault": str(error)}
    fingerprint = int.from_bytes(hashlib.blake2b(pixels.tobytes(), digest_size=8).digest())
    height, width, _ = pixels.shape
    image = data if keep_images else None
    return row | {"image": image, "height": height, "width": width, "fingerprint": fingerprint}
