"""Validation during a run: on a sample while the model keeps improving, and then in full."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytrain_ocr.config.schema import TrainConfig
from raytrain_ocr.data.loading.store import ImageStore
from raytrain_ocr.data.storage.dataset import Rows
from raytrain_ocr.decoding.calibration import Calibration, features
from raytrain_ocr.decoding.decoded import Decoded, TextDecoder
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.evaluation.with_loss import score_with_loss
from raytrain_ocr.inference.torch_engine import batch_pixels
from raytrain_ocr.networks.recognizer import Recognizer
from raytrain_ocr.runs.checkpoint import CALIBRATION, LANGUAGE, Checkpoint, Files, Progress
from raytrain_ocr.text.metrics import SampleScore, Tally, error_of
from raytrain_ocr.training.hardware import autocast
from raytrain_ocr.training.prepared_data import PreparedData
from raytrain_ocr.training.step import Step

Scores = dict[str, float]
Weights = dict[str, Tensor]

VALIDATIONS = 8  # In a run with `train.validate_every: auto`.
# A quick validation has this share of the number of samples trained on since the last validation.
# Predicting a sample costs about a third of training on it.
QUICK_SHARE = 0.125
FEWEST_QUICK_SAMPLES = 256
# Where a run chooses how often to validate in full, it trains on at least so many samples for each
# that it validates. Patience needs more validations than a run of a fixed length does.
TRAINED_PER_VALIDATED, TRAINED_PER_VALIDATED_WITH_PATIENCE = 12, 4


class Candidate(NamedTuple):
    """The newest checkpoint, as long as it has had only a quick validation."""

    step: int
    weights: Weights
    quick_error: float | None  # After a resume it is None, and is computed when needed.


class Line(NamedTuple):
    fingerprint: int
    decoded: Decoded
    correct: bool


class Validation(NamedTuple):
    """The result of one decoder."""

    scores: Scores
    calibration: Calibration
    predictions: dict[int, str]  # By the image's fingerprint.


class Validator:
    """Scores the model, keeps track of the best checkpoint, and chooses whether n-grams are kept.

    Each validation also calibrates the confidence, for the checkpoint that it has scored.

    A full validation scores all validation rows in fp32, as `eval` does. A quick one scores a fixed
    sample of them in the training precision, and its score never counts as the best.

    Validations are quick until the quick score gets worse for the first time. The checkpoint before
    that is then validated in full, and so is every later one. So only the newest checkpoint can be
    better than the recorded best, and a resumed run needs no other state.
    """

    def __init__(
        self,
        model: Recognizer,
        step: Step,
        data: PreparedData,
        train: TrainConfig,
        steps: int,
        progress: Progress,
        rungs: Sequence[float] | None,
        had_ngrams: bool,
        calibration: Calibration,
        amend: Callable[[int, Files], None],
        notes: list[str],
    ) -> None:
        """
        Args:
            steps: The length of the whole run.
            rungs: For a trial, the percentages of `steps` at which it may be pruned; else None.
            had_ngrams: Whether the checkpoint that the run resumes from has n-grams.
            calibration: That checkpoint's, which holds until the next validation.
            amend: Gives a saved checkpoint the `decoding_files` of its full validation.
            notes: Receives a message for the user whenever the choice of n-grams changes.
        """
        self._step, self._model, self._dist = step, model, step.dist
        self._images, self._rows, self._metric = data.val_images, data.val_rows, train.metric
        pixels = int(batch_pixels(self._dist.device) * self._dist.gpu_share)
        # The ranks divide the batches among them, so all must use the same batch size.
        self._batch_pixels = min(self._dist.all_gather(pixels))

        self._with_ngrams, self._amend = data.language, amend
        without = data.language.without_ngrams
        languages = [data.language, without] if data.language.ngrams else [data.language]
        self._decoders = [self._model.build_decoder(language) for language in languages]
        # The language model that the latest validation has chosen for its checkpoint.
        self.language = data.language if had_ngrams else without
        self._calibration = calibration
        self._comparison = ""  # The two scores behind that choice, in words.
        self._announced: LanguageModel | None = None
        self._notes, self._is_trial = notes, rungs is not None
        self._predictions: dict[int, str] = {}  # Those of the latest validation.
        self._best_predictions: dict[int, str] = {}

        self._steps, self._full_at = steps, [100, *(rungs or ())]  # In percent of the steps.
        self._interval = _interval(train, steps, data, self._is_trial)
        # Patience counts validations, so all of them must be full.
        may_be_quick = train.validate_every == "auto" and not train.patience
        self._sample = self._quick_rows(self._interval * train.batch_size) if may_be_quick else None
        # A `best_step` above 0 means that there was a full validation. In a single run, the quick
        # phase is then over. In a trial it is not, because each rung forces a full validation.
        self._quick = self._sample is not None and (rungs is not None or not progress.best_step)
        self._candidate: Candidate | None = None
        # After a resume, the newest checkpoint may still lack its full validation.
        unscored = self._quick or not progress.best_step
        if unscored and progress.step not in (0, progress.best_step):
            with step.checkpoint_weights():
                self._candidate = Candidate(progress.step, self._copy_of_weights(), None)

    @property
    def needs_every_checkpoint(self) -> bool:
        """Whether each save needs a validation. Otherwise it could delete the best checkpoint."""
        return self._quick or self._candidate is not None

    @property
    def decoding_files(self) -> Files:
        """The language model and the calibration of the latest validation."""
        return {LANGUAGE: self.language.arrays(), CALIBRATION: self._calibration.arrays()}

    def is_due(self, done: int) -> bool:
        return done % self._interval == 0 or done == self._steps

    def take_predictions(self) -> dict[int, str]:
        """Returns a trial's best predictions, if they are new. A search compares its trials so."""
        taken, self._best_predictions = self._best_predictions, {}
        return taken if self._is_trial else {}

    def validate(self, progress: Progress, done: int) -> tuple[Scores, Progress]:
        """Returns the scores after `done` steps, and `progress` with the best checkpoint so far."""
        last, now = (100 * step / self._steps for step in (progress.step, done))
        must_be_full = any(last < percent <= now for percent in self._full_at)
        with self._step.checkpoint_weights():
            # Before a full validation, a quick one is only useful to rule out the candidate.
            if self._quick and (self._candidate or not must_be_full):
                scores = self._validate_quickly(done, must_be_full)
                if self._quick and not must_be_full:
                    return scores, progress
            progress = self.validate_candidate(progress)
            scores = self._scores(quick=False)
        return scores, self._update_best(progress, done, scores)

    def validate_base(self, base: Checkpoint, progress: Progress) -> tuple[Checkpoint, Progress]:
        """Scores and calibrates the base. In the returned `progress`, it is the best."""
        model = base.network().place(self._dist.device)
        decoder = model.build_decoder(LanguageModel.from_checkpoint(base))
        images = ImageStore(self._images.dataset, model.image)
        (found,) = self._evaluate(model, [decoder], images, self._rows, "fp32")
        scores, calibration, self._best_predictions = found
        calibrated = base.with_files({CALIBRATION: calibration.arrays()})
        return calibrated, replace(progress, best_step=0, best_metrics=scores, base_metrics=scores)

    def validate_candidate(self, progress: Progress) -> Progress:
        """Validates the candidate in full, if there is one. Returns the updated `progress`."""
        candidate, self._candidate = self._candidate, None
        if candidate is None:
            return progress
        with self._weights_loaded(candidate.weights):
            progress = self._update_best(progress, candidate.step, self._scores(quick=False))
        if progress.best_step == candidate.step:
            self._amend(candidate.step, self.decoding_files)
        return progress

    def _validate_quickly(self, done: int, full_follows: bool) -> Scores:
        """Replaces the candidate if these weights are no worse, or else ends the quick phase."""
        before = self._candidates_error()
        scores = self._scores(quick=True)
        if not are_finite(scores) or (error := error_of(scores, self._metric)) > before:
            self._quick = False
        elif full_follows:
            self._candidate = None
        else:
            self._candidate = Candidate(done, self._copy_of_weights(), error)
        return scores

    def _quick_rows(self, trained_between: int) -> Rows | None:
        """Returns the rows of a quick validation, or None if it would not be quicker."""
        size = max(round(QUICK_SHARE * trained_between), FEWEST_QUICK_SAMPLES)
        if size < len(self._rows) / 2:
            return np.random.default_rng(0).permutation(self._rows)[:size]
        return self._rows if self._dist.on_gpu and self._step.precision != "fp32" else None

    def _candidates_error(self) -> float:
        if self._candidate is None:
            return math.inf
        if self._candidate.quick_error is not None:
            return self._candidate.quick_error
        with self._weights_loaded(self._candidate.weights):
            return error_of(self._scores(quick=True), self._metric)

    def _update_best(self, progress: Progress, step: int, scores: Scores) -> Progress:
        error = error_of(scores, self._metric)
        best = error_of(progress.best_metrics, self._metric) if progress.best_metrics else math.inf
        # Of two equal checkpoints the later one wins, but the base stays until it is beaten.
        if not are_finite(scores) or best < error or (best == error and progress.best_step == 0):
            return progress
        # A note is made only when the choice changes, so the last one is about the best model.
        if self._comparison and self.language is not self._announced:
            choice = "keeps them" if self.language.ngrams else "leaves them out"
            self._notes.append(f"At step {step:,}, {self._comparison}, so the model {choice}.")
            self._announced = self.language
        self._best_predictions = self._predictions
        return replace(progress, best_step=step, best_metrics=scores)

    def _scores(self, quick: bool) -> Scores:
        """Returns the better of the scores with and without n-grams, and sets `decoding_files`."""
        metric, precision = self._metric, self._step.precision if quick else "fp32"
        rows = self._sample if quick and self._sample is not None else self._rows
        found = self._evaluate(self._model, self._decoders, self._images, rows, precision)
        chosen = found[0]
        if len(found) > 1:
            scores, plain = (result.scores for result in found)
            helps = error_of(scores, metric) < error_of(plain, metric)
            self.language = self._with_ngrams if helps else self._with_ngrams.without_ngrams
            self._comparison = (
                f"{metric} is {scores[metric]:.4f} with n-grams and {plain[metric]:.4f} without"
            )
            chosen = found[0 if helps else 1]
        self._calibration, self._predictions = chosen.calibration, chosen.predictions
        return chosen.scores

    def _evaluate(
        self,
        model: Recognizer,
        decoders: list[TextDecoder],
        images: ImageStore,
        rows: Rows,
        precision: str,
    ) -> list[Validation]:
        """The model runs uncompiled, so that a full validation gives the scores of `eval`."""
        dist, outcomes = self._dist, [list[Line]() for _ in decoders]
        fingerprints = images.dataset.column("fingerprint")

        def on_sample(decoder: int, row: int, decoded: Decoded | None, score: SampleScore) -> None:
            if decoded:
                outcomes[decoder].append(Line(int(fingerprints[row]), decoded, score.correct))

        with autocast(precision, dist.device), torch.compiler.set_stance("force_eager"):
            share = dist.rank, dist.world_size
            tallies = score_with_loss(
                model, decoders, images, rows, *share, str, on_sample, self._batch_pixels
            )
        return list(map(self._over_all_ranks, tallies, outcomes))

    def _over_all_ranks(self, own: Tally, lines: list[Line]) -> Validation:
        texts = {line.fingerprint: line.decoded.text for line in lines}
        own_inputs = features([line.decoded for line in lines])
        parts = self._dist.all_gather((own.counts, own_inputs, [x.correct for x in lines], texts))
        tally, (counts, inputs, correct, predictions) = Tally(), zip(*parts, strict=True)
        for of_one_rank in counts:
            tally.add(**of_one_rank)
        calibration = Calibration.fit(np.concatenate(inputs), np.concatenate(correct))
        return Validation(tally.rates(), calibration, reduce(operator.or_, predictions))

    @contextmanager
    def _weights_loaded(self, weights: Weights) -> Iterator[None]:
        own = self._copy_of_weights()
        self._model.load_state_dict(weights)
        try:
            yield
        finally:
            self._model.load_state_dict(own)

    def _copy_of_weights(self) -> Weights:
        return {name: t.to("cpu", copy=True) for name, t in self._model.state_dict().items()}


def _interval(train: TrainConfig, steps: int, data: PreparedData, is_trial: bool) -> int:
    """Returns the number of steps from one validation to the next."""
    if train.validate_every != "auto":
        return train.validate_every
    count, rows = VALIDATIONS, len(data.val_rows)
    if train.steps == "auto" and not is_trial:
        # Such a run may be short beside its validation, which must not take over.
        count = min(max(steps * train.batch_size // (TRAINED_PER_VALIDATED * rows), 1), count)
    interval = math.ceil(steps / count)
    if train.patience:
        epoch = max(len(data.audit.usable), TRAINED_PER_VALIDATED_WITH_PATIENCE * rows)
        interval = min(interval, math.ceil(epoch / train.batch_size))
    return max(interval, train.log_every)


def are_finite(scores: Scores) -> bool:
    return math.isfinite(scores.get("loss", 0))
