"""Scores, as counts that add across batches and ranks. Rates are derived last."""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from rapidfuzz.distance import Levenshtein
from sacrebleu import BLEU

from raytrain_ocr.vocab import Vocabulary

HIGHER_IS_BETTER = {"accuracy", "bleu", "token_accuracy"}
_NGRAM_ORDERS = (1, 2, 3, 4)

# What is made of the truth and of the prediction before they are compared.
PROTOCOLS: dict[str, Callable[[str], str]] = {
    "strict": lambda text: text,
    "paddleocr": lambda text: text.replace(" ", ""),
    "openocr": lambda text: text.replace(" ", "").lower(),
    "alphanumeric": lambda text: re.sub("[^0-9A-Za-z]", "", text).lower(),
}

Interval = tuple[float, float]  # Of 95%.
RESAMPLES = 1000
_RESAMPLED = ("cer", "bleu", "edit_distance", "token_accuracy")
_Z = 1.959964


def error_of(metrics: dict[str, float], metric: str) -> float:
    """The one number by which checkpoints and trials are ranked. Lower is better."""
    return 1 - metrics[metric] if metric in HIGHER_IS_BETTER else metrics[metric]


@dataclass
class Tally:
    counts: dict[str, float] = field(default_factory=dict)

    def add(self, **counts: float) -> None:
        for name, count in counts.items():
            self.counts[name] = self.counts.get(name, 0) + count

    def score(self, truth: str, prediction: str | None, vocab: Vocabulary) -> None:
        """Counts one sample, strictly. An unreadable image has no prediction, and is wrong."""
        wanted, got = vocab.split(truth), vocab.split(prediction or "")
        characters = len(vocab.join(wanted))
        edits = Levenshtein.distance(vocab.join(wanted), vocab.join(got))
        self.add(
            samples=1,
            exact=prediction is not None and wanted == got,
            empty=not got,
            characters=characters,
            edits=edits,
            relative_edits=edits / max(characters, 1),
            positions=max(len(wanted), len(got)),
            right_positions=sum(map(operator.eq, wanted, got)),
            wanted_tokens=len(wanted),
            **_ngram_counts(wanted, got),
        )

    def rates(self) -> dict[str, float]:
        counts = self.counts

        def rate(part: str, whole: str) -> float:
            return counts[part] / max(counts[whole], 1)

        bleu = BLEU.compute_bleu(
            correct=[int(counts[f"right_{n}grams"]) for n in _NGRAM_ORDERS],
            total=[int(counts[f"{n}grams"]) for n in _NGRAM_ORDERS],
            sys_len=int(counts["1grams"]),
            ref_len=int(counts["wanted_tokens"]),
        )
        rates = {
            "samples": counts["samples"],
            "accuracy": rate("exact", "samples"),
            "cer": rate("edits", "characters"),
            "bleu": min(bleu.score / 100, 1.0),
            "edit_distance": rate("relative_edits", "samples"),
            "token_accuracy": rate("right_positions", "positions"),
            "empty_share": rate("empty", "samples"),
        }
        if counts.get("loss_count"):
            rates["loss"] = rate("loss", "loss_count")
            rates["shuffled_loss"] = rate("shuffled_loss", "loss_count")
        return rates


def share_interval(part: float, whole: float) -> Interval:
    """Wilson's, which holds for few samples and for none wrong, where a bootstrap does not."""
    centre = part + _Z**2 / 2
    reach = _Z * math.sqrt(part * (whole - part) / whole + _Z**2 / 4)
    return max((centre - reach) / (whole + _Z**2), 0), min((centre + reach) / (whole + _Z**2), 1)


def intervals_of(groups: Sequence[Tally]) -> dict[str, Interval]:
    """From the counts of single samples, or of random groups of them, by resampling those."""
    names = list(groups[0].counts)
    counts = np.array([[group.counts[name] for name in names] for group in groups], float)
    odds = np.full(len(groups), 1 / len(groups))
    draws = np.random.default_rng(0).multinomial(len(groups), odds, RESAMPLES)
    rates = [Tally(dict(zip(names, sums, strict=True))).rates() for sums in draws @ counts]
    total = dict(zip(names, counts.sum(0).tolist(), strict=True))
    intervals = {"accuracy": share_interval(total["exact"], total["samples"])}
    for name in _RESAMPLED:
        low, high = np.quantile([rate[name] for rate in rates], [0.025, 0.975]).tolist()
        intervals[name] = low, high
    return intervals


def _ngram_counts(wanted: Sequence[str], got: Sequence[str]) -> dict[str, int]:
    counts = {}
    for n in _NGRAM_ORDERS:
        right = counts[f"{n}grams"] = max(len(got) - n + 1, 0)
        if wanted != got:
            truth, guess = (
                Counter(zip(*(tokens[start:] for start in range(n)), strict=False))
                for tokens in (wanted, got)
            )
            right = (truth & guess).total()
        counts[f"right_{n}grams"] = right
    return counts
