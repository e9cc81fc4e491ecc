"""Draws a checkpoint's predictions on a few validation images, as one PNG."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from raytrain_ocr.data import shards
from raytrain_ocr.data.hold_out import HoldOut
from raytrain_ocr.data.images import Pixels, decode
from raytrain_ocr.data.preview import Tile, contact_sheet
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.data.storage.packing import Pack
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking.events import SamplesEvent
from raytrain_ocr.orchestration.tracking.store.artifacts import digest_of
from raytrain_ocr.reader import Reader
from raytrain_ocr.runs.caches import PACKS
from raytrain_ocr.runs.checkpoint import Checkpoint
from raytrain_ocr.templates import shrink
from raytrain_ocr.text.metrics import score_sample

FILE = "predictions.png"
COUNT = 16
_MAX_SIZE = (560, 64)  # The width and height of a tile.


def load_or_draw_sheet(event: SamplesEvent, storage: Location) -> bytes | None:
    """Returns the PNG for the event's checkpoint, or None if it cannot be drawn.

    The PNG is kept in the run's folder, because the packs may be gone when MLflow is rebuilt.
    """
    digest = digest_of(checkpoint := Location.of(event.checkpoint))
    file = checkpoint.parent.parent / FILE
    with suppress(OSError):
        if Image.open(io.BytesIO(stored := file.read())).info.get("checkpoint") == digest:
            return stored
    train, val = ([_pack(name, storage) for name in split] for split in (event.train, event.val))
    if not all((pack.folder / shards.MANIFEST).exists() for pack in train + val):
        return None
    sheet = _draw_sheet(event.checkpoint, train, val)
    content, metadata = io.BytesIO(), PngInfo()
    metadata.add_text("checkpoint", digest)
    sheet.save(content, "PNG", pnginfo=metadata)
    with suppress(OSError):  # The `ui` command may not be allowed to write here.
        file.write(content.getvalue())
    return content.getvalue()


def _pack(folder: str, storage: Location) -> Pack:
    """A pack inside the storage has moved with the storage."""
    was = Location.of(folder)
    return Pack(folder, storage / PACKS / was.name if was.parent.name == PACKS else was)


def _draw_sheet(checkpoint: str, train: list[Pack], val: list[Pack]) -> Image.Image:
    """Trials that share their packs show the same images."""
    saved = Checkpoint.find(checkpoint)
    vocab, hold_out = saved.vocab, HoldOut.kept_by(saved, saved.config.data.hold_out)
    dataset, rows = PackedData(train, val, vocab, hold_out=hold_out).open()[1]
    rows = np.random.default_rng(0).permutation(rows[dataset.readable[rows]])[:COUNT]
    files = [dataset.value("image", row) for row in rows]
    # The GPUs belong to the workers, so this predicts on the CPU.
    predictions = Reader(checkpoint, ["cluster.device=cpu"]).read(files)
    tiles: list[Tile] = []
    for row, file, found in zip(rows, files, predictions, strict=True):
        truth = dataset.value("label", row)
        if score_sample(truth, found.text, vocab).correct:
            tiles.append((_thumbnail(file), f"✓ {found.text}"))
        else:
            tiles.append((_thumbnail(file), f"✗ {found.text}", f"≠ {truth}"))
    return contact_sheet(tiles)


def _thumbnail(file: bytes) -> Pixels:
    return np.asarray(shrink(decode(file, channels=3), _MAX_SIZE))
