"""Scores a model on labelled data."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.data.loading.store import ImageStore
from raytrain_ocr.data.storage.dataset import Rows
from raytrain_ocr.inference.onnx.exported import Exported
from raytrain_ocr.metrics import Tally
from raytrain_ocr.models.recognizer import Prediction, Recognizer, TextDecoder

SMALLEST_BATCH, LARGEST_BATCH = 64, 1024
# A GPU of 16 GiB takes the smallest batch of the widest lines, and more of narrower ones.
PIXELS_PER_GIB = SMALLEST_BATCH * 32 * 1024 // 16
PIXELS_PER_CACHED_TOKEN = 32  # They take about the same memory.


def batch_pixels(device: torch.device) -> int:
    """How many pixels a batch for prediction may hold, if that is more than the smallest one."""
    if device.type != "cuda":
        return 0
    return int(PIXELS_PER_GIB * torch.cuda.get_device_properties(device).total_memory / 2**30)


def batch_size(model: Recognizer | Exported, canvas: Size, pixels: int) -> int:
    each = math.prod(canvas) + PIXELS_PER_CACHED_TOKEN * model.cached_tokens
    return min(max(pixels // each, SMALLEST_BATCH), LARGEST_BATCH)


@torch.no_grad()
def evaluate(
    model: Recognizer | Exported,
    decoders: Sequence[TextDecoder],
    store: ImageStore,
    rows: Rows,
    rank: int = 0,
    ranks: int = 1,
    fold: Callable[[str], str] = str,
    record: Callable[[int, Prediction | None], None] = lambda row, prediction: None,
    pixels: int | None = None,
) -> list[Tally]:
    """One rank's share of the counts. The batches are the same on any number of ranks.

    Texts are compared as `fold` leaves them. `record` is told what was read in each row.
    `pixels` is `batch_pixels`, and by default that of the model's device.
    Each decoder gets a tally of its own, from the same forward pass.
    """
    tallies, dataset = [Tally() for _ in decoders], store.dataset

    def score(some: Rows, *readings: Sequence[Prediction | None]) -> None:
        for into, predictions in zip(tallies, readings, strict=True):
            for row, prediction in zip(some, predictions, strict=True):
                text = fold(prediction.text) if prediction else None
                into.score(fold(dataset.value("label", row)), text, model.vocab)
        for row, prediction in zip(some, readings[0], strict=True):
            record(row, prediction)

    if isinstance(model, Recognizer):
        model.eval()
    unreadable = rows[~dataset.readable[rows]][rank::ranks]
    score(unreadable, *[[None] * len(unreadable)] * len(tallies))
    pixels = batch_pixels(model.device) if pixels is None else pixels
    batches = list(_batches(model, store, rows[dataset.readable[rows]], pixels))
    for bucket, batch in batches[rank::ranks]:
        images = store.gather(batch).to(model.device)
        if isinstance(model, Exported):  # It has no loss.
            outputs = model.infer(images)
            score(batch, *(decoder(outputs) for decoder in decoders))
            continue
        features = model.encode(images)
        outputs = model.outputs(features)
        score(batch, *(decoder(outputs) for decoder in decoders))
        del outputs  # The logits of a large alphabet take much memory.
        if len(batch) > 1:
            truths = [dataset.value("label", row) for row in batch]
            labels = _writable_labels(model, truths, model.image.sizes[bucket])
            loss = model.loss(features, labels)
            # Each label against its neighbour's image: no worse, if the model ignores images.
            shuffled = model.loss(tuple(part.roll(1, 0) for part in features), labels)
            total, other, units = loss.total.item(), shuffled.total.item(), loss.num_targets.item()
            for into in tallies:
                into.add(loss=total, shuffled_loss=other, loss_count=units)
    return tallies


def _batches(
    model: Recognizer | Exported, store: ImageStore, rows: Rows, pixels: int
) -> Iterator[tuple[int, Any]]:
    # Shuffled, or neighbours in a sorted list would share their label.
    rows = np.random.default_rng(0).permutation(rows)
    for bucket in np.unique(store.buckets[rows]):
        members = rows[store.buckets[rows] == bucket]
        size = batch_size(model, store.image.sizes[bucket], pixels)
        for start in range(0, len(members), size):
            yield bucket, members[start : start + size]


def _writable_labels(model: Recognizer, truths: list[str], canvas: Size) -> Labels:
    """A label that the model cannot write is scored like any other, but has no loss."""

    def ids_of(truth: str) -> list[int]:
        try:
            ids = model.vocab.encode(truth)
        except KeyError:
            return []
        return [] if model.too_long(ids, canvas) else ids

    encoded = [ids_of(truth) for truth in truths]
    return Labels.of(encoded, [bool(ids) for ids in encoded]).to(model.device)
