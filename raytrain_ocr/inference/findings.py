"""The result for each sample of an evaluation, for the report and the confidence intervals."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.inference.results import Prediction
from raytrain_ocr.metrics import Interval, SampleScore, Tally, intervals_of
from raytrain_ocr.vocab import Vocabulary

# With more samples than this, the bootstrap resamples random groups of them, to limit its cost.
GROUPS = 1000


class Mistake(NamedTuple):
    """A wrong prediction. `edits` is its distance from the label, in tokens."""

    row: int
    text: str
    confidence: float
    edits: int


class Findings:
    """Collects the result of each sample. Each array has one entry per row."""

    def __init__(
        self, dataset: Dataset, vocab: Vocabulary, normalize: Callable[[str], str]
    ) -> None:
        self.dataset, self.vocab, self.normalize = dataset, vocab, normalize
        self.correct = np.zeros(len(dataset), bool)
        self.lengths = np.zeros(len(dataset), np.int32)
        self.confidences = np.zeros(len(dataset))
        self.texts = [""] * len(dataset)  # The predictions, before they are normalised.
        self.mistakes: list[Mistake] = []
        # Counts pairs of a true and a predicted token. A deletion or an insertion has "" for one.
        self.confusions: Counter[tuple[str, str]] = Counter()
        self._groups = [Tally() for _ in range(min(len(dataset), GROUPS))]
        self._group_of = np.random.default_rng(0).permutation(len(dataset)) % GROUPS

    def truth(self, row: int) -> str:
        """Returns the label of a row, normalised by the protocol."""
        return self.normalize(self.dataset.value("label", row))

    def record(self, row: int, prediction: Prediction | None, score: SampleScore) -> None:
        """Records one sample. An unreadable image has no prediction."""
        self._groups[self._group_of[row]].add(**score.counts)
        self.lengths[row] = len(score.expected)
        if prediction is None:
            return
        self.correct[row], self.confidences[row] = score.correct, prediction.confidence
        self.texts[row] = prediction.text
        if edits := Levenshtein.editops(score.expected, score.predicted):
            text = self.normalize(prediction.text)
            self.mistakes.append(Mistake(row, text, prediction.confidence, len(edits)))
            self.confusions.update(
                (
                    "" if edit.tag == "insert" else score.expected[edit.src_pos],
                    "" if edit.tag == "delete" else score.predicted[edit.dest_pos],
                )
                for edit in edits
            )

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        return intervals_of(self._groups)
