"""Minimum risk training for CTC: the expected edit distance over the model's n-best list.

Shen et al., 2016: https://arxiv.org/abs/1512.02433
Prabhavalkar et al., 2018: https://arxiv.org/abs/1712.01818
"""

import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.decoding.arrays import softmax
from raytrain_ocr.decoding.ctc import n_best
from raytrain_ocr.networks.ctc.loss import ctc_losses

N_BEST = 4
# The n-best list ignores all other hypotheses. A little of the CTC loss keeps those unlikely.
LIKELIHOOD_WEIGHT = 0.1


def risk_losses(logits: Tensor, labels: Labels, use_kernels: bool = False) -> Tensor:
    """Returns each sample's loss, (batch,), for logits of (batch, frames, classes).

    The label is always on the list. The search runs on the host, so this cannot be in a CUDA graph.
    """
    truths = [
        tuple(ids[:length])
        for ids, length in zip(labels.ids.tolist(), labels.lengths.tolist(), strict=True)
    ]
    candidates: list[list[int]] = []
    distances, is_candidate = [], []
    for truth, found in zip(truths, n_best(softmax(logits), N_BEST), strict=True):
        best = [truth, *(ids for ids in found if ids != truth)][:N_BEST]
        is_candidate += [True] * len(best) + [False] * (N_BEST - len(best))
        best += [truth] * (N_BEST - len(best))
        candidates += map(list, best)
        distances += [Levenshtein.distance(truth, ids) for ids in best]
    hypotheses = Labels.of(candidates, is_candidate).to(logits.device)
    losses = ctc_losses(logits.repeat_interleave(N_BEST, 0), hypotheses, use_kernels=use_kernels)
    probabilities = (hypotheses.weights.log() - losses).view(-1, N_BEST).softmax(1)
    costs = torch.tensor(distances).to(probabilities).view_as(probabilities)
    expected = (probabilities * costs).sum(1)
    return expected + LIKELIHOOD_WEIGHT * losses[::N_BEST]
