"""CTC: its loss, its limit on a label's length, and best-path decoding."""

import operator
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_ocr.data.batch import Labels
from raytrain_ocr.models.recognizer import Prediction
from raytrain_ocr.vocab import BLANK, Vocabulary


def frames_needed(ids: list[int]) -> int:
    """A blank must part each pair of equal neighbours."""
    return len(ids) + sum(map(operator.eq, ids, ids[1:]))


def ctc_losses(logits: Tensor, labels: Labels, skip_unalignable: bool = False) -> Tensor:
    """Each sample's loss, from logits of (batch, frames, classes)."""
    log_probs = logits.float().log_softmax(2).transpose(0, 1)
    frames = torch.full((logits.shape[0],), logits.shape[1])
    return F.ctc_loss(
        log_probs, labels.ids, frames, labels.lengths, BLANK, "none", skip_unalignable
    )


def best_path(logits: Tensor, vocab: Vocabulary) -> list[Prediction]:
    # Only indices and one number a sample leave the device, however many classes there are.
    paths = logits.argmax(2).tolist()
    readings = [[index for index, _ in groupby(path) if index != BLANK] for path in paths]
    labels = Labels.of(readings, [True] * len(readings)).to(logits.device)
    confidences = ctc_losses(logits, labels).neg().exp().nan_to_num(0).clamp(max=1).tolist()
    return [Prediction(vocab.decode(ids), p) for ids, p in zip(readings, confidences, strict=True)]
