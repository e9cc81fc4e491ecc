"""Reads the formats that contain the images themselves: Parquet and LMDB."""

import re
from collections.abc import Iterator

import lmdb
import pyarrow as pa
import pyarrow.parquet as pq

from raytrain_ocr.data.formats.listing import files_below
from raytrain_ocr.data.formats.reviews import MARKS, with_review
from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

_SUFFIXES = {"parquet": ".parquet", "lmdb": "data.mdb"}
_READ_BYTES = 8 * 2**20


def container_files(source: Source) -> list[Location]:
    """Returns the source's Parquet or LMDB files, including those in subfolders.

    For any other format, the list is empty.
    """
    if source.format not in _SUFFIXES:
        return []
    if not source.place.is_folder():
        return [source.place]
    names = [name for name in files_below(source.place) if name.endswith(_SUFFIXES[source.format])]
    # Only the first such word in a path counts, so `train/real/COCO/val` is training data.
    words = (re.search(r"(?<![a-z])(train|val|test)", name.lower()) for name in names)
    splits = sorted({word[1] for word in words if word})
    if len(splits) > 1:
        raise InputError(f"{source.place} holds {' and '.join(splits)} data. Give one of them.")
    return [source.place / name for name in names]


def read_parquet(source: Source) -> Iterator[Sample]:
    """Reads Parquet files that have a column of image bytes and a column of text."""
    for file in container_files(source):
        try:
            yield from _parquet_rows(source, file)
        except (pa.ArrowInvalid, OSError, UnicodeError) as error:
            raise InputError(f"{file} is not a whole Parquet file: {error}") from None


def _parquet_rows(source: Source, file: Location) -> Iterator[Sample]:
    filesystem, path = file.filesystem
    # Without a buffer size, Arrow reads a whole row group into memory at once.
    table = pq.ParquetFile(path, filesystem=filesystem, buffer_size=_READ_BYTES, pre_buffer=False)
    image, label = source.require_columns(table.schema_arrow.names)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    row_bytes = max((group.total_byte_size // (group.num_rows or 1) for group in groups), default=0)
    marks = MARKS if set(MARKS) <= set(table.schema_arrow.names) else ()
    batches = table.iter_batches(
        min(256, 1 + _READ_BYTES // (row_bytes or 1)), columns=[image, label, *marks]
    )
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, start=1):
        name, content, text = f"{file.name}, row {number}", row[image], row[label]
        if not isinstance(text, str | None):
            raise InputError(
                f"{file}: the column {label!r} holds {type(text).__name__} values, in which a "
                "label such as 007 is lost. Store it as text."
            )
        if isinstance(content, dict):  # Hugging Face stores an image as a struct.
            content = content.get("bytes") or content.get("path")
        if not isinstance(content, bytes | None):
            raise InputError(f"{file}: the column {image!r} holds no image bytes. Save it as CSV.")
        yield with_review(source, row, Sample(name, text or "", image=content or b""), name)


def read_lmdb(source: Source) -> Iterator[Sample]:
    """Reads LMDB databases with the keys `num-samples`, `image-%09d` and `label-%09d`."""
    if source.place.remote:
        raise InputError(f"{source.place}: an LMDB must be on a disk. `data pack` it onto S3.")
    for file in container_files(source):
        try:
            with lmdb.open(str(file), subdir=False, readonly=True, lock=False) as database:
                yield from _lmdb_records(source, file, database)
        except lmdb.Error as error:
            raise InputError(f"{file} is empty, half written or no LMDB ({error}).") from None


def _lmdb_records(source: Source, file: Location, database: lmdb.Environment) -> Iterator[Sample]:
    # Reading a mapped page beyond the end of the file would crash the process.
    if file.info().size < (database.info()["last_pgno"] + 1) * database.stat()["psize"]:
        raise InputError(f"{file} is cut short. Copy it again.")
    with database.begin() as records:
        stated = records.get(b"num-samples", b"").strip()
        if not stated.isdigit() or not int(stated):
            raise InputError(f"{file} is empty or half written: it has no count in `num-samples`.")
        first = 0 if records.get(b"image-000000000") is not None else 1
        end = first + int(stated)
        if records.get(b"image-%09d" % end) is not None:
            raise InputError(f"{file} holds more records than the {int(stated):,} it counts.")
        for number in range(first, end):
            image, label = (records.get(b"%s-%09d" % (k, number)) for k in (b"image", b"label"))
            if image is None or label is None:
                raise InputError(
                    f"{file} counts {int(stated):,} records, but lacks number {number}."
                )
            try:
                text = label.decode(source.encoding)
            except UnicodeError:
                raise InputError(
                    f"{file}: label {number} is not {source.encoding} text. Set data.encoding."
                ) from None
            yield Sample(f"{file.parent.name}/image-{number:09d}", text, image=image)
