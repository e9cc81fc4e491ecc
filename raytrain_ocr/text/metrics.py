"""The metrics. They are kept as counts that add up across batches and ranks, and divided last."""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein
from sacrebleu import BLEU

from raytrain_ocr.text.rendering import renders_same
from raytrain_ocr.text.vocab import Vocabulary

HIGHER_IS_BETTER = {"accuracy", "bleu", "token_accuracy", "same_rendering"}
_NGRAM_ORDERS = (1, 2, 3, 4)

# How each protocol normalises the label and the prediction before they are compared.
PROTOCOLS: dict[str, Callable[[str], str]] = {
    "strict": lambda text: text,
    "paddleocr": lambda text: text.replace(" ", ""),
    "openocr": lambda text: text.replace(" ", "").lower(),
    "alphanumeric": lambda text: re.sub("[^0-9A-Za-z]", "", text).lower(),
}

Interval = tuple[float, float]  # The ends of a 95% confidence interval.
_RESAMPLES = 1000
_SHARES = {"accuracy": "exact", "same_rendering": "same_rendering"}  # With the count of each.
_RESAMPLED = ("cer", "bleu", "edit_distance", "token_accuracy")
_Z = 1.959964  # The 97.5% quantile of the normal distribution.


def error_of(metrics: dict[str, float], metric: str) -> float:
    """Returns the number by which checkpoints and trials are ranked. Lower is better."""
    return 1 - metrics[metric] if metric in HIGHER_IS_BETTER else metrics[metric]


class SampleScore(NamedTuple):
    """The comparison of one prediction with its label."""

    expected: list[str]  # The tokens of the label.
    predicted: list[str]
    correct: bool
    counts: dict[str, float]  # What the sample adds to a `Tally`.


def score_sample(truth: str, prediction: str | None, vocab: Vocabulary) -> SampleScore:
    """Compares a prediction with its label, token by token and without normalising either.

    Args:
        truth: The label.
        prediction: The predicted text. An unreadable image has None, and is always wrong.
        vocab: Splits a text into tokens.
    """
    expected, predicted = vocab.split(truth), vocab.split(prediction or "")
    correct = prediction is not None and expected == predicted
    characters = len(vocab.join(expected))
    edits = Levenshtein.distance(vocab.join(expected), vocab.join(predicted))
    counts: dict[str, float] = {
        "samples": 1,
        "exact": correct,
        "empty": not predicted,
        "characters": characters,
        "edits": edits,
        "relative_edits": edits / max(characters, 1),
        "positions": max(len(expected), len(predicted)),
        "correct_positions": sum(map(operator.eq, expected, predicted)),
        "expected_tokens": len(expected),
        **_ngram_counts(expected, predicted),
    }
    if vocab.tokenizer == "latex":
        counts["same_rendering"] = prediction is not None and renders_same(expected, predicted)
    return SampleScore(expected, predicted, correct, counts)


@dataclass
class Tally:
    """Counts that are summed over samples, from which `rates` computes the metrics."""

    counts: dict[str, float] = field(default_factory=dict)

    def add(self, **counts: float) -> None:
        for name, count in counts.items():
            self.counts[name] = self.counts.get(name, 0) + count

    def score(self, truth: str, prediction: str | None, vocab: Vocabulary) -> SampleScore:
        """Adds one sample, and returns its `score_sample`."""
        sample = score_sample(truth, prediction, vocab)
        self.add(**sample.counts)
        return sample

    def rates(self) -> dict[str, float]:
        """Returns the metrics by name. BLEU is that of https://aclanthology.org/P02-1040/."""
        counts = self.counts

        def rate(part: str, whole: str) -> float:
            return counts[part] / max(counts[whole], 1)

        bleu = BLEU.compute_bleu(
            correct=[int(counts[f"correct_{n}grams"]) for n in _NGRAM_ORDERS],
            total=[int(counts[f"{n}grams"]) for n in _NGRAM_ORDERS],
            sys_len=int(counts["1grams"]),
            ref_len=int(counts["expected_tokens"]),
        )
        rates = {
            "samples": counts["samples"],
            "accuracy": rate("exact", "samples"),
            "cer": rate("edits", "characters"),
            "bleu": min(bleu.score / 100, 1.0),
            "edit_distance": rate("relative_edits", "samples"),
            "token_accuracy": rate("correct_positions", "positions"),
            "empty_share": rate("empty", "samples"),
        }
        if "same_rendering" in counts:
            rates["same_rendering"] = rate("same_rendering", "samples")
        if counts.get("loss_count"):
            rates["loss"] = rate("loss", "loss_count")
            rates["shuffled_loss"] = rate("shuffled_loss", "loss_count")
        return rates


def share_interval(part: float, whole: float) -> Interval:
    """Returns the Wilson score interval of the proportion `part / whole`.

    Unlike a bootstrap, it is valid for few samples, and when no sample is wrong.
    """
    centre = part + _Z**2 / 2
    radius = _Z * math.sqrt(part * (whole - part) / whole + _Z**2 / 4)
    return max((centre - radius) / (whole + _Z**2), 0), min((centre + radius) / (whole + _Z**2), 1)


def intervals_of(groups: Sequence[Tally]) -> dict[str, Interval]:
    """Returns a confidence interval for each metric.

    A share of the samples gets the Wilson interval. The other metrics get a bootstrap over
    `groups`, each of which counts one sample or several.
    """
    probabilities = np.full(len(groups), 1 / len(groups))
    draws = np.random.default_rng(0).multinomial(len(groups), probabilities, _RESAMPLES)
    counts = _table(groups)
    rates = _rates_of_rows(groups[0], draws @ counts)
    total = dict(zip(groups[0].counts, counts.sum(0).tolist(), strict=True))
    intervals = {
        name: share_interval(total[count], total["samples"])
        for name, count in _SHARES.items()
        if count in total
    }
    for name in _RESAMPLED:
        low, high = np.quantile([rate[name] for rate in rates], [0.025, 0.975]).tolist()
        if math.isclose(low, high):  # All samples score alike, but a share of new ones may not.
            other = share_interval(0, total["samples"])[1]
            low, high = low * (1 - other), high + other * max(1 - high, 0)
        intervals[name] = low, high
    return intervals


def intervals_over_pages(pages: Sequence[Tally]) -> dict[str, Interval]:
    """Returns intervals that allow for lines being alike within each of two or more pages.

    A bootstrap is too narrow on few pages, so this is the jackknife with Student's t.
    """
    from scipy.special import stdtrit  # It is slow to import.

    counts, freedom = _table(pages), len(pages) - 1
    whole, *without_one = _rates_of_rows(pages[0], [counts.sum(0), *(counts.sum(0) - counts)])
    intervals = {}
    for name in (name for name in (*_SHARES, *_RESAMPLED) if name in whole):
        error = np.std([rates[name] for rates in without_one]) * math.sqrt(freedom)
        radius, most = stdtrit(freedom, 0.975) * error, 1 if name in HIGHER_IS_BETTER else np.inf
        low, high = np.clip([whole[name] - radius, whole[name] + radius], 0, most).tolist()
        intervals[name] = low, high
    return intervals


def _table(tallies: Sequence[Tally]) -> NDArray[np.float64]:
    """Returns (tallies, counts), with the counts in the order of the first tally."""
    return np.array(
        [[tally.counts[name] for name in tallies[0].counts] for tally in tallies], float
    )


def _rates_of_rows(like: Tally, rows: Iterable[NDArray[np.float64]]) -> list[dict[str, float]]:
    return [Tally(dict(zip(like.counts, row, strict=True))).rates() for row in rows]


def _ngram_counts(expected: Sequence[str], predicted: Sequence[str]) -> dict[str, int]:
    """Counts the predicted n-grams of each order, and the correct ones, for BLEU."""
    counts = {}
    for n in _NGRAM_ORDERS:
        correct = counts[f"{n}grams"] = max(len(predicted) - n + 1, 0)
        if expected != predicted:
            truth, guess = (
                Counter(zip(*(tokens[start:] for start in range(n)), strict=False))
                for tokens in (expected, predicted)
            )
            correct = (truth & guess).total()
        counts[f"correct_{n}grams"] = correct
    return counts
