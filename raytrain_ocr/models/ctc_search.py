"""Decodes CTC: by its best path, or by a prefix beam search that a language may steer."""

import heapq
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from raytrain_ocr.config import SvtrConfig
from raytrain_ocr.data.batch import Labels
from raytrain_ocr.models.ctc import ctc_losses
from raytrain_ocr.models.language import Ids, Language
from raytrain_ocr.models.recognizer import Prediction
from raytrain_ocr.vocab import BLANK, Vocabulary

# What a token multiplies the probability of the prefix before it by. BLANK is the line's end.
Prior = Callable[[Ids, int], float]
# A frame's likeliest tokens, with their probabilities.
Frame = list[tuple[int, float]]

AUTO_WIDTH = 8
# Without a lexicon, a line is not searched if it is this sure, or less sure than this a token.
# The second spares the many slow searches of a model that cannot read yet.
SURE, HOPELESS = 0.99, 0.5


class Breadth(NamedTuple):
    """Bounds the work at frames x width x tokens, whatever the logits are."""

    tokens: int  # Of each frame.
    floor: float  # On a token's probability, and on a prefix's beside the best one's.


PLAUSIBLE, POSSIBLE = Breadth(5, 2e-4), Breadth(16, 1e-30)


def read_logits(
    logits: Tensor, config: SvtrConfig, vocab: Vocabulary, language: Language
) -> list[Prediction]:
    """From logits of (batch, frames, classes)."""
    # Only indices and a few numbers a frame leave the device, however many classes there are.
    readings = [[i for i, _ in groupby(path) if i != BLANK] for path in logits.argmax(2).tolist()]
    confidences = _probabilities(logits, readings)
    steered = language.ngrams or language.lexicon
    width = (AUTO_WIDTH if steered else 1) if config.beam == "auto" else config.beam
    doubtful = [
        index
        for index, (ids, p) in enumerate(zip(readings, confidences, strict=True))
        if language.lexicon or (width > 1 and HOPELESS ** (len(ids) + 4) < p < SURE)
    ]
    if doubtful:
        breadth = POSSIBLE if language.lexicon else PLAUSIBLE
        searched = n_best(logits[doubtful], width, _prior(config, language), breadth)
        for index, found in zip(doubtful, searched, strict=True):
            if found:  # If no word of the lexicon is remotely like the image, the best path stands.
                readings[index] = list(found[0])
        confidences = _probabilities(logits, readings)
    return [Prediction(vocab.decode(ids), p) for ids, p in zip(readings, confidences, strict=True)]


def n_best(
    logits: Tensor, width: int, prior: Prior = lambda *_: 1.0, breadth: Breadth = PLAUSIBLE
) -> list[list[Ids]]:
    """Each sample's likeliest readings, best first. NaN logits have none."""
    top, tokens = logits.detach().float().softmax(2).topk(min(breadth.tokens, logits.shape[2]))
    kept = (top > breadth.floor).sum(2)
    found = []
    for sample in zip(tokens.tolist(), top.tolist(), kept.tolist(), strict=True):
        frames = [list(zip(t[:n], p[:n], strict=True)) for t, p, n in zip(*sample, strict=True)]
        found.append(_search(frames, width, prior, breadth.floor))
    return found


def _probabilities(logits: Tensor, readings: list[list[int]]) -> list[float]:
    labels = Labels.of(readings, [True] * len(readings)).to(logits.device)
    return ctc_losses(logits, labels).neg().exp().nan_to_num(0).clamp(max=1).tolist()


def _search(frames: list[Frame], width: int, prior: Prior, floor: float) -> list[Ids]:
    # Each prefix's weight with a blank last, and with its own last token last.
    beam: dict[Ids, list[float]] = {(): [1.0, 0.0]}
    for frame in frames:
        grown: dict[Ids, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for prefix, (closed, open_) in beam.items():
            for token, p in frame:
                if token == BLANK:
                    grown[prefix][0] += (closed + open_) * p
                    continue
                repeats = bool(prefix) and token == prefix[-1]
                if repeats:
                    grown[prefix][1] += open_ * p
                if weight := (closed if repeats else closed + open_) * p:
                    grown[(*prefix, token)][1] += weight * prior(prefix, token)
        leaders = heapq.nlargest(width, grown.items(), key=lambda entry: sum(entry[1]))
        best = sum(leaders[0][1]) if leaders else 0
        # Relative to the best, or a long line's weights would underflow.
        beam = {ids: [c / best, o / best] for ids, (c, o) in leaders if c + o > best * floor}
    ended = {prefix: sum(weights) * prior(prefix, BLANK) for prefix, weights in beam.items()}
    return sorted(filter(ended.get, ended), key=ended.__getitem__, reverse=True)


def _prior(config: SvtrConfig, language: Language) -> Prior:
    def prior(before: Ids, token: int) -> float:
        if language.lexicon and not language.lexicon.allows(before, token):
            return 0.0
        return (
            language.ngrams.lift(before, token) ** config.ngram_weight if language.ngrams else 1.0
        )

    return prior
