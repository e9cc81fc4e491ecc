"""The state of a search: which trial comes next, and what has happened to each of them."""

import logging
import math

from raytrain_ocr.config import flatten
from raytrain_ocr.data.splits import PackedData, pack_splits
from raytrain_ocr.errors import InputError
from raytrain_ocr.orchestration.cluster.job import Job
from raytrain_ocr.orchestration.cluster.resources import Allocation
from raytrain_ocr.orchestration.driver import Watcher, packs_folder
from raytrain_ocr.orchestration.search.sampler import Sampler
from raytrain_ocr.orchestration.search.space import Params, Space
from raytrain_ocr.orchestration.search.ties import store_predictions
from raytrain_ocr.orchestration.search.trials import Trial
from raytrain_ocr.orchestration.tracking.recording import Recording
from raytrain_ocr.orchestration.tracking.results import Outcome, RunStatus
from raytrain_ocr.runs.checkpoint import keep_only, saved_steps
from raytrain_ocr.runs.lease import lease_on
from raytrain_ocr.runtime.timing import CommandClock
from raytrain_ocr.training.base_model import with_base
from raytrain_ocr.training.report import Report

log = logging.getLogger(__name__)

# A trial that differs only in other keys shares the search's packed data.
_DATA_KEYS = (
    *("data.", "model.name", "model.tokenizer", "train.init_from"),
    *("model.direction", "model.bidi", "model.normalize_labels"),
)
_SHARE_NOT_PRUNED = 0.5  # With the default rungs, a trial runs half of its steps on average.


def _changes_packs(key: str) -> bool:
    return key.startswith(_DATA_KEYS) and not key.startswith("data.augment")


class Search:
    """Ray Tune drives it, through the classes in `tuner.py`."""

    def __init__(
        self,
        space: Space,
        packs: PackedData,
        trials: list[Trial],
        parent: Recording,
        watch: Watcher,
        clock: CommandClock,
    ) -> None:
        self.space, self.packs, self.trials = space, packs, trials
        self.parent, self.watch, self.clock = parent, watch, clock
        self.config, self.metric = space.config, space.config.train.metric
        self.folder, self.journal = parent.run, parent.journal
        self.lease = lease_on(self.folder)
        self._reopen_winners_without_weights()
        self._unfinished = [trial for trial in trials if not trial.has_ended]
        self.running: dict[int, Trial] = {}
        self._packs: dict[int, PackedData] = {}
        self.sampler = Sampler(space)
        self._new = self.sampler.total(trials) - len(trials)  # How many more may begin.
        if trials and self._new and not self._unfinished:
            self._suggest()  # If nothing is left to try, Ray Tune need not start.

    @property
    def remaining(self) -> int:
        return len(self._unfinished) + self._new

    def ranked(self) -> list[Trial]:
        """Returns the trials, best first."""
        return sorted(self.trials, key=lambda trial: trial.error(self.metric))

    @property
    def winner(self) -> Trial | None:
        """The best trial, or None if every trial has diverged or failed."""
        best = self.ranked()[0]
        return best if math.isfinite(best.error(self.metric)) else None

    def begin_next(self, allocation: Allocation) -> tuple[int, Job] | None:
        """Returns the number and the job of the next trial, or None if none is left."""
        while trial := self._unfinished.pop(0) if self._unfinished else self._new_trial():
            if from_scratch := not any(saved_steps(self.folder / trial.name)):
                trial.outcome, trial.curve = Outcome(), []
            trial.outcome.status, trial.outcome.reason = "running", None
            trial.store(self.folder)
            self.running[trial.number] = trial
            recording, config, packs = self.recording(trial), self.config, self.packs
            conflict = None
            try:
                config = self.space.config_of(trial.params)
                config = with_base(config) if "train.init_from" in trial.params else config
                if any(map(_changes_packs, flatten(trial.params))):
                    packs = pack_splits(config, packs_folder(config), taught=packs.taught)
            except InputError as error:  # Values that are valid alone may conflict.
                conflict = str(error)
            recording.start(trial.title, config, self.parent.key, from_scratch)
            if conflict:
                self.end(trial.number, "failed", conflict)
                continue
            self._packs[trial.number] = packs
            later = self.remaining / allocation.concurrency * _SHARE_NOT_PRUNED
            job = Job(
                config, packs, recording.run, allocation, later_trials=later, lease=self.lease
            )
            return trial.number, job
        return None

    def receive(self, number: int, report: Report) -> None:
        """Records one report of a running trial, and any that were lost before it."""
        if trial := self.running.get(number):
            for each in self.recording(trial).after_missed(report):
                self._record(trial, each)

    def _record(self, trial: Trial, report: Report) -> None:
        self.clock.add(report.seconds)
        trial.outcome.update(report)
        self.recording(trial).log(report)
        store_predictions(self.folder / trial.name, report)
        for note in report.notes:
            log.info(f"{trial.name}: {note}")
        self.watch(trial.name, report)
        if report.saved and report.saved.best_metrics and "val/samples" in report.metrics:
            trial.curve.append((100 * report.step / report.steps, trial.error(self.metric)))
            if not trial.has_ended:
                trial.store(self.folder)
        if trial.has_ended:
            self.end(trial.number, trial.outcome.status, trial.outcome.reason)

    def end(self, number: int, status: RunStatus, reason: str | None = None) -> None:
        """Records how a trial ended. Later calls for the same trial do nothing."""
        if not (trial := self.running.pop(number, None)):
            return
        outcome, recording = trial.outcome, self.recording(trial)
        outcome.status, outcome.reason = status, reason
        if trial.has_ended:
            keep_only(recording.run, {outcome.saved.step, outcome.saved.best_step})
        recording.end(outcome)
        if packs := self._packs.pop(number, None):
            recording.show_samples(outcome, packs)
        # This is last, so that the journal has every trial that has ended.
        trial.store(self.folder)
        because = f": {reason}" if reason else ""
        log.info(f"{trial.name} {status} at step {outcome.step:,}{because}".rstrip(".") + ".")
        # However it has ended, the display must learn that it no longer runs.
        self.watch(trial.name, Report(outcome.step, outcome.step, status="stopped"))

    def recording(self, trial: Trial) -> Recording:
        key = f"{self.parent.key}-{trial.number}"
        return Recording(self.journal, key, self.folder / trial.name)

    def _reopen_winners_without_weights(self) -> None:
        """Resets the best trials whose checkpoints were deleted, so that they train again."""
        for trial in self.ranked():
            if not trial.scored or saved_steps(self.folder / trial.name):
                return
            trial.outcome, trial.curve = Outcome(), []

    def _new_trial(self) -> Trial | None:
        if not (self._new and (params := self._suggest())):
            return None
        self._new -= 1
        self.trials.append(Trial(self.trials[-1].number + 1 if self.trials else 0, params))
        return self.trials[-1]

    def _suggest(self) -> Params | None:
        if not (params := self.sampler.suggest(self.trials)):
            self._new = 0
            log.info(
                f"The search needs only {len(self.trials)} trials. All other values have been "
                "tried, or have a learning rate above one that diverged."
            )
        return params
