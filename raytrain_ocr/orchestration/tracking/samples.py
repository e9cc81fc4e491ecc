"""A picture of what a checkpoint reads in a few validation images."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from raytrain_ocr.checkpoint import Checkpoint
from raytrain_ocr.data.images import Pixels, decode
from raytrain_ocr.data.preview import contact_sheet
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.data.storage import shards
from raytrain_ocr.data.storage.packing import Pack
from raytrain_ocr.inference.reader import Reader
from raytrain_ocr.location import Location

FILE = "predictions.png"
COUNT = 16
_LARGEST = (560, 64)


def stored_sheet(
    checkpoint: Location, digest: str, train: list[Location], val: list[Location]
) -> bytes | None:
    """It is kept in the run's folder, since the packs may be gone when MLflow is rebuilt."""
    file = checkpoint.parent.parent / FILE
    with suppress(OSError):
        if Image.open(io.BytesIO(stored := file.read())).info.get("checkpoint") == digest:
            return stored
    if not all((pack / shards.MANIFEST).exists() for pack in train + val):
        return None
    sheet = sample_sheet(str(checkpoint), list(map(str, train)), list(map(str, val)))
    content, notes = io.BytesIO(), PngInfo()
    notes.add_text("checkpoint", digest)
    sheet.save(content, "PNG", pnginfo=notes)
    with suppress(OSError):  # `ui` may have no right to write here.
        file.write(content.getvalue())
    return content.getvalue()


def sample_sheet(checkpoint: str, train: list[str], val: list[str]) -> Image.Image:
    """`train` and `val` are folders of packs. Trials that share them show the same images."""
    train_packs, val_packs = ([Pack(f, Location.of(f)) for f in split] for split in (train, val))
    vocab = Checkpoint.find(checkpoint).vocab
    dataset, rows = PackedData(train_packs, val_packs, vocab).open()[1]
    rows = np.random.default_rng(0).permutation(rows[dataset.readable[rows]])[:COUNT]
    files = [dataset.value("image", row) for row in rows]
    # The cards are the workers'.
    predictions = Reader(checkpoint, ["cluster.device=cpu"]).read(files)
    tiles = []
    for row, file, found in zip(rows, files, predictions, strict=True):
        truth = dataset.value("label", row)
        right = vocab.split(truth) == vocab.split(found.text)
        caption = f"✓ {found.text}" if right else f"✗ {found.text[:44]}  ≠  {truth[:44]}"
        tiles.append((_shrunk(file), caption))
    return contact_sheet(tiles)


def _shrunk(file: bytes) -> Pixels:
    image = Image.fromarray(decode(file, channels=3))
    image.thumbnail(_LARGEST)
    return np.asarray(image)
