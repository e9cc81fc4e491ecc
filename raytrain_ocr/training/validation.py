"""Validates during a run: quickly while the model keeps improving, and then as `eval` does."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytrain_ocr.checkpoint import Progress
from raytrain_ocr.data.loading.store import ImageStore
from raytrain_ocr.data.storage.dataset import Rows
from raytrain_ocr.inference.evaluate import batch_pixels, evaluate
from raytrain_ocr.metrics import Tally, error_of
from raytrain_ocr.models import build_decoder
from raytrain_ocr.models.ctc.language_model import LanguageModel
from raytrain_ocr.training.hardware import autocast
from raytrain_ocr.training.step import Step

Scores = dict[str, float]
Weights = dict[str, Tensor]

# Of the samples trained on between two validations. Predicting costs about a third of training.
QUICK_SHARE = 0.125
FEWEST_QUICK_SAMPLES = 256


class Candidate(NamedTuple):
    """The newest checkpoint, while it has had only a quick validation."""

    step: int
    weights: Weights
    quick_error: float | None  # None after a resume, until it is needed.


class Validator:
    """A quick validation takes a fixed sample of the rows, in the precision of training.

    Its score is never recorded as the best. The first time that it gets worse, the checkpoint
    before is validated in full, and so is every later one. So the only checkpoint that may be
    better than the recorded best is the newest, and a resumed run needs no other state.

    Every validation also decides whether its checkpoint stores the n-grams.
    """

    def __init__(
        self,
        step: Step,
        images: ImageStore,
        rows: Rows,
        progress: Progress,
        trained_between: int | None,
        trial: bool,
        counted: LanguageModel,
        had_ngrams: bool,
        amend: Callable[[int, LanguageModel], None],
    ) -> None:
        """
        Args:
            trained_between: The samples between two validations. None makes all of them full.
            counted: The n-grams and the lexicon of the training data.
            had_ngrams: Whether the checkpoint that the run resumes from has n-grams.
            amend: Gives a step's saved checkpoint the language that its full validation chose.
        """
        self._counted, self._amend = counted, amend
        languages = [counted, counted.without_ngrams] if counted.ngrams else [counted]
        self._decoders = [build_decoder(step.model, language) for language in languages]
        # What the latest validation chose for its checkpoint, and the scores that it chose by.
        self.language = counted if had_ngrams else counted.without_ngrams
        self._comparison = ""
        self._announced: LanguageModel | None = None
        self._notes: list[str] = []
        self._step, self._images, self._rows = step, images, rows
        self._metric = step.config.train.metric
        share = step.config.cluster.gpus_per_worker
        pixels = int(batch_pixels(step.group.device) * (1 if share == "auto" else share))
        # Ranks share out the batches, so they must cut the same ones, whatever their GPUs.
        self._batch_pixels = min(step.group.gather(pixels))
        self._candidate: Candidate | None = None
        self._sample: Rows | None = None
        if trained_between:
            size = max(round(QUICK_SHARE * trained_between), FEWEST_QUICK_SAMPLES)
            if size < len(rows) / 2:
                self._sample = np.random.default_rng(0).permutation(rows)[:size]
            elif step.group.device.type == "cuda" and step.precision != "fp32":
                self._sample = rows
        # A run has a best step once its score has worsened. A trial has one from its first rung on.
        self._quick = self._sample is not None and (trial or not progress.best_step)
        unscored = self._quick or not progress.best_step
        if unscored and progress.step not in (0, progress.best_step):
            with self._saved_weights():
                self._candidate = Candidate(progress.step, self._copy_of_weights(), None)

    @property
    def needs_every_checkpoint(self) -> bool:
        """Whether a checkpoint may be saved only with a validation, lest the best one be lost."""
        return self._quick or self._candidate is not None

    def take_notes(self) -> tuple[str, ...]:
        taken, self._notes = tuple(self._notes), []
        return taken

    def validate(self, progress: Progress, done: int, full: bool) -> tuple[Scores, Progress]:
        """The scores after `done` steps, and `progress` with the best checkpoint so far."""
        with self._saved_weights():
            if self._quick and (self._candidate or not full):
                before = self._candidates_error()
                scores = self._scores(quick=True)
                if not are_finite(scores) or error_of(scores, self._metric) > before:
                    self._quick = False
                elif full:
                    self._candidate = None
                else:
                    error = error_of(scores, self._metric)
                    self._candidate = Candidate(done, self._copy_of_weights(), error)
                    return scores, progress
            progress = self.settle(progress)
            scores = self._scores(quick=False)
        return scores, self._ranked(progress, done, scores)

    def settle(self, progress: Progress) -> Progress:
        """Validates the candidate in full, if there is one."""
        candidate, self._candidate = self._candidate, None
        if candidate is None:
            return progress
        with self._loaded(candidate.weights):
            progress = self._ranked(progress, candidate.step, self._scores(quick=False))
        if progress.best_step == candidate.step:
            self._amend(candidate.step, self.language)
        return progress

    def _candidates_error(self) -> float:
        if self._candidate is None:
            return math.inf
        if self._candidate.quick_error is not None:
            return self._candidate.quick_error
        with self._loaded(self._candidate.weights):
            return error_of(self._scores(quick=True), self._metric)

    def _ranked(self, progress: Progress, step: int, scores: Scores) -> Progress:
        best = error_of(progress.best_metrics, self._metric) if progress.best_step else math.inf
        if not are_finite(scores) or best < error_of(scores, self._metric):
            return progress
        # Only a change is told, so the last note holds for the best checkpoint.
        if self._comparison and self.language is not self._announced:
            choice = "keeps them" if self.language.ngrams else "leaves them out"
            self._notes.append(f"At step {step:,}, {self._comparison}, so the model {choice}.")
            self._announced = self.language
        return replace(progress, best_step=step, best_metrics=scores)

    def _scores(self, quick: bool) -> Scores:
        """With the n-grams if those gain, and without them if not. Sets `language` to match.

        Full ones are in fp32 and uncompiled, so that they are the ones that `eval` gives.
        """
        step, group, metric = self._step, self._step.group, self._metric
        counted = self._counted
        rows = self._sample if quick and self._sample is not None else self._rows
        with (
            autocast(step.precision if quick else "fp32", group.device),
            torch.compiler.set_stance("force_eager"),
            _without_cudnn_tuning(),
        ):
            share, *without_ngrams = evaluate(
                step.model,
                self._decoders,
                self._images,
                rows,
                group.rank,
                group.size,
                pixels=self._batch_pixels,
            )
        scores = self._summed(share)
        if not without_ngrams:
            return scores
        plain = self._summed(*without_ngrams)
        gains = error_of(scores, metric) < error_of(plain, metric)
        self.language = counted if gains else counted.without_ngrams
        self._comparison = (
            f"{metric} is {scores[metric]:.4f} with n-grams and {plain[metric]:.4f} without"
        )
        return scores if gains else plain

    def _summed(self, share: Tally) -> Scores:
        """The same on every rank, so that all of them decide alike."""
        tally = Tally()
        for counts in self._step.group.gather(share.counts):
            tally.add(**counts)
        return tally.rates()

    @contextmanager
    def _saved_weights(self) -> Iterator[None]:
        """What a checkpoint would hold: the average, with the first rank's BatchNorm."""
        step = self._step
        step.group.copy_from_first(step.statistics)
        with step.average.applied():
            step.group.copy_from_first(step.statistics)
            yield

    @contextmanager
    def _loaded(self, weights: Weights) -> Iterator[None]:
        own = self._copy_of_weights()
        self._step.model.load_state_dict(weights)
        try:
            yield
        finally:
            self._step.model.load_state_dict(own)

    def _copy_of_weights(self) -> Weights:
        return {name: t.to("cpu", copy=True) for name, t in self._step.model.state_dict().items()}


def are_finite(scores: Scores) -> bool:
    return math.isfinite(scores.get("loss", 0))


@contextmanager
def _without_cudnn_tuning() -> Iterator[None]:
    """Each bucket's last batch has a shape of its own, and tuning for it would never pay."""
    tuned, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = tuned
