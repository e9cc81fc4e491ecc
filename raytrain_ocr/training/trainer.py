"""The training loop. It is a generator, which Ray's workers, `bench` and the tests all iterate."""

import math
import socket
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import replace
from typing import cast

import torch

from raytrain_ocr.config import Config, with_values
from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.decoding.calibration import Calibration
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.files.location import Location
from raytrain_ocr.networks.ctc.recognizer import CtcRecognizer
from raytrain_ocr.runs.checkpoint import (
    OPTIMIZER,
    WEIGHTS,
    Checkpoint,
    Progress,
    latest_valid_checkpoint,
)
from raytrain_ocr.runtime.timing import Stopwatch
from raytrain_ocr.training.acceleration.accelerated_step import AcceleratedStep
from raytrain_ocr.training.acceleration.compiling import Choices
from raytrain_ocr.training.acceleration.memory import largest_micro_batch
from raytrain_ocr.training.acceleration.warm_up import warm_up
from raytrain_ocr.training.base_model import with_decoding_of
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.hardware import (
    DTYPES,
    common_precision,
    peak_memory_bytes,
    prepare_process,
    resolve_precision,
)
from raytrain_ocr.training.health import Health
from raytrain_ocr.training.log_window import Window
from raytrain_ocr.training.optim import learning_rate
from raytrain_ocr.training.patience import count_validation, plateau
from raytrain_ocr.training.plan import Plan, WorkerCache, make_plan
from raytrain_ocr.training.rehearsal import Rehearsal
from raytrain_ocr.training.report import LoopStatus, Report
from raytrain_ocr.training.saver import Saver
from raytrain_ocr.training.step import Step
from raytrain_ocr.training.validation import Validator, are_finite


def fit(
    config: Config,
    packs: PackedData,
    folder: Location,
    dist: DistributedContext,
    should_stop: Callable[[], bool] = lambda: False,
    cache: WorkerCache | None = None,
    later_trials: float | None = None,
    validate_base: bool = True,
) -> Generator[Report]:
    """Trains one rank of the run in `folder`, from its newest checkpoint if it has one.

    Args:
        should_stop: Is asked at each log. If it returns True, the run saves a checkpoint and ends.
        cache: Work that the driver or an earlier trial has done already.
        later_trials: In a search, how many more trials this process can expect to run. It is None
            for a single run.
        validate_base: Whether `train.init_from` is scored, and saved as the checkpoint to beat.

    Yields:
        A report before the first step and at each log. The first rank's last one has the outcome.
    """
    prepare_process(dist.device)  # This comes first, since threads inherit its settings.
    cache = cache or WorkerCache()
    resumed, damaged = latest_valid_checkpoint(folder)
    plan = make_plan(config, packs, resumed, cache)
    trainer = Trainer(plan, dist, resumed, cache.compiled)
    del resumed  # It holds the bytes of its files.

    progress, stopwatch = trainer.progress, trainer.stopwatch
    notes = (*(f"Skipping a damaged checkpoint: {why}" for why in damaged), *trainer.take_notes())
    status = _status(finished=plan.is_finished(progress), stopped=False)
    stopwatch.lap("start_up")
    yield Report(progress.step, plan.steps, {}, notes, trainer.settings, status, saved=progress)
    if status == "finished":
        return

    base = None
    # With another tokenizer, the base's scores would count other things.
    if validate_base and plan.base and plan.base.vocab.tokenizer == packs.vocab.tokenizer:
        base = with_decoding_of(plan.base, plan.model_config, packs.lexicon)
    with closing(trainer.train(folder, should_stop, later_trials, base)) as reports:
        for report in reports:
            stopwatch.lap("saving" if report.saved else "steps")
            yield replace(report, seconds=stopwatch.take())
            # The caller may hold a report with a checkpoint until the search has ranked it.
            stopwatch.lap("saving" if report.saved else "steps")


class Trainer:
    """The second half of the set-up: it puts a plan on one rank's device, and then trains."""

    def __init__(
        self,
        plan: Plan,
        dist: DistributedContext,
        resumed: Checkpoint | None = None,
        compiled: Choices | None = None,
    ) -> None:
        """Call `prepare_process` first. Every rank must call this, since they agree on settings."""
        # Ranks may have different GPUs, so each `auto` takes the value that suits them all.
        so_far = resumed.config.train.precision if resumed else None
        precision = resolve_precision(plan.config.train.precision, dist.device, so_far)
        self.precision = common_precision(dist.all_gather(precision))
        kernel_error = None
        if dist.on_gpu:
            kernel_error = warm_up(dist.device, DTYPES[self.precision], plan.data.language)

        # Checkpoints store this config, so it has the precision and the model's resolved settings.
        config = with_values(plan.config, {"train.precision": self.precision})
        self.config = config = config.model_copy(update={"model": plan.model_config})
        self.dist, self.data, self.steps = dist, plan.data, plan.steps
        self.notes: list[str] = []  # For the user, with the next report.
        self.stopwatch = Stopwatch()

        self.model = plan.model
        self.progress = resumed.progress if resumed else Progress()
        self._resumed_with_ngrams = bool(resumed and LanguageModel.from_checkpoint(resumed).ngrams)
        self._calibration = Calibration.from_checkpoint(resumed) if resumed else Calibration()
        self._seen = self.data.seen_images().joined(SeenImages.of(resumed or plan.base))
        if resumed:
            self.model.load_state_dict(resumed.tensors(WEIGHTS))
            self.notes.append(f"Resuming from step {self.progress.step:,}.")
            if self.precision != resolve_precision(plan.config.train.precision, dist.device):
                self.notes.append(f"It stays in {self.precision}, unless train.precision is set.")
        self.model.place(dist.device)

        wants_graphs = config.train.graph and self.model.is_capturable
        use_graphs = all(dist.all_gather(wants_graphs and dist.supports_cuda_graphs))
        micro_batch_size = self._choose_micro_batch_size(use_graphs)
        self.progress = replace(self.progress, micro_batch_size=micro_batch_size)
        self.loader = plan.loader(micro_batch_size, dist)

        refine_after = plan.steps * (1 - config.train.refine) if config.train.refine else math.inf
        rehearsal = None
        if config.model.rehearses:
            rehearsal = Rehearsal(cast(CtcRecognizer, self.model), self.data.audit.labels.counts())
        # `fast_step` is the one that the loop calls. It wraps `plain_step` in the fast paths.
        self.plain_step = Step(self.model, config, self.precision, dist, refine_after, rehearsal)
        if resumed:
            self.plain_step.load_state(resumed.tensors(OPTIMIZER))
        self.fast_step = AcceleratedStep(
            self.plain_step,
            config.train.compile,
            use_graphs,
            kernel_error,
            {} if compiled is None else compiled,
            self.notes,
            self.stopwatch,
        )
        self.settings = self._resolved_settings() | self.fast_step.settings

    def train(
        self,
        folder: Location,
        should_stop: Callable[[], bool],
        later_trials: float | None,
        base: Checkpoint | None = None,
    ) -> Generator[Report]:
        """Validates `base`, and runs the remaining steps. `fit` describes the other arguments."""
        config, dist, stopwatch, steps = self.config, self.dist, self.stopwatch, self.steps
        is_first_rank = dist.rank == 0  # Only it writes checkpoints.
        is_trial = later_trials is not None
        seen = self._seen.arrays()
        saver = Saver(folder, self.plain_step, config, self.model.vocab, self.progress, seen)
        validator = Validator(
            self.model,
            self.plain_step,
            self.data,
            config.train,
            steps,
            self.progress,
            rungs=config.tune.rungs() if is_trial else None,
            had_ngrams=self._resumed_with_ngrams,
            calibration=self._calibration,
            amend=saver.amend if is_first_rank else lambda *_: None,
            notes=self.notes,
        )
        if base:
            yield self._start_from(base, validator, saver)
        health = Health(scales_loss=self.precision == "fp16")
        # On a GPU, the step needs one core and the others decode images. On a CPU it uses them all.
        spare_cores = torch.get_num_threads() - 1 if dist.on_gpu else 0
        batches = self.loader.batches(range(self.progress.step, steps), spare_cores)

        with closing(batches), closing(saver), closing(self.fast_step):
            window, saved_at = Window(), time.monotonic()
            for done in range(self.progress.step + 1, steps + 1):
                # One step. The host only queues its work, and does not wait for the GPU.
                with window.waiting_for_data():
                    batch = next(batches)
                lr = learning_rate(config.optim, done - 1, steps)
                result = self.fast_step(batch, done - 1, lr)
                window.add(result, batch.samples, self.model.uniform_loss(batch.canvas))
                yield from saver.collect()
                if done % config.train.log_every and not validator.is_due(done):
                    continue

                # A log: read the results of the recent steps, and decide what else is due.
                metrics = self._train_metrics(window.close(health), lr)
                steps_left = steps * (1 + (later_trials or 0)) - done
                self.fast_step.reconsider(window.step_seconds, steps_left)
                report = Report(done, steps, metrics, self.take_notes(), self._changed_settings())
                window = Window()
                is_due, is_last = validator.is_due(done), done == steps
                divergence = health.divergence(float(self.plain_step.loss_scale), final=is_last)
                save_overdue = time.monotonic() - saved_at > 60 * config.train.checkpoint_minutes
                # All ranks use rank 0's timer and `should_stop`, so that they act together.
                save_overdue, must_stop = dist.all_gather((save_overdue, should_stop()))[0]
                must_save = is_due or save_overdue or must_stop
                must_validate = is_due or (must_save and validator.needs_every_checkpoint)
                stopwatch.lap("steps")

                if must_validate and not divergence:
                    if must_stop and not is_last and is_first_rank:
                        # Save first, in case whoever stops the run does not wait for validation.
                        early = replace(self.progress, step=done)
                        yield from saver.save(early, validator.decoding_files, Report(done, steps))
                    report, divergence = self._validate(validator, health, report)
                if divergence:
                    yield from self._end_diverged(validator, saver, report, divergence)
                    return

                reason = None if is_last else plateau(self.progress, config.train.patience)
                status = _status(is_last or bool(reason), must_stop)
                report = replace(report, status=status, reason=reason)
                if not must_save:
                    saver.remember(report)
                    yield report
                    continue
                self.progress, saved_at = replace(self.progress, step=done), time.monotonic()
                ready = [report]
                if is_first_rank:  # The saver holds this report until its checkpoint is written.
                    ready = saver.save(self.progress, validator.decoding_files, report)
                stopwatch.lap("saving")
                yield from ready
                if status != "running":
                    break
                window = Window()  # The reported speed does not include validation.
            yield from saver.collect(wait=True)

    def take_notes(self) -> tuple[str, ...]:
        """Returns the notes since the last call."""
        taken, self.notes[:] = tuple(self.notes), []
        return taken

    def _choose_micro_batch_size(self, use_graphs: bool) -> int:
        train = self.config.train
        if train.micro_batch_size != "auto":
            return train.micro_batch_size
        # BatchNorm and dropout depend on the size, so a resumed run keeps it if it still fits.
        limit = self.progress.micro_batch_size or train.batch_size
        # CUDA graphs have a memory pool of their own, and an eager step must fit beside it.
        gpu_share = self.dist.gpu_share / (2 if use_graphs else 1)
        # No bucket needs more than the largest canvas would with the longest label.
        longest = self.data.audit.longest_labels
        canvas, label = (
            max(longest, key=math.prod),
            Labels.of([[1] * max(longest.values())], [True]),
        )
        fits = largest_micro_batch(self.model, canvas, label, self.precision, limit, gpu_share)
        return min(self.dist.all_gather(fits))

    def _resolved_settings(self) -> dict[str, str]:
        """Returns the value that each `auto` has taken, for MLflow's `resolved.` tags."""
        dist = self.dist
        settings = {
            "device": torch.cuda.get_device_name(dist.device) if dist.on_gpu else "cpu",
            "workers": dist.world_size,
            "hosts": ", ".join(sorted(set(dist.all_gather(socket.gethostname())))),
            "threads": torch.get_num_threads(),
            "precision": self.precision,
            "micro_batch_size": self.progress.micro_batch_size,
            "direction": self.model.vocab.direction,
            "rotate_tall": self.model.image.rotation_ratio,
            "widen": self.model.image.widen,
        }
        return {name: str(value) for name, value in settings.items()}

    def _changed_settings(self) -> dict[str, str]:
        """Returns the fast paths that have been turned on or off since the last call."""
        changed = dict(self.fast_step.settings.items() - self.settings.items())
        self.settings = self.settings | changed
        return changed

    def _train_metrics(self, measured: dict[str, float], lr: float) -> dict[str, float]:
        device = self.dist.device
        measured |= {"lr": lr, "peak_memory_bytes": peak_memory_bytes(device)}
        if self.dist.on_gpu:
            with suppress(Exception):  # NVML may be missing, and has no answer for a MIG slice.
                measured["gpu_utilization"] = torch.cuda.utilization(device) / 100
        if self.precision == "fp16":
            measured["loss_scale"] = float(self.plain_step.loss_scale)
        return {f"train/{name}": value for name, value in measured.items()}

    def _start_from(self, base: Checkpoint, validator: Validator, saver: Saver) -> Report:
        """Makes the base the best checkpoint, so that the run cannot end with a worse one."""
        base, self.progress = validator.validate_base(base, self.progress)
        self.stopwatch.lap("validation")
        if self.dist.rank == 0:
            saver.save_base(base, self.progress)
        scores = self.progress.base_metrics.items()
        metrics = {f"{kind}/{name}": value for kind in ("val", "base") for name, value in scores}
        return Report(
            0, self.steps, metrics, saved=self.progress, predictions=validator.take_predictions()
        )

    def _validate(
        self, validator: Validator, health: Health, report: Report
    ) -> tuple[Report, str | None]:
        """Returns the report with the validation scores, and the reason if the run has diverged."""
        scores, self.progress = validator.validate(self.progress, report.step)
        self.stopwatch.lap("validation")
        if not are_finite(scores):
            return report, "the validation loss is NaN or infinite"
        if validator.is_due(report.step):
            share_done = report.step / self.steps
            self.progress = count_validation(self.progress, scores, share_done, self.config)
        metrics = report.metrics | {f"val/{name}": value for name, value in scores.items()}
        notes = self.take_notes() + health.warnings(scores, report.step / self.steps)
        notes, predictions = report.notes + notes, validator.take_predictions()
        return replace(report, metrics=metrics, notes=notes, predictions=predictions), None

    def _end_diverged(
        self, validator: Validator, saver: Saver, report: Report, reason: str
    ) -> Generator[Report]:
        """Yields the last reports. The diverged weights are not saved."""
        self.progress = validator.validate_candidate(self.progress)
        self.stopwatch.lap("validation")
        yield from saver.collect(wait=True)
        notes = report.notes + self.take_notes()
        yield replace(report, notes=notes, status="diverged", reason=reason, saved=self.progress)


def _status(finished: bool, stopped: bool) -> LoopStatus:
    return "finished" if finished else "stopped" if stopped else "running"
