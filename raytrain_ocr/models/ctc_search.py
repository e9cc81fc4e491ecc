"""Decodes CTC: by its best path, or by a prefix beam search that a language may steer."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby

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
# These bound the work at frames x width x CANDIDATES, whatever the logits are.
CANDIDATES = 12
NEGLIGIBLE = 1e-4
NEGLIGIBLE_WITH_LEXICON = 1e-9


def read_logits(
    logits: Tensor, config: SvtrConfig, vocab: Vocabulary, language: Language
) -> list[Prediction]:
    """From logits of (batch, frames, classes)."""
    steered = bool(language.ngrams or language.lexicon)
    width = (AUTO_WIDTH if steered else 1) if config.beam == "auto" else config.beam
    # Only indices and a few numbers a frame leave the device, however many classes there are.
    readings = [[i for i, _ in groupby(path) if i != BLANK] for path in logits.argmax(2).tolist()]
    if width > 1:
        floor = NEGLIGIBLE_WITH_LEXICON if language.lexicon else NEGLIGIBLE
        found = n_best(logits, width, _prior(config, language), floor)
        # If nothing in the lexicon is remotely like the image, the plain reading stands.
        readings = [list(n[0]) if n else plain for n, plain in zip(found, readings, strict=True)]
    labels = Labels.of(readings, [True] * len(readings)).to(logits.device)
    confidences = ctc_losses(logits, labels).neg().exp().nan_to_num(0).clamp(max=1).tolist()
    return [Prediction(vocab.decode(ids), p) for ids, p in zip(readings, confidences, strict=True)]


def n_best(
    logits: Tensor, width: int, prior: Prior = lambda *_: 1.0, floor: float = NEGLIGIBLE
) -> list[list[Ids]]:
    """Each sample's likeliest readings, best first. NaN logits have none."""
    probabilities = logits.detach().float().softmax(2)
    top, tokens = probabilities.topk(min(CANDIDATES, logits.shape[2]))
    kept = (top > floor).sum(2).tolist()
    return [
        _search(
            [list(zip(t[:n], p[:n], strict=True)) for t, p, n in zip(*sample, strict=True)],
            width,
            prior,
            floor,
        )
        for sample in zip(tokens.tolist(), top.tolist(), kept, strict=True)
    ]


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
        if not language.ngrams:
            return 1.0
        # Every token costs probability, so without the bonus short readings would win.
        log_prob = language.ngrams.log_prob(before, token)
        return math.exp(config.ngram_weight * log_prob + config.ngram_bonus)

    return prior
