"""Writes checkpoints on a background thread, and deletes those that are no longer needed."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from raytrain_ocr.config import Config
from raytrain_ocr.errors import RunError
from raytrain_ocr.files.location import Location
from raytrain_ocr.runs import checkpoint
from raytrain_ocr.runs.checkpoint import (
    CALIBRATION,
    LANGUAGE,
    OPTIMIZER,
    TRAINED_ON,
    WEIGHTS,
    Arrays,
    Checkpoint,
    Files,
    Progress,
)
from raytrain_ocr.text.vocab import Vocabulary
from raytrain_ocr.training.recent_metrics import KEPT, store_metrics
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
        vocab: Vocabulary,
        previous: Progress,
        trained_on: Arrays,
    ) -> None:
        self._run, self._step, self._config, self._trained_on = run, step, config, trained_on
        self._vocab, self._previous, self._newest = vocab, previous, previous
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[Report] | None = None
        self._recent: deque[Report] = deque(maxlen=KEPT)

    def remember(self, report: Report) -> None:
        """Has a report's metrics stored with the next checkpoint."""
        self._recent.append(Report(report.step, report.steps, report.metrics))

    def save(self, progress: Progress, decoding: Files, report: Report) -> list[Report]:
        """Starts to save the current weights. It blocks while the previous save is running.

        Args:
            decoding: The language model and the calibration, from the `Validator`.

        Returns:
            The report of the previous save, unless `collect` has returned it already.
        """
        step, earlier = self._step, self.collect(wait=True)
        with step.ema.applied():
            weights = _snapshot(step.model.state_dict())
        files: Files = {WEIGHTS: weights, OPTIMIZER: _snapshot(step.state()), **decoding}
        self.remember(report)
        self._pending = self._thread.submit(self._write, progress, files, report, [*self._recent])
        return earlier

    def save_base(self, base: Checkpoint, progress: Progress) -> None:
        """Copies the base to step 0. It keeps its own config, dictionary and n-grams."""
        folder = checkpoint.step_folder(self._run, 0)
        with _writing(folder, base):
            base.write(folder, progress)

    def amend(self, step: int, decoding: Files) -> None:
        """Writes that step's checkpoint again, with another language model and calibration."""
        if self._pending:
            self._pending.result()
        saved = Checkpoint.open(checkpoint.step_folder(self._run, step)).with_files(decoding)
        with _writing(saved.folder, saved):
            saved.save()

    def collect(self, wait: bool = False) -> list[Report]:
        """Returns the report of the running save once that is complete, or an empty list."""
        if self._pending is None or not (wait or self._pending.done()):
            return []
        pending, self._pending = self._pending, None
        return [pending.result()]

    def close(self) -> None:
        self._thread.shutdown()

    def _write(
        self, progress: Progress, files: Files, report: Report, recent: list[Report]
    ) -> Report:
        folder = checkpoint.step_folder(self._run, progress.step)
        if progress.step != self._newest.step:  # A stopped run may save its last step twice.
            self._previous = self._newest
        files = {**files, TRAINED_ON: self._trained_on}
        made = Checkpoint.in_memory(folder, self._config, self._vocab, progress, files)
        with _writing(folder, made):
            store_metrics(self._run, recent)
            made.save()
            # The previous checkpoint and its best stay too, in case the newest is damaged.
            kept = (progress, self._previous)
            checkpoint.keep_only(self._run, {n for p in kept for n in (p.step, p.best_step)})
        self._newest = progress
        return replace(report, saved=progress)


@contextmanager
def _writing(folder: Location, written: Checkpoint) -> Iterator[None]:
    try:
        yield
        # On S3, a file from an earlier save of this step would remain.
        for name in {LANGUAGE, CALIBRATION} - written.checksums.keys():
            (folder / name).delete()
    except OSError as error:
        raise RunError(
            f"Cannot write {folder}: {error.strerror or error}. Earlier checkpoints are "
            "intact. Fix the cause, and the same command resumes."
        ) from None


def _snapshot(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}
