"""Decodes CTC: by its best path, or by a prefix beam search that a language may steer."""

from itertools import groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from raytrain_ocr.config import SvtrConfig
from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.models.ctc.language_model import Ids, LanguageModel
from raytrain_ocr.models.ctc.loss import ctc_losses
from raytrain_ocr.models.recognizer import Prediction
from raytrain_ocr.vocab import BLANK, Vocabulary

AUTO_WIDTH = 8
# Without a lexicon, a line is not searched if it is this sure, or less sure than this a token.
# The second spares the many slow searches of a model that cannot read yet.
SETTLED, HOPELESS = 0.99, 0.5
SURE = 0.9  # N-grams do not overrule a token, a blank or a line that is this likely.


class Breadth(NamedTuple):
    """Bounds the work at frames x width x tokens, whatever the logits are."""

    tokens: int  # Of each frame.
    floor: float  # On a token's probability, and on a prefix's beside the best one's.


PLAUSIBLE, POSSIBLE = Breadth(5, 2e-4), Breadth(16, 1e-30)


class Reading(NamedTuple):
    ids: list[int]
    probability: float  # By the image alone.


def read_logits(
    logits: Tensor, config: SvtrConfig, vocab: Vocabulary, language: LanguageModel
) -> list[Prediction]:
    """From logits of (batch, frames, classes)."""
    # Only indices and a few numbers a frame leave the device, however many classes there are.
    paths = [[i for i, _ in groupby(path) if i != BLANK] for path in logits.argmax(2).tolist()]
    readings = dict(enumerate(_scored(logits, paths)))
    steered = language.ngrams or language.lexicon
    width = (AUTO_WIDTH if steered else 1) if config.beam == "auto" else config.beam

    def changes(lines: list[int], guide: LanguageModel) -> dict[int, Reading]:
        if not lines:
            return {}
        breadth = POSSIBLE if guide.lexicon else PLAUSIBLE
        searched = n_best(logits[lines], width, guide, config.ngram_weight, breadth, keep=1)
        # If no word of the lexicon is remotely like the image, the best path stands.
        changed = {
            index: list(found[0])
            for index, found in zip(lines, searched, strict=True)
            if found and list(found[0]) != readings[index].ids
        }
        rescored = _scored(logits[list(changed)], list(changed.values())) if changed else []
        return dict(zip(changed, rescored, strict=True))

    if language.lexicon:
        readings |= changes([*readings], language.without_ngrams if language.guarded else language)
        if language.guarded:
            # A lexicon may overrule the image, so sureness is measured among what it allows.
            doubtful = [index for index, (_, p) in readings.items() if p < SURE]
            readings |= {
                index: other
                for index, other in changes(doubtful, language).items()
                if other.probability * SURE > readings[index].probability * (1 - SURE)
            }
    elif width > 1:
        enough = SURE if language.guarded else SETTLED
        doubtful = [
            i for i, (ids, p) in readings.items() if HOPELESS ** (len(ids) + 4) < p < enough
        ]
        readings |= changes(doubtful, language)
    return [Prediction(vocab.decode(ids), p) for ids, p in readings.values()]


def n_best(
    logits: Tensor,
    width: int,
    language: LanguageModel | None = None,
    ngram_weight: float = 0.0,
    breadth: Breadth = PLAUSIBLE,
    keep: int | None = None,
) -> list[list[Ids]]:
    """Each sample's likeliest readings, best first, and `keep` at most. NaN logits have none."""
    from raytrain_ocr.models.ctc.prefix_search import keep_sure, search  # Numba is slow to import.

    top, tokens = logits.detach().float().softmax(2).topk(min(breadth.tokens, logits.shape[2]))
    language = language or LanguageModel()
    prior = language.prior._replace(weight=float(ngram_weight))
    found = []
    for line in zip(tokens.cpu().numpy(), top.cpu().double().numpy(), strict=True):
        if language.guarded and not language.lexicon:
            keep_sure(*line, SURE)
        readings, weights = np.full((width, logits.shape[1]), BLANK), np.zeros(width)
        search(*line, breadth.floor, prior, readings, weights)
        ranked = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)][:keep]
        found.append([tuple(ids[ids != BLANK][::-1].tolist()) for ids in readings[ranked]])
    return found


def _scored(logits: Tensor, readings: list[list[int]]) -> list[Reading]:
    labels = Labels.of(readings, [True] * len(readings)).to(logits.device)
    probabilities = ctc_losses(logits, labels).neg().exp().nan_to_num(0).clamp(max=1)
    return list(map(Reading, readings, probabilities.tolist()))
