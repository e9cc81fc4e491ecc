"""Reads every line of a dataset with a model, and keeps the score of each."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

import numpy as np
from rapidfuzz.distance import Levenshtein

from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.decoding.decoded import Decoded
from raytrain_ocr.evaluation.significance import Groups
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.inference.fetching import samples_of
from raytrain_ocr.inference.pipeline import Pipeline
from raytrain_ocr.inference.prediction import Prediction, ProgressCallback
from raytrain_ocr.runtime.progress import Bar
from raytrain_ocr.text.metrics import (
    Interval,
    SampleScore,
    Tally,
    intervals_of,
    intervals_over_pages,
)

# With more samples than this, the bootstrap resamples neighbours together, to limit its cost.
PARTS = 1000


class ScoredLines:
    """Each array has one entry per row, and `tally` has the counts of all."""

    def __init__(
        self,
        engine: Engine,
        dataset: Dataset,
        normalize: Callable[[str], str],
        groups: Groups,
        watch: ProgressCallback | None,
    ) -> None:
        self.dataset, self.normalize, self.groups = dataset, normalize, groups
        self.vocab, self._watch = engine.vocab, watch
        self.correct = np.zeros(len(dataset), bool)
        self.lengths = np.zeros(len(dataset), np.int32)
        self.edits = np.zeros(len(dataset), np.int32)  # In tokens. An unreadable image has 0.
        self.confidences = np.zeros(len(dataset))
        self.texts = [""] * len(dataset)  # The predictions, before they are normalised.
        self._parts = [Tally() for _ in range(min(len(dataset), PARTS))]
        places = groups.numbers.argsort(kind="stable").argsort()
        self._part_of = places * len(self._parts) // len(dataset)
        with Bar("Reading", len(dataset)) as self._bar:
            self.tally = self._read(engine) if engine.is_concurrent else self._validate(engine)

    def truth(self, row: int) -> str:
        """Returns the label of a row, normalised by the protocol."""
        return self.normalize(self.dataset.value("label", row))

    def prediction(self, row: int) -> str:
        return self.normalize(self.texts[row])

    def _read(self, engine: Engine) -> Tally:
        tally = Tally()
        for row, result in enumerate(Pipeline(engine)(samples_of(self.dataset.whole()))):
            found = None if result.error else Prediction(result.text or "", result.confidence or 0)
            text = found and self.normalize(found.text)
            self._record(row, found, tally.score(self.truth(row), text, self.vocab))
        return tally

    def _validate(self, engine: Engine) -> Tally:
        """Scores a network in PyTorch as training does, so that it has the same loss too."""
        from raytrain_ocr.data.loading.store import ImageStore
        from raytrain_ocr.evaluation.with_loss import score_with_loss
        from raytrain_ocr.inference.torch_engine import TorchEngine

        def record(_: int, row: int, line: Decoded | None, score: SampleScore) -> None:
            self._record(row, line and Prediction(line.text, *engine.calibration([line])), score)

        assert isinstance(engine, TorchEngine)
        store, rows = ImageStore(self.dataset, engine.model.image), self.dataset.whole().rows
        (tally,) = score_with_loss(
            engine.model, [engine.decoder], store, rows, normalize=self.normalize, on_sample=record
        )
        return tally

    def _record(self, row: int, prediction: Prediction | None, score: SampleScore) -> None:
        """An unreadable image has no prediction."""
        self._bar.advance()
        if self._watch:
            self._watch(self._bar.done, self._bar.total)
        self._parts[self._part_of[row]].add(**score.counts)
        self.lengths[row] = len(score.expected)
        if prediction is None:
            return
        self.correct[row], self.confidences[row] = score.correct, prediction.confidence
        self.texts[row] = prediction.text
        self.edits[row] = Levenshtein.distance(score.expected, score.predicted)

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
