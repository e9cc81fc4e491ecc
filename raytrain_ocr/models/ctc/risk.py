"""The edit distance that a CTC model can expect, over its own likeliest readings."""

import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.models.ctc.decoding import n_best
from raytrain_ocr.models.ctc.loss import ctc_losses

READINGS = 4
# The list says nothing of readings that are not on it; some of the usual loss holds those down.
LIKELIHOOD_WEIGHT = 0.1


def risk_losses(logits: Tensor, labels: Labels, use_kernels: bool = False) -> Tensor:
    """Each sample's loss. The truth is always one of the readings."""
    truths = [
        tuple(ids[:length])
        for ids, length in zip(labels.ids.tolist(), labels.lengths.tolist(), strict=True)
    ]
    readings: list[list[int]] = []
    distances, listed = [], []
    for truth, found in zip(truths, n_best(logits, READINGS), strict=True):
        own = [truth, *(reading for reading in found if reading != truth)][:READINGS]
        listed += [True] * len(own) + [False] * (READINGS - len(own))
        own += [truth] * (READINGS - len(own))
        readings += map(list, own)
        distances += [Levenshtein.distance(truth, reading) for reading in own]
    hypotheses = Labels.of(readings, listed).to(logits.device)
    losses = ctc_losses(logits.repeat_interleave(READINGS, 0), hypotheses, use_kernels=use_kernels)
    shares = (hypotheses.weights.log() - losses).view(-1, READINGS).softmax(1)
    expected = (shares * torch.tensor(distances).to(shares).view_as(shares)).sum(1)
    return expected + LIKELIHOOD_WEIGHT * losses[::READINGS]
