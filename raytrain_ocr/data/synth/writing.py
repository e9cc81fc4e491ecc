"""The command `data synth`: writes synthetic lines as image files with a label list."""

import os
import tempfile

from raytrain_ocr.config import Config, load_config
from raytrain_ocr.config.loading import ConfigLike
from raytrain_ocr.config.schema import SYNTHETIC
from raytrain_ocr.data.hold_out import HoldOut
from raytrain_ocr.data.storage.packing import cached_pack
from raytrain_ocr.data.synth.source import SyntheticSource
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import new_folder
from raytrain_ocr.runtime.progress import track


def synth_data(
    out: str | os.PathLike[str], config: ConfigLike | None = None, count: int = 1000
) -> str:
    """Writes synthetic images of text lines, and a `labels.txt` that lists them.

    Args:
        out: A new folder.
        config: The lines are of the kind that it would train on.
        count: The number of images.

    Returns:
        The path of the label list.
    """
    if count < 1:
        raise InputError(f"count must be at least 1, and is {count}.")
    folder, config, rows = Location.of(out), load_config(config), []
    with new_folder(folder, r"images/\d+\.jpg|labels\.txt"):
        for sample in track(_as_in_training(config).render(count, config.seed), "Writing", count):
            assert isinstance(sample.image, bytes)
            (folder / sample.name).write(sample.image)
            rows.append(f"{sample.name}\t{sample.label}\n")
        (folder / "labels.txt").write("".join(rows).encode())
    return str(folder / "labels.txt")


def _as_in_training(config: Config) -> SyntheticSource:
    """Packs the real sources for a moment, to get their labels."""
    data = config.data
    with tempfile.TemporaryDirectory() as scratch:
        cache = Location.of(scratch)
        train = [cached_pack(s, data, cache) for s in data.train if s.path != SYNTHETIC]
        val = [cached_pack(s, data, cache) for s in data.val or () if s.path != SYNTHETIC]
        return SyntheticSource.read(config, train).with_labels(train, val, HoldOut(data.hold_out))
