"""Writes synthetic lines out as files."""

import tempfile

from raytrain_ocr.config import Config
from raytrain_ocr.config.schema import SYNTHETIC
from raytrain_ocr.data.layout import find_layout, with_layout
from raytrain_ocr.data.splits import imitating, likeness_for
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import SyntheticTextSpec, cached_pack
from raytrain_ocr.data.synth import render_lines
from raytrain_ocr.location import Location
from raytrain_ocr.outputs import new_folder


def write_lines(folder: Location, count: int, config: Config) -> Location:
    """The lines that `config` would train on. Returns the label list."""
    with new_folder(folder, r"images/\d+\.jpg|labels\.txt"):
        like, rows = _likeness(config), []
        for sample in render_lines(
            count, config.seed, config.data, like.dictionary, like.texts, like.vocab
        ):
            assert isinstance(sample.image, bytes)
            (folder / sample.name).write(sample.image)
            rows.append(f"{sample.name}\t{sample.label}\n")
        (folder / "labels.txt").write("".join(rows).encode())
    return folder / "labels.txt"


def _likeness(config: Config) -> SyntheticTextSpec:
    data = config.data
    with tempfile.TemporaryDirectory() as scratch:
        real, val = (
            [cached_pack(s, data, Location.of(scratch), held) for s in some if s.path != SYNTHETIC]
            for some, held in ((data.train, False), (data.val or [], True))
        )
        if real:
            config = with_layout(config, find_layout(Dataset(real), [], config.model.tokenizer))
        return imitating(likeness_for(SYNTHETIC, config), real, val, config)
