"""Takes data from memory: pairs of image and text, or a pandas, Arrow or Hugging Face table.

The rows become a pack, which every command can read. A table is known by its methods, so neither
pandas nor `datasets` is imported.
"""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from PIL import Image

from raytrain_ocr.config.schema import DataConfig
from raytrain_ocr.data import images, shards
from raytrain_ocr.data.formats.labels import clean_samples
from raytrain_ocr.data.formats.pages.box_table import reject_boxes
from raytrain_ocr.data.formats.predictions import labelled_by
from raytrain_ocr.data.formats.reviews import with_review
from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.storage.packing import write_pack
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

Data: TypeAlias = str | os.PathLike[str] | Iterable[Any] | pa.Table  # A place, or rows.

_BATCH_ROWS = 64
_EXPECTED = "Give pairs of (image, text), or a pandas, Arrow or Hugging Face table."


@contextmanager
def as_place(
    given: Data,
    data: DataConfig,
    name: str = "rows",
    labelled: bool = True,
    folder: Location | None = None,
) -> Iterator[str]:
    """Yields a path as it is, and for rows the path of a pack that holds them.

    Args:
        given: A path, or what `read_rows` takes.
        data: Gives the `columns` of a table, and the `root` of relative paths.
        name: What messages call the rows.
        labelled: Whether the rows must have texts.
        folder: Where the pack is kept, under a name that only these rows get. Without it, the pack
            is deleted when the block ends.
    """
    if isinstance(given, str | os.PathLike):
        yield os.fspath(given)
        return
    with tempfile.TemporaryDirectory() as scratch:
        pack = Location.of(scratch) / name
        write_pack(read_rows(given, data, name, labelled), pack, name, data)
        manifest = shards.read_manifest(pack) | {"name": name}  # Messages show it, not the path.
        (pack / shards.MANIFEST).write(content := json.dumps(manifest, indent=1).encode())
        if folder is None:
            yield str(pack)
            return
        # The manifest names each shard by a hash of its content.
        kept = folder / f"{name}-{hashlib.sha256(content).hexdigest()[:16]}"
        if not (kept / shards.MANIFEST).exists():
            for file in (*manifest["shards"], shards.MANIFEST):
                (kept / file).write((pack / file).read())
    yield str(kept)


def read_rows(
    rows: Data, data: DataConfig, name: str = "rows", labelled: bool = True
) -> Iterator[Sample]:
    """Yields a sample for each row, in one pass. A row with an unusable image has a `fault`.

    Args:
        rows: Pairs of (image, text), dicts, or a table. An image is a path, the bytes of a file, a
            Pillow image or a uint8 array. Unless `labelled`, a row may be an image alone.
    """
    source = Source(
        Location(name), data.format, Location.of(data.root or "."), columns=data.columns
    )
    columns_of = cache(partial(_columns, source, labelled))

    def text_in(where: str, cell: Any) -> Any:
        if labelled and _is_missing(cell):
            raise InputError(
                f"{name}, {where}: its text is {cell}. Drop such rows. pandas also reads a text "
                "such as NA in this way, unless you give it keep_default_na=False."
            )
        return cell

    def to_sample(index: int, row: Any) -> Sample:
        where = f"row {index}"
        if isinstance(row, Mapping) and not _is_stored_image(row):
            image, label = columns_of(tuple(row))
            sample = _sample(source, where, row[image], text_in(where, row.get(label)))
            sample = replace(sample, labelled_by=labelled_by(row, str(label)))
            return with_review(source, row, sample, where)
        if isinstance(row, tuple | list) and len(row) == 2:
            return _sample(source, where, row[0], text_in(where, row[1]))
        if labelled:
            raise InputError(f"{name}, {where}: {row!r:.60} is no pair. {_EXPECTED}")
        return _sample(source, where, row, "")

    return clean_samples((to_sample(*row) for row in enumerate(_each_row(rows, name))), source)


def _each_row(rows: Any, name: str) -> Iterable[Any]:
    """Returns the rows of a table as dicts, and other rows as they are."""
    if isinstance(rows, Mapping):  # A `DatasetDict` is one too.
        raise InputError(
            f"{name} is a {type(rows).__name__} with the keys {list(rows)[:6]}. If they are "
            f"splits, choose one. {_EXPECTED}"
        )
    if hasattr(rows, "itertuples"):  # Arrow cannot convert pandas's columns of images.
        if rows.columns.has_duplicates:
            raise InputError(
                f"{name} has two columns of one name, among {list(rows.columns)[:12]}."
            )
        return (dict(zip(rows.columns, row[1:], strict=True)) for row in rows.itertuples(name=None))
    if hasattr(rows, "with_format"):
        if getattr(rows, "format", {}).get("type") == "custom":  # It has the user's transform.
            return iter(rows)
        # As Arrow, `datasets` gives each image's file, and does not decode it.
        return _rows_of_batches(rows.with_format("arrow").iter(_BATCH_ROWS))
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return _rows_of_batches([rows])
    if isinstance(rows, pa.Array | pa.ChunkedArray):
        return (cell.as_py() for cell in rows)
    if isinstance(rows, np.ndarray) and rows.dtype.kind in "OU":  # Such as `DataFrame.values`.
        return list(rows.tolist())
    is_one_image = isinstance(rows, bytes) or (isinstance(rows, np.ndarray) and rows.ndim != 4)
    if is_one_image or not (isinstance(rows, Iterable) or hasattr(rows, "__len__")):
        raise InputError(f"{name} is one {type(rows).__name__} object, and not rows. {_EXPECTED}")
    # PyTorch's datasets have only a length and an index.
    return rows if isinstance(rows, Iterable) else map(rows.__getitem__, range(len(rows)))


def _rows_of_batches(batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            yield from batch.slice(start, _BATCH_ROWS).to_pylist()


def _columns(source: Source, labelled: bool, keys: tuple[Any, ...]) -> tuple[Any, Any]:
    """Returns the keys of the image and the text. Without a text, the second is None."""
    by_name = {str(key): key for key in keys}  # pandas numbers the columns that have no names.
    names = list(by_name)
    if source.format != "table":
        reject_boxes(source, names, "table")
    found = list(filter(source.is_image_column, names))
    if not labelled and len(found) == 1 and not any(map(source.is_label_column, names)):
        return by_name[found[0]], None
    image, label = source.require_columns(names)
    return by_name[image], by_name[label]


def _sample(source: Source, where: str, image: Any, label: Any) -> Sample:
    if not (isinstance(label, str) or _is_missing(label)):
        is_image = isinstance(label, Image.Image | np.ndarray | os.PathLike | bytes)
        advice = "The image comes first" if is_image else "As a number, a label such as 007 is lost"
        raise InputError(
            f"{source.place}, {where}: its text is of the type {type(label).__name__}, and must be "
            f"a str. {advice}."
        )
    sample = Sample(where, label if isinstance(label, str) else "")
    if _is_stored_image(image):
        sample = replace(sample, name=image["path"] or where)
        image = image["bytes"] or image["path"]
    try:
        if not isinstance(image, str | os.PathLike):
            return replace(sample, image=_file_of(image))
        sample = replace(sample, name=os.fspath(image))
        file = _located(source, sample.name)
        if file.name.lower().endswith(".npy"):
            return replace(sample, image=_file_of(images.from_npy(images.read_image_file(file))))
        return replace(sample, image=file)
    except images.UnreadableImage as error:
        return replace(sample, image=b"", fault=str(error))


def _located(source: Source, path: str) -> Location:
    assert source.root
    return Location.of(path) if "://" in path else source.root / os.path.expanduser(path)


def _file_of(image: Any) -> bytes:
    """Returns an image file with the pixels that `Reader.read` would see."""
    if isinstance(image, bytes):
        return image
    if isinstance(image, np.ndarray):
        image = images.from_array(image)
    if _is_missing(image):
        raise images.UnreadableImage(images.MISSING)
    if not isinstance(image, Image.Image):
        raise images.UnreadableImage(
            f"is of the type {type(image).__name__}. Give a path, bytes, a Pillow image or an array"
        )
    with images.naming_damage():  # Pillow reads an image's file only now.
        return images.encode(images.to_pixels(image, 3))


def _is_stored_image(value: Any) -> bool:
    """Returns whether this is the struct in which Hugging Face stores an image."""
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def _is_missing(value: Any) -> bool:
    """Returns whether this is an empty cell, for which pandas has NaN and a value of its own."""
    is_nan = isinstance(value, float | np.floating) and np.isnan(value)
    return bool(is_nan or value is None or value is getattr(sys.modules.get("pandas"), "NA", None))
