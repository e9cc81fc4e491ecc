"""Reads the formats that contain the images themselves: Parquet and LMDB."""

import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import lmdb
import pyarrow as pa
import pyarrow.parquet as pq

from raytrain_ocr.data.formats.folder_files import files_below
from raytrain_ocr.data.formats.predictions import A_MODEL, labelled_by
from raytrain_ocr.data.formats.reviews import MARKS, with_review
from raytrain_ocr.data.formats.source import Source, split_in
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

_SUFFIXES = {"parquet": ".parquet", "lmdb": "data.mdb"}
_READ_BYTES = 8 * 2**20


def container_files(source: Source) -> list[Location]:
    """Returns the source's Parquet or LMDB files, including those in subfolders.

    For any other format, the list is empty.
    """
    if source.format not in _SUFFIXES:
        return []
    return _files_ending(source, _SUFFIXES[source.format])


def _files_ending(source: Source, suffix: str) -> list[Location]:
    if not source.place.is_folder():
        return [source.place]
    names = [name for name in files_below(source.place) if name.endswith(suffix)]
    splits = sorted(set(filter(None, map(split_in, names))))
    if len(splits) > 1:
        raise InputError(f"{source.place} holds {' and '.join(splits)} data. Give one of them.")
    return [source.place / name for name in names]


def read_parquet(source: Source) -> Iterator[Sample]:
    """Reads Parquet files that have a column of image bytes and a column of text."""
    for file in container_files(source):
        with _opened(file) as table:
            yield from _parquet_rows(source, file, table)


def read_predicted_parquet(source: Source) -> Iterator[Sample]:
    """Reads the table of `predict --out`, which has the paths of the images."""
    for file in _files_ending(source, ".parquet"):
        model = _model_of(file.parent)
        with _opened(file) as table:
            marks = {"confidence", "labelled_by"}.intersection(table.schema_arrow.names)
            batches = table.iter_batches(columns=["image", "location", "text", *marks])
            for row in (row for batch in batches for row in batch.to_pylist()):
                name, path = row["image"] or "", row["location"] or ""
                sample = Sample(
                    path, row["text"] or "", labelled_by=labelled_by(row, "text", model)
                )
                if not path or posixpath.basename(path) != re.split(r"[/\\]", name)[-1]:
                    # The path is that of a whole page, if there is one.
                    sample = replace(sample, name=name, fault="has no file of its own")
                yield sample


def parquet_schema(source: Source) -> pa.Schema:
    """Returns the schema of the source's first Parquet file."""
    with _opened(_files_ending(source, ".parquet")[0]) as table:
        return table.schema_arrow


def is_predicted(schema: pa.Schema) -> bool:
    has_names = {"image", "location", "text"} <= set(schema.names)
    return has_names and schema.field("image").type in (pa.string(), pa.large_string())


def _model_of(folder: Location) -> str:
    """Returns the model that `inference/part_folder.py` has recorded in a job's folder."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((folder / "_job" / "settings.json").read())["model"])
    return A_MODEL


@contextmanager
def _opened(file: Location) -> Iterator[pq.ParquetFile]:
    filesystem, path = file.filesystem
    try:
        # Without a buffer size, Arrow reads a whole row group into memory at once.
        yield pq.ParquetFile(path, filesystem=filesystem, buffer_size=_READ_BYTES, pre_buffer=False)
    except (pa.ArrowInvalid, OSError, UnicodeError) as error:
        raise InputError(f"{file} is not a whole Parquet file: {error}") from None


def _parquet_rows(source: Source, file: Location, table: pq.ParquetFile) -> Iterator[Sample]:
    image, label = source.require_columns(table.schema_arrow.names)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    row_bytes = max((group.total_byte_size // (group.num_rows or 1) for group in groups), default=0)
    marks = {*MARKS, "confidence"}.intersection(table.schema_arrow.names) - {image, label}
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
        sample = Sample(name, text or "", image=content or b"", labelled_by=labelled_by(row, label))
        yield with_review(source, row, sample, name)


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
