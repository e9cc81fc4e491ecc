"""CTC decoding: the best path, or a prefix beam search that a language model can guide."""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from raytrain_ocr.config import CtcConfig
from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.models.ctc.language_model import Ids, LanguageModel
from raytrain_ocr.models.ctc.loss import ctc_losses
from raytrain_ocr.models.recognizer import Outputs, Prediction
from raytrain_ocr.vocab import BLANK, Vocabulary

AUTO_WIDTH = 8
# Without a lexicon, a line is not searched if its best path has at least this probability.
MAX_SEARCHED_PROBABILITY = 0.99
# Nor is it searched if its probability per token is below this. That avoids the many slow
# searches of a model that has not learned yet.
MIN_SEARCHED_TOKEN_PROBABILITY = 0.5
SLACK_TOKENS = 4  # These are added to a line's length, so that short lines are searched too.
CONFIDENT = 0.9  # N-grams do not overrule a token, a blank or a line with this probability.


class Pruning(NamedTuple):
    """Limits the work of a search to frames * width * tokens, whatever the logits are."""

    tokens: int  # How many of each frame's most likely tokens are tried.
    floor: float  # The least probability of a token, and of a prefix relative to the best prefix.


# A lexicon can require a token that the image makes very unlikely, so less is pruned with one.
DEFAULT_PRUNING, LEXICON_PRUNING = Pruning(5, 2e-4), Pruning(16, 1e-30)


class Hypothesis(NamedTuple):
    ids: list[int]
    probability: float  # From the logits alone, without the language model.


Hypotheses = dict[int, Hypothesis]  # By the line's index in the batch.


@dataclass(frozen=True)
class CtcDecoder:
    """Turns CTC logits into text.

    It takes the best path of each line, and runs a beam search only on the lines that need one.

    Args:
        config: Gives the beam width and the weight of the n-grams.
        vocab: Maps classes to tokens.
        language: The n-grams and the lexicon that guide the search. It may have neither.
    """

    config: CtcConfig
    vocab: Vocabulary
    language: LanguageModel

    @property
    def beam_width(self) -> int:
        if self.config.beam != "auto":
            return self.config.beam
        return AUTO_WIDTH if self.language.ngrams or self.language.lexicon else 1

    def __call__(self, outputs: Outputs) -> list[Prediction]:
        """Decodes logits of (batch, frames, classes)."""
        (logits,) = outputs
        # Only indices and a few numbers per frame leave the device, whatever the number of classes.
        best = dict(enumerate(_score(logits, collapse(logits.argmax(2)))))
        if self.language.lexicon:
            best = self._with_lexicon(logits, best)
        elif self.beam_width > 1:
            best = self._without_lexicon(logits, best)
        return [Prediction(self.vocab.decode(h.ids), h.probability) for h in best.values()]

    def _without_lexicon(self, logits: Tensor, best: Hypotheses) -> Hypotheses:
        """Searches the lines whose best path is neither confident nor hopeless."""
        highest = CONFIDENT if self.language.protects_confident else MAX_SEARCHED_PROBABILITY
        uncertain = {
            line: h
            for line, h in best.items()
            if MIN_SEARCHED_TOKEN_PROBABILITY ** (len(h.ids) + SLACK_TOKENS)
            < h.probability
            < highest
        }
        return best | self._search(logits, uncertain, self.language)

    def _with_lexicon(self, logits: Tensor, best: Hypotheses) -> Hypotheses:
        """Searches every line, because a lexicon may overrule even a confident best path."""
        if not self.language.protects_confident:
            return best | self._search(logits, best, self.language)
        # First the lexicon alone decides. The n-grams may then choose another text of the lexicon,
        # but only one that the image makes at least a ninth as likely.
        best = best | self._search(logits, best, self.language.without_ngrams)
        uncertain = {line: h for line, h in best.items() if h.probability < CONFIDENT}
        return best | {
            line: other
            for line, other in self._search(logits, uncertain, self.language).items()
            if other.probability * CONFIDENT > best[line].probability * (1 - CONFIDENT)
        }

    def _search(self, logits: Tensor, current: Hypotheses, language: LanguageModel) -> Hypotheses:
        """Searches the lines in `current`, and returns those for which it finds other tokens."""
        if not current:
            return {}
        pruning = LEXICON_PRUNING if language.lexicon else DEFAULT_PRUNING
        weight = self.config.ngram_weight
        results = n_best(logits[list(current)], self.beam_width, language, weight, pruning, keep=1)
        # If no word of the lexicon fits the image at all, nothing is found and the best path stays.
        changed = {
            line: list(found[0])
            for line, found in zip(current, results, strict=True)
            if found and list(found[0]) != current[line].ids
        }
        rescored = _score(logits[list(changed)], list(changed.values())) if changed else []
        return dict(zip(changed, rescored, strict=True))


def collapse(paths: Tensor) -> list[list[int]]:
    """Merges the repeated classes of each path, (batch, frames), and removes the blanks."""
    return [[i for i, _ in groupby(path) if i != BLANK] for path in paths.tolist()]


def n_best(
    logits: Tensor,
    width: int,
    language: LanguageModel | None = None,
    ngram_weight: float = 0.0,
    pruning: Pruning = DEFAULT_PRUNING,
    keep: int | None = None,
) -> list[list[Ids]]:
    """Runs the prefix beam search on each line.

    Args:
        logits: (batch, frames, classes).
        width: The beam width.
        language: The n-grams and the lexicon that guide the search.
        ngram_weight: The exponent on the n-grams' probabilities.
        pruning: Which tokens and prefixes are ignored.
        keep: The most hypotheses to return for a line. By default, the whole beam.

    Returns:
        Each line's hypotheses, best first. A line whose logits are NaN has none.
    """
    # This import is here because importing Numba is slow.
    from raytrain_ocr.models.ctc.prefix_search import protect_confident, search

    top, tokens = logits.detach().float().softmax(2).topk(min(pruning.tokens, logits.shape[2]))
    language = language or LanguageModel()
    prior = language.prior._replace(weight=float(ngram_weight))
    found = []
    for line in zip(tokens.cpu().numpy(), top.cpu().double().numpy(), strict=True):
        if language.protects_confident and not language.lexicon:
            protect_confident(*line, CONFIDENT)
        prefixes, weights = np.full((width, logits.shape[1]), BLANK), np.zeros(width)
        search(*line, pruning.floor, prior, prefixes, weights)
        ranked = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)][:keep]
        found.append([tuple(ids[ids != BLANK][::-1].tolist()) for ids in prefixes[ranked]])
    return found


def _score(logits: Tensor, texts: list[list[int]]) -> list[Hypothesis]:
    """Pairs each line's text with its probability, summed over all alignments."""
    labels = Labels.of(texts, [True] * len(texts)).to(logits.device)
    probabilities = ctc_losses(logits, labels).neg().exp().nan_to_num(0).clamp(max=1)
    return list(map(Hypothesis, texts, probabilities.tolist()))
