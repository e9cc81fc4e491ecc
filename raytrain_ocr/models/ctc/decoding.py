"""Decodes CTC: by its best path, or by a prefix beam search that a language may steer."""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from raytrain_ocr.config import SvtrConfig
from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.models.ctc.language_model import Ids, LanguageModel
from raytrain_ocr.models.ctc.loss import ctc_losses
from raytrain_ocr.models.recognizer import Outputs, Prediction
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


@dataclass(frozen=True)
class CtcDecoder:
    """Turns CTC logits into text.

    It takes the best path of each line, and runs a beam search only on the lines that need one.

    Args:
        config: Gives the beam width and the weight of the n-grams.
        vocab: Maps classes to tokens.
        language: The n-grams and the lexicon that guide the search. It may have neither.
    """

    config: SvtrConfig
    vocab: Vocabulary
    language: LanguageModel

    @property
    def beam_width(self) -> int:
        if self.config.beam != "auto":
            return self.config.beam
        return AUTO_WIDTH if self.language.ngrams or self.language.lexicon else 1

    def __call__(self, outputs: Outputs) -> list[Prediction]:
        """Decodes logits of (batch, frames, classes)."""
        (logits,), language = outputs, self.language
        # Only indices and a few numbers per frame leave the device, whatever the number of classes.
        paths = [[i for i, _ in groupby(path) if i != BLANK] for path in logits.argmax(2).tolist()]
        best = dict(enumerate(_scored(logits, paths)))
        if language.lexicon:
            first_pass = language.without_ngrams if language.guarded else language
            best |= self._search(logits, best, first_pass)
            if language.guarded:
                # A lexicon may overrule the image, so confidence is compared among its words.
                doubtful = {line: h for line, h in best.items() if h.probability < SURE}
                best |= {
                    line: other
                    for line, other in self._search(logits, doubtful, language).items()
                    if other.probability * SURE > best[line].probability * (1 - SURE)
                }
        elif self.beam_width > 1:
            enough = SURE if language.guarded else SETTLED
            doubtful = {
                line: h
                for line, h in best.items()
                if HOPELESS ** (len(h.ids) + 4) < h.probability < enough
            }
            best |= self._search(logits, doubtful, language)
        return [Prediction(self.vocab.decode(h.ids), h.probability) for h in best.values()]

    def _search(
        self, logits: Tensor, current: dict[int, Reading], language: LanguageModel
    ) -> dict[int, Reading]:
        """Searches the lines in `current`, and returns those for which it finds other tokens."""
        if not current:
            return {}
        breadth = POSSIBLE if language.lexicon else PLAUSIBLE
        weight = self.config.ngram_weight
        results = n_best(logits[list(current)], self.beam_width, language, weight, breadth, keep=1)
        # If no word of the lexicon fits the image at all, nothing is found and the best path stays.
        changed = {
            line: list(found[0])
            for line, found in zip(current, results, strict=True)
            if found and list(found[0]) != current[line].ids
        }
        rescored = _scored(logits[list(changed)], list(changed.values())) if changed else []
        return dict(zip(changed, rescored, strict=True))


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
