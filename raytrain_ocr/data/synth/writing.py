"""Writes synthetic lines out as files."""

import tempfile

from raytrain_ocr.config import Config
from raytrain_ocr.config.schema import SYNTHETIC
from raytrain_ocr.data.packing import cached_pack
from raytrain_ocr.data.splits import labels_to_imitate
from raytrain_ocr.data.synth import render_lines
from raytrain_ocr.data.text_files import read_corpus, read_dictionary
from raytrain_ocr.location import Location, require_empty


def write_lines(folder: Location, count: int, config: Config) -> Location:
    """The lines that `config` would train on. Returns the label list."""
    require_empty(folder)
    data, rows = config.data, []
    with tempfile.TemporaryDirectory() as scratch:
        real, val = (
            [cached_pack(s, data, Location.of(scratch), held) for s in some if s.path != SYNTHETIC]
            for some, held in ((data.train, False), (data.val or [], True))
        )
        texts = [*labels_to_imitate(real, val, config), *read_corpus(data)]
    tokens, direction = read_dictionary(data), config.model.direction
    for sample in render_lines(count, config.seed, data, tokens, texts, direction):
        assert isinstance(sample.image, bytes)
        (folder / sample.name).write(sample.image)
        rows.append(f"{sample.name}\t{sample.label}\n")
    (folder / "labels.txt").write("".join(rows).encode())
    return folder / "labels.txt"
