"""CTC decoding: the best path, or a prefix beam search that a language model can guide."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.config import CtcConfig
from raytrain_ocr.decoding.alignment import Lattice
from raytrain_ocr.decoding.arrays import softmax, to_host, top_k
from raytrain_ocr.decoding.decoded import Array, Decoded, Hypothesis, Outputs, Token
from raytrain_ocr.decoding.language_model import Ids, LanguageModel
from raytrain_ocr.text.vocab import BLANK, Vocabulary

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


Hypotheses = dict[int, Hypothesis]  # By the line's index in the batch.


@dataclass(frozen=True)
class CtcDecoder:
    """Turns CTC logits into text.

    It takes the best path of each line, and runs a beam search only on the lines that need one.

    Args:
        config: Gives the beam width and the weight of the n-grams.
        vocab: Maps classes to tokens.
        language: The n-grams and the lexicon that guide the search. It may have neither.
        takes_logits: False if the network gives probabilities.
    """

    config: CtcConfig
    vocab: Vocabulary
    language: LanguageModel
    takes_logits: bool = True

    @property
    def beam_width(self) -> int:
        if self.config.beam != "auto":
            return self.config.beam
        return AUTO_WIDTH if self.language.ngrams or self.language.lexicon else 1

    def __call__(self, outputs: Outputs, with_tokens: bool = False) -> list[Decoded]:
        """Decodes logits of (batch, frames, classes)."""
        (logits,) = outputs
        return self.decode(softmax(logits) if self.takes_logits else logits, with_tokens)

    def decode(self, probabilities: Array, with_tokens: bool = False) -> list[Decoded]:
        """Decodes probabilities of (batch, frames, classes)."""
        # Only indices and a few numbers per frame leave the device, whatever the number of classes.
        texts = collapse(to_host(probabilities.argmax(2)))
        best = greedy = _score(probabilities, dict(enumerate(texts)))
        if self.language.lexicon:
            best = self._with_lexicon(probabilities, best)
        elif self.beam_width > 1:
            best = self._without_lexicon(probabilities, best)
        tokens = self._tokens(probabilities, best) if with_tokens else {}
        return [
            Decoded(
                self.vocab.decode(found.ids),
                found.probability,
                0.0 if found.ids == greedy[line].ids else greedy[line].probability,
                tokens.get(line, []),
            )
            for line, found in best.items()
        ]

    def _tokens(self, probabilities: Array, best: Hypotheses) -> dict[int, list[Token]]:
        aligned = Lattice(probabilities, [h.ids for h in best.values()], list(best)).tokens()
        return {
            line: list(map(Token, map(self.vocab.shown, found.ids), *described, found.ids))
            for (line, found), described in zip(best.items(), aligned, strict=True)
        }

    def _without_lexicon(self, probabilities: Array, best: Hypotheses) -> Hypotheses:
        """Searches the lines whose best path is neither confident nor hopeless."""
        highest = CONFIDENT if self.language.protects_confident else MAX_SEARCHED_PROBABILITY
        uncertain = {
            line: h
            for line, h in best.items()
            if MIN_SEARCHED_TOKEN_PROBABILITY ** (len(h.ids) + SLACK_TOKENS)
            < h.probability
            < highest
        }
        return best | self._search(probabilities, uncertain, self.language)

    def _with_lexicon(self, probabilities: Array, best: Hypotheses) -> Hypotheses:
        """Searches every line, because a lexicon may overrule even a confident best path."""
        if not self.language.protects_confident:
            return best | self._search(probabilities, best, self.language)
        # First the lexicon alone decides. The n-grams may then choose another text of the lexicon,
        # but only one that the image makes at least a ninth as likely.
        best = best | self._search(probabilities, best, self.language.without_ngrams)
        uncertain = {line: h for line, h in best.items() if h.probability < CONFIDENT}
        return best | {
            line: other
            for line, other in self._search(probabilities, uncertain, self.language).items()
            if other.probability * CONFIDENT > best[line].probability * (1 - CONFIDENT)
        }

    def _search(
        self, probabilities: Array, current: Hypotheses, language: LanguageModel
    ) -> Hypotheses:
        """Searches the lines in `current`, and returns those for which it finds other tokens."""
        if not current:
            return {}
        pruning = LEXICON_PRUNING if language.lexicon else DEFAULT_PRUNING
        chosen = probabilities[list(current)] if len(probabilities) > 1 else probabilities
        weight = self.config.ngram_weight
        results = n_best(chosen, self.beam_width, language, weight, pruning, keep=1)
        # If no word of the lexicon fits the image at all, nothing is found and the best path stays.
        changed = {
            line: list(found[0])
            for line, found in zip(current, results, strict=True)
            if found and list(found[0]) != current[line].ids
        }
        return _score(probabilities, changed) if changed else {}


def collapse(paths: NDArray[np.int64]) -> list[list[int]]:
    """Merges the repeated classes of each path, (batch, frames), and removes the blanks."""
    kept = paths != BLANK
    kept[:, 1:] &= paths[:, 1:] != paths[:, :-1]
    return [path[mask].tolist() for path, mask in zip(paths, kept, strict=True)]


def n_best(
    probabilities: Array,
    width: int,
    language: LanguageModel | None = None,
    ngram_weight: float = 0.0,
    pruning: Pruning = DEFAULT_PRUNING,
    keep: int | None = None,
) -> list[list[Ids]]:
    """Runs the prefix beam search on each line.

    Args:
        probabilities: (batch, frames, classes).
        width: The beam width.
        language: The n-grams and the lexicon that guide the search.
        ngram_weight: The exponent on the n-grams' probabilities.
        pruning: Which tokens and prefixes are ignored.
        keep: The most hypotheses to return for a line. By default, the whole beam.

    Returns:
        Each line's hypotheses, best first. A line whose probabilities are NaN has none.
    """
    # This import is here because importing Numba is slow.
    from raytrain_ocr.decoding.prefix_search import protect_confident, search

    top, tokens = top_k(probabilities, min(pruning.tokens, probabilities.shape[2]))
    language = language or LanguageModel()
    prior = language.prior._replace(weight=float(ngram_weight))
    found = []
    for line in zip(tokens, top, strict=True):
        if language.protects_confident and not language.lexicon:
            protect_confident(*line, CONFIDENT)
        prefixes, weights = np.full((width, top.shape[1]), BLANK), np.zeros(width)
        search(*line, pruning.floor, prior, prefixes, weights)
        ranked = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)][:keep]
        found.append([tuple(ids[ids != BLANK][::-1].tolist()) for ids in prefixes[ranked]])
    return found


def _score(probabilities: Array, texts: dict[int, list[int]]) -> Hypotheses:
    """Pairs the text of each line with its probability, summed over all alignments."""
    totals = Lattice(probabilities, list(texts.values()), list(texts)).probabilities()
    return dict(zip(texts, map(Hypothesis, texts.values(), totals), strict=True))
