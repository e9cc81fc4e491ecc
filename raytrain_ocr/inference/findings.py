"""What a model made of each labelled sample."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.metrics import Interval, Tally, intervals_of
from raytrain_ocr.models.recognizer import Prediction
from raytrain_ocr.vocab import Vocabulary

GROUPS = 1000  # Beyond this many samples, random groups are resampled, at a bounded cost.


class Misreading(NamedTuple):
    row: int
    text: str
    confidence: float
    edits: int


class Findings:
    def __init__(self, dataset: Dataset, vocab: Vocabulary, fold: Callable[[str], str]) -> None:
        self.dataset, self.vocab, self.fold = dataset, vocab, fold
        self.right = np.zeros(len(dataset), bool)
        self.lengths = np.zeros(len(dataset), np.int32)
        self.confidences = np.zeros(len(dataset), np.float32)
        self.misreadings: list[Misreading] = []
        # A true token and what was read in its place. One that was dropped or added faces "".
        self.confusions: Counter[tuple[str, str]] = Counter()
        self._groups = [Tally() for _ in range(min(len(dataset), GROUPS))]
        self._group_of = np.random.default_rng(0).permutation(len(dataset)) % GROUPS

    def truth(self, row: int) -> str:
        return self.fold(self.dataset.value("label", row))

    def record(self, row: int, prediction: Prediction | None) -> None:
        """An unreadable image has no prediction."""
        truth, text = self.truth(row), self.fold(prediction.text) if prediction else None
        self._groups[self._group_of[row]].score(truth, text, self.vocab)
        wanted = self.vocab.split(truth)
        self.lengths[row] = len(wanted)
        if prediction is None or text is None:
            return
        got = self.vocab.split(text)
        self.right[row], self.confidences[row] = wanted == got, prediction.confidence
        if edits := Levenshtein.editops(wanted, got):
            self.misreadings.append(Misreading(row, text, prediction.confidence, len(edits)))
            self.confusions.update(
                (
                    "" if edit.tag == "insert" else wanted[edit.src_pos],
                    "" if edit.tag == "delete" else got[edit.dest_pos],
                )
                for edit in edits
            )

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        return intervals_of(self._groups)
