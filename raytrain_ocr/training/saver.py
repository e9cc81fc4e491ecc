"""Writes checkpoints on a background thread, and deletes those that are no longer needed."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import safetensors.torch
from torch import Tensor

from raytrain_ocr import checkpoint
from raytrain_ocr.checkpoint import LANGUAGE, OPTIMIZER, TRAINED_ON, WEIGHTS, Checkpoint, Progress
from raytrain_ocr.config import Config
from raytrain_ocr.errors import RunError
from raytrain_ocr.location import Location
from raytrain_ocr.models.ctc.language_model import LanguageModel
from raytrain_ocr.training.report import Report
from raytrain_ocr.training.step import Step


class Saver:
    """Holds back the report of each checkpoint until that checkpoint is complete.

    So a search never ranks a trial by a checkpoint that does not exist.
    """

    def __init__(
        self,
        run: Location,
        step: Step,
        config: Config,
        previous: Progress,
        trained_on: dict[str, Tensor],
    ) -> None:
        self._run, self._step, self._config, self._trained_on = run, step, config, trained_on
        self._previous = self._newest = previous
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[Report] | None = None

    def save(self, progress: Progress, language: LanguageModel, report: Report) -> list[Report]:
        """Starts to save the current weights. It blocks while the previous save is running.

        Returns:
            The report of the previous save, unless `collect` has returned it already.
        """
        step = self._step
        earlier = self.collect(wait=True)
        with step.ema.applied():
            tensors = {WEIGHTS: _snapshot(step.model.state_dict())}
        tensors |= {OPTIMIZER: _snapshot(step.state()), TRAINED_ON: self._trained_on}
        tensors |= _language_file(language)
        self._pending = self._thread.submit(self._write, progress, tensors, report)
        return earlier

    def save_base(self, base: Checkpoint, progress: Progress) -> None:
        """Copies the base to step 0. It keeps its own config, dictionary and n-grams."""
        folder = checkpoint.step_folder(self._run, 0)
        with _writing(folder, LANGUAGE in base.checksums):
            base.write(folder, progress)

    def amend(self, step: int, language: LanguageModel) -> None:
        """Writes that step's checkpoint again, if it has another language model."""
        if self._pending:
            self._pending.result()
        saved = Checkpoint.open(checkpoint.step_folder(self._run, step))
        serialized = safetensors.torch.save
        stored = LanguageModel.from_checkpoint(saved)
        if serialized(stored.tensors()) == serialized(language.tensors()):
            return
        tensors = {name: saved.tensors(name) for name in saved.checksums if name != LANGUAGE}
        tensors |= _language_file(language)
        with _writing(saved.folder, LANGUAGE in tensors):
            checkpoint.save(saved.folder, saved.config, saved.vocab, saved.progress, tensors)

    def collect(self, wait: bool = False) -> list[Report]:
        """Returns the report of the running save once that is complete, or an empty list."""
        if self._pending is None or not (wait or self._pending.done()):
            return []
        pending, self._pending = self._pending, None
        return [pending.result()]

    def close(self) -> None:
        self._thread.shutdown()

    def _write(
        self, progress: Progress, tensors: dict[str, dict[str, Tensor]], report: Report
    ) -> Report:
        folder = checkpoint.step_folder(self._run, progress.step)
        if progress.step != self._newest.step:  # A stopped run may save its last step twice.
            self._previous = self._newest
        with _writing(folder, LANGUAGE in tensors):
            checkpoint.save(folder, self._config, self._step.model.vocab, progress, tensors)
            # The previous checkpoint and its best stay too, in case the newest is damaged.
            kept = (progress, self._previous)
            checkpoint.keep_only(self._run, {n for p in kept for n in (p.step, p.best_step)})
        self._newest = progress
        return replace(report, saved=progress)


def _language_file(language: LanguageModel) -> dict[str, dict[str, Tensor]]:
    tensors = language.tensors()
    return {LANGUAGE: tensors} if tensors else {}


@contextmanager
def _writing(folder: Location, has_language: bool) -> Iterator[None]:
    try:
        yield
        if not has_language:  # On S3, a file from an earlier save of this step would remain.
            (folder / LANGUAGE).delete()
    except OSError as error:
        raise RunError(
            f"Cannot write {folder}: {error.strerror or error}. Earlier checkpoints are "
            "intact. Fix the cause, and the same command resumes."
        ) from None


def _snapshot(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}
