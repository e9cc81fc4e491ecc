"""Writes synthetic lines as image files with a label list, for `data synth`."""

import tempfile

from raytrain_ocr.config import Config
from raytrain_ocr.config.schema import SYNTHETIC
from raytrain_ocr.data.hold_out import HoldOut
from raytrain_ocr.data.layout import find_layout, with_layout
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import SyntheticTextSpec, cached_pack
from raytrain_ocr.data.synth import render_lines
from raytrain_ocr.data.synthetic_spec import add_training_labels, synthetic_spec_for
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import new_folder


def write_lines(folder: Location, count: int, config: Config) -> Location:
    """Writes `count` lines of the kind that `config` would train on. Returns the label list."""
    with new_folder(folder, r"images/\d+\.jpg|labels\.txt"):
        spec, rows = _training_spec(config), []
        for sample in render_lines(
            count, config.seed, config.data, spec.dictionary, spec.texts, spec.vocab
        ):
            assert isinstance(sample.image, bytes)
            (folder / sample.name).write(sample.image)
            rows.append(f"{sample.name}\t{sample.label}\n")
        (folder / "labels.txt").write("".join(rows).encode())
    return folder / "labels.txt"


def _training_spec(config: Config) -> SyntheticTextSpec:
    """Returns the spec that training would use. It packs the real sources to get their labels."""
    data = config.data
    with tempfile.TemporaryDirectory() as scratch:
        cache = Location.of(scratch)
        train = [cached_pack(s, data, cache) for s in data.train if s.path != SYNTHETIC]
        val = [cached_pack(s, data, cache) for s in data.val or () if s.path != SYNTHETIC]
        if train:
            config = with_layout(config, find_layout(Dataset(train), [], config.model.tokenizer))
        spec = synthetic_spec_for(SYNTHETIC, config)
        return add_training_labels(spec, train, val, config, HoldOut(data.hold_out))
