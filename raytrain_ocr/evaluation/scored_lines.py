"""The result for each sample of an evaluation, for the report and the confidence intervals."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.evaluation.significance import Groups
from raytrain_ocr.inference.prediction import Prediction
from raytrain_ocr.text.metrics import (
    Interval,
    SampleScore,
    Tally,
    intervals_of,
    intervals_over_pages,
)
from raytrain_ocr.text.vocab import Vocabulary

# With more samples than this, the bootstrap resamples neighbours together, to limit its cost.
PARTS = 1000


class Mistake(NamedTuple):
    """A wrong prediction. `edits` is its distance from the label, in tokens."""

    row: int
    text: str
    confidence: float
    edits: int


class Findings:
    """Collects the result of each sample. Each array has one entry per row."""

    def __init__(
        self, dataset: Dataset, vocab: Vocabulary, normalize: Callable[[str], str], groups: Groups
    ) -> None:
        self.dataset, self.vocab, self.normalize, self.groups = dataset, vocab, normalize, groups
        self.correct = np.zeros(len(dataset), bool)
        self.lengths = np.zeros(len(dataset), np.int32)
        self.confidences = np.zeros(len(dataset))
        self.texts = [""] * len(dataset)  # The predictions, before they are normalised.
        self.mistakes: list[Mistake] = []
        # Counts pairs of a true and a predicted token. A deletion or an insertion has "" for one.
        self.confusions: Counter[tuple[str, str]] = Counter()
        self._parts = [Tally() for _ in range(min(len(dataset), PARTS))]
        places = groups.numbers.argsort(kind="stable").argsort()
        self._part_of = places * len(self._parts) // len(dataset)

    def truth(self, row: int) -> str:
        """Returns the label of a row, normalised by the protocol."""
        return self.normalize(self.dataset.value("label", row))

    def record(self, row: int, prediction: Prediction | None, score: SampleScore) -> None:
        """Records one sample. An unreadable image has no prediction."""
        self._parts[self._part_of[row]].add(**score.counts)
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
        """The intervals of independent lines, widened by as much as whole pages differ."""
        page_of = np.zeros(len(self._parts), int)
        page_of[self._part_of] = self.groups.for_test(self.correct, np.ones(len(self.correct)))
        pages = defaultdict[int, Tally](Tally)
        for page, part in zip(page_of, self._parts, strict=True):
            pages[page].add(**part.counts)
        of_lines = intervals_of(self._parts)
        if not 2 <= len(pages) <= len(self._parts) / 2:
            return of_lines
        return {
            name: (min(low, of_lines[name][0]), max(high, of_lines[name][1]))
            for name, (low, high) in intervals_over_pages(list(pages.values())).items()
        }
