"""Packed data: a folder of Arrow files that workers map into memory instead of loading."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import pyarrow as pa

from raytrain_ocr.data.images import UnreadableImage, decode
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

FORMAT_VERSION = 1
MANIFEST = "shards.json"
SHARD_BYTES = 128 * 2**20
MAX_LABEL_CHARACTERS = 10_000
MAX_FILE_BYTES = 128 * 2**20

SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "line": pa.int64(),
        "label": pa.string(),
        "image": pa.binary(),  # The file's own bytes.
        "height": pa.int32(),
        "width": pa.int32(),
        "fingerprint": pa.uint64(),  # Of the pixels, to find an image in both splits.
        "fault": pa.string(),  # Why the image is unreadable, if it is.
    }
)


def write_shards(samples: Iterable[Sample], folder: Location, source: str) -> None:
    """Decodes every image once to check it. The manifest comes last, and marks the pack whole."""
    names: list[str] = []
    digest = hashlib.sha256()
    for table in _tables(samples, source):
        for label, fingerprint in zip(table["label"], table["fingerprint"], strict=True):
            digest.update(f"{fingerprint.as_py()}\t{label.as_py()}\n".encode())
        buffer = pa.BufferOutputStream()
        with pa.ipc.new_file(buffer, SCHEMA) as writer:
            writer.write_table(table)
        data = buffer.getvalue().to_pybytes()
        # Named by content, so that a node's cached copy can never be stale.
        names.append(f"{len(names):05d}-{hashlib.sha256(data).hexdigest()[:16]}.arrow")
        (folder / names[-1]).write(data)
    if not names:
        raise InputError(f"{source} holds no samples.")
    manifest = {"format_version": FORMAT_VERSION, "digest": digest.hexdigest(), "shards": names}
    (folder / MANIFEST).write(json.dumps(manifest, indent=1).encode())


def read_manifest(folder: Location) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((folder / MANIFEST).read())
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was packed by a newer release. Upgrade raytrain-ocr.")
    return manifest


def map_shards(folder: Location) -> pa.Table:
    try:
        files = [(folder / name).fetch() for name in read_manifest(folder)["shards"]]
        return pa.concat_tables(pa.ipc.open_file(pa.memory_map(str(f))).read_all() for f in files)
    except (FileNotFoundError, ValueError) as error:
        raise InputError(f"{folder} is damaged ({error}). Delete it to pack it anew.") from None


def _tables(samples: Iterable[Sample], source: str) -> Iterator[pa.Table]:
    batches: list[pa.RecordBatch] = []
    remaining = iter(samples)
    with ThreadPoolExecutor() as threads:
        while chunk := list(islice(remaining, 512)):
            for sample in chunk:
                if len(sample.label) > MAX_LABEL_CHARACTERS:
                    raise InputError(
                        f"{source}, line {sample.line}: the label of {sample.name} is over the "
                        f"limit of {MAX_LABEL_CHARACTERS:,} characters."
                    )
            batches.append(pa.RecordBatch.from_pylist(list(threads.map(_row, chunk)), SCHEMA))
            if sum(batch.nbytes for batch in batches) >= SHARD_BYTES:
                yield pa.Table.from_batches(batches).combine_chunks()
                batches = []
    if batches:
        yield pa.Table.from_batches(batches).combine_chunks()


def _row(sample: Sample) -> dict[str, Any]:
    row = {"name": sample.name, "line": sample.line, "label": sample.label}
    try:
        data = read_image_file(sample.image) if isinstance(sample.image, Location) else sample.image
        pixels = decode(data, channels=1)
    except UnreadableImage as fault:
        return row | {"height": 0, "width": 0, "fingerprint": 0, "fault": str(fault)}
    fingerprint = int.from_bytes(hashlib.blake2b(pixels.tobytes(), digest_size=8).digest())
    height, width, _ = pixels.shape
    return row | {"image": data, "height": height, "width": width, "fingerprint": fingerprint}


def read_image_file(file: Location) -> bytes:
    try:
        info = file.info()
        if not info.is_file:
            raise UnreadableImage(f"is missing (tried {file})")
        if info.size > MAX_FILE_BYTES:
            raise UnreadableImage(f"is over the limit of {MAX_FILE_BYTES >> 20} MiB")
        return file.read()
    except OSError as error:
        raise UnreadableImage(f"cannot be opened ({error.strerror or error})") from None
