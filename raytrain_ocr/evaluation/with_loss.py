"""Scores a network and its loss on labelled data, for training and for `eval`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from raytrain_ocr.data.images import Pixels, decode
from raytrain_ocr.data.loading.batch import Images, Labels
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.data.loading.store import ImageStore
from raytrain_ocr.data.storage.dataset import Rows
from raytrain_ocr.decoding.decoded import Decoded, Outputs, TextDecoder
from raytrain_ocr.inference.long_lines import LongLineReader, is_long
from raytrain_ocr.inference.torch_engine import batch_pixels
from raytrain_ocr.networks.ctc.recognizer import CtcRecognizer
from raytrain_ocr.networks.operations import predicting
from raytrain_ocr.networks.recognizer import Recognizer
from raytrain_ocr.text.metrics import SampleScore, Tally


def score_with_loss(
    model: Recognizer,
    decoders: Sequence[TextDecoder],
    store: ImageStore,
    rows: Rows,
    rank: int = 0,
    ranks: int = 1,
    normalize: Callable[[str], str] = str,
    on_sample: Callable[[int, int, Decoded | None, SampleScore], None] = lambda *_: None,
    pixels: int | None = None,
) -> list[Tally]:
    """Scores this rank's share of the rows. The batches are the same for any number of ranks.

    Args:
        model: The network. It is put in evaluation mode.
        decoders: The text decoders to score. All of them decode the same forward pass.
        store: The images and their labels.
        rows: The rows to score, for all ranks together. An unreadable image counts as wrong.
        rank: The rank of this process.
        ranks: The number of processes that share the rows.
        normalize: Is applied to each label and each prediction before they are compared.
        on_sample: Is called with the index of each decoder, each row, its text and its score.
        pixels: The most pixels in a batch. By default, `batch_pixels` of the model's device.

    Returns:
        One tally for each decoder. Add those of all ranks before calling `rates`.
    """
    tallies, dataset = [Tally() for _ in decoders], store.dataset

    def score(batch: Rows, by_decoder: Sequence[Sequence[Decoded | None]]) -> None:
        for decoder, tally in enumerate(tallies):
            for row, prediction in zip(batch, by_decoder[decoder], strict=True):
                text = normalize(prediction.text) if prediction else None
                sample = tally.score(normalize(dataset.value("label", row)), text, model.vocab)
                on_sample(decoder, row, prediction, sample)

    model.eval()
    unreadable = rows[~dataset.readable[rows]][rank::ranks]
    score(unreadable, [[None] * len(unreadable)] * len(decoders))
    pixels = batch_pixels(model.device) if pixels is None else pixels
    batches = list(_batches(model, store, rows[dataset.readable[rows]], pixels))

    def infer(canvases: Pixels, extents: Rows) -> Outputs:
        return model.infer(Images(*map(torch.from_numpy, (canvases, extents))).to(model.device))

    image, size = model.image, partial(model.batch_size, pixels=pixels)
    readers = [LongLineReader(image, model.vocab, size, infer, decoder) for decoder in decoders]
    in_pieces = is_long(dataset.column("height"), dataset.column("width"), image)
    in_pieces &= isinstance(model, CtcRecognizer)
    with predicting(model.device), model.sharing_weights():
        for bucket, batch in batches[rank::ranks]:
            outputs = model.infer(store.gather(batch).to(model.device))
            long = {
                int(n): decode(dataset.value("image", batch[n]), image.channels)
                for n in np.flatnonzero(in_pieces[batch])
            }
            score(batch, [reader(reader.decoder(outputs), long) for reader in readers])
            if len(batch) > 1:
                truths = [dataset.value("label", row) for row in batch]
                labels = _encode_labels(model, truths, model.image.sizes[bucket])
                losses = _loss_counts(model, outputs, labels)
                for tally in tallies:
                    tally.add(**losses)
    return tallies


def _loss_counts(model: Recognizer, outputs: Outputs, labels: Labels) -> dict[str, float]:
    """Returns a batch's loss, and its loss when each label is paired with another's image.

    If the second is no higher than the first, the model is ignoring the images.
    """
    loss = model.loss_of_outputs(outputs, labels)
    shuffled = model.loss_of_outputs(outputs, Labels(*(part.roll(-1, 0) for part in labels)))
    return {
        "loss": loss.total.item(),
        "shuffled_loss": shuffled.total.item(),
        "loss_count": loss.num_targets.item(),
    }


def _batches(
    model: Recognizer, store: ImageStore, rows: Rows, pixels: int
) -> Iterator[tuple[int, Rows]]:
    """Yields the bucket and the rows of each batch."""
    # In a sorted list, neighbours often have the same label, which would spoil the shuffled loss.
    rows = np.random.default_rng(0).permutation(rows)
    for bucket in np.unique(store.buckets[rows]):
        members = rows[store.buckets[rows] == bucket]
        size = model.batch_size(store.image.sizes[bucket], pixels)
        for start in range(0, len(members), size):
            yield bucket, members[start : start + size]


def _encode_labels(model: Recognizer, truths: list[str], canvas: Size) -> Labels:
    """Encodes the labels. One that the model cannot predict gets weight 0, and so no loss."""

    def encode(truth: str) -> list[int]:
        try:
            ids = model.vocab.encode(truth)
        except KeyError:
            return []
        return [] if model.too_long(ids, canvas) else ids

    encoded = [encode(truth) for truth in truths]
    return Labels.of(encoded, [bool(ids) for ids in encoded]).to(model.device)
