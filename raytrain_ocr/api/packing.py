"""Packs data into shards, for `data pack`."""

import os
from typing import NamedTuple

from raytrain_ocr.config import load_config
from raytrain_ocr.config.loading import ConfigLike
from raytrain_ocr.data import shards
from raytrain_ocr.data.memory import Data, as_place
from raytrain_ocr.data.splits import open_dataset, save_dataset
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import new_folder


class Packed(NamedTuple):
    samples: int
    unreadable: int


def pack_data(data: Data, out: str | os.PathLike[str], config: ConfigLike | None = None) -> Packed:
    """Packs labelled data into shards that any run can use directly.

    Args:
        data: A place in any format that training accepts, or rows in memory.
        out: The folder to create, on a disk or in S3.
        config: As for `train`. Its `data` section says how to read the data.

    Returns:
        The number of samples, and of those whose image is unreadable.
    """
    config, folder = load_config(config), Location.of(out)
    if isinstance(data, str | os.PathLike):
        readable = save_dataset(os.fspath(data), config, folder).readable
    else:
        with (
            new_folder(folder, shards.FILES),
            as_place(data, config.data) as path,
            open_dataset(path, config) as rows,
        ):
            rows.whole().save(folder)
            readable = rows.readable
    return Packed(len(readable), int((~readable).sum()))
