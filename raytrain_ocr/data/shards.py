"""The stored format of a pack: Arrow files, which workers memory-map, and a manifest."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from raytrain_ocr.errors import InputError
from raytrain_ocr.files.format_version import check_format
from raytrain_ocr.files.location import Location

FORMAT_VERSION = 3
MANIFEST = "shards.json"
FILES = r"\d+-\w+\.arrow|shards\.json"
SHARD_BYTES = 64 * 2**20

SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "line": pa.int64(),
        "label": pa.string(),
        "image": pa.large_binary(),  # The bytes of the image file, still encoded.
        "height": pa.int32(),  # 0 if the image is unreadable.
        "width": pa.int32(),
        "fingerprint": pa.uint64(),  # A hash of the pixels, which finds duplicate images.
        "fault": pa.string(),  # Why the image is unreadable, if it is.
        "page": pa.uint64(),  # A hash of the page's file, for a line that was cut from a page.
        "labelled_by": pa.string(),  # The model that made the label, if no person has checked it.
        "orientation": pa.string(),  # See `sample.Orientation`.
    }
)
_OPTIONAL = ("page", "labelled_by", "orientation")  # Older packs lack these columns.


@dataclass
class LeftOut:
    """The lines that a source marks as no samples. The manifest has these fields."""

    left_out: dict[str, list[str]] = field(default_factory=dict)  # Names, by `Sample.left_out`.
    illegible_images: list[int] = field(default_factory=list)  # Fingerprints, if a review has them.


def write_shards(
    batches: Iterable[pa.RecordBatch], folder: Location, source: str, skipped: LeftOut
) -> None:
    """Writes a pack. The manifest is written last, so a folder without one is unfinished.

    `skipped` is read after the last batch, so whatever makes the batches can fill it.
    """
    names: list[str] = []
    labels, pixels = hashlib.sha256(), hashlib.sha256()
    for table in _group_into_shards(batches):
        labels.update("".join(f"{label}\n" for label in table["label"].to_pylist()).encode())
        pixels.update(table["fingerprint"].to_numpy().tobytes())
        buffer = pa.BufferOutputStream()
        with pa.ipc.new_file(buffer, SCHEMA) as writer:
            writer.write_table(table)
        data = buffer.getvalue()
        # The name holds a hash of the content, so a node's cached copy can never be stale.
        names.append(f"{len(names):05d}-{hashlib.sha256(data).hexdigest()[:16]}.arrow")
        (folder / names[-1]).write(data)
    if not names:
        counts = "".join(
            f" Lines that are {why}: {len(v):,}." for why, v in skipped.left_out.items()
        )
        raise InputError(f"{source} holds no samples.{counts}")
    digest = hashlib.sha256(labels.digest() + pixels.digest()).hexdigest()
    manifest = {"format_version": FORMAT_VERSION, "digest": digest, "shards": names}
    (folder / MANIFEST).write(json.dumps(manifest | vars(skipped), indent=1).encode())


def read_manifest(folder: Location) -> dict[str, Any]:
    with _naming_damage(folder):
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read())
        check_format(manifest, FORMAT_VERSION, folder)
    return vars(LeftOut()) | manifest


def map_shards(folder: Location) -> pa.Table:
    """Returns all shards of a pack as one memory-mapped table. Remote ones are downloaded first."""
    with _naming_damage(folder):
        files = [(folder / name).fetch() for name in read_manifest(folder)["shards"]]
        table = pa.concat_tables(pa.ipc.open_file(pa.memory_map(str(f))).read_all() for f in files)
    for added in map(SCHEMA.field, _OPTIONAL):
        if added.name not in table.column_names:
            table = table.append_column(added, pa.nulls(len(table), added.type))
    return table


@contextmanager
def _naming_damage(folder: Location) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError, KeyError) as error:
        raise InputError(f"{folder} is damaged ({error}). Delete it, and pack it again.") from None


def _group_into_shards(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    pending, size = [], 0
    for batch in batches:
        pending.append(batch)
        size += batch.nbytes
        if size >= SHARD_BYTES:
            yield pa.Table.from_batches(pending).combine_chunks()
            pending, size = [], 0
    if pending:
        yield pa.Table.from_batches(pending).combine_chunks()
