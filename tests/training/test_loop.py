"""The loop, in this process."""

import errno
import itertools
import math
import os
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch
from support import (
    FAMILIES,
    SMALL_SVTR,
    SMALL_VIT,
    fitting,
    folder_of,
    packed,
    small_config,
    weights_at,
    write_lines,
)

from raytrain_ocr import InputError, Reader, RunError
from raytrain_ocr.config import with_values
from raytrain_ocr.data.loading.loader import Loader
from raytrain_ocr.runs import checkpoint
from raytrain_ocr.training import trainer, validation
from raytrain_ocr.training.health import Health
from raytrain_ocr.training.plan import make_plan
from raytrain_ocr.training.step import Step

every_family = pytest.mark.parametrize("model", FAMILIES.values(), ids=FAMILIES)


def test_speed_and_the_wait_for_data_are_shares_of_the_wall_time(tmp_path, lines, monkeypatch):
    """On a clock by which a batch takes 1 s to come, and a step 3 s."""
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    batches, step = Loader.batches, Step.compute

    def slow_batches(*arguments):
        for batch in batches(*arguments):
            clock.now += 1
            yield batch

    def slow_step(*arguments):
        clock.now += 3
        return step(*arguments)

    monkeypatch.setattr("raytrain_ocr.training.log_window.time", clock)
    monkeypatch.setattr(Loader, "batches", slow_batches)
    monkeypatch.setattr(Step, "compute", slow_step)
    *_, last = fitting(small_config(tmp_path, lines))
    assert last.metrics["train/data_wait_share"] == 0.25
    assert last.metrics["train/samples_per_second"] == last.metrics["train/samples"] / 16


def test_an_fp16_overflow_lowers_the_scale_and_is_not_divergence(tmp_path, lines, monkeypatch):
    monkeypatch.setattr("raytrain_ocr.training.step.INITIAL_LOSS_SCALE", 2.0**28)
    config = small_config(tmp_path, lines, train__precision="fp16", train__steps=24)
    _, first, *_, last = fitting(config)
    assert first.metrics["train/skipped_steps"] == 4
    assert first.metrics["train/loss_scale"] == 2.0**24
    assert (last.status, last.metrics["train/skipped_steps"]) == ("finished", 0)


@every_family
@pytest.mark.parametrize(
    ("optim", "reason"),
    [({"lr": 1e30}, "NaN or infinite"), ({"lr": 4, "weight_decay": 0}, "exploded")],
    ids=["nan", "finite"],
)
def test_divergence_stops_the_run_within_a_window(tmp_path, lines, model, optim, reason):
    train = {"steps": 1000, "log_every": 10}
    *_, last = fitting(
        small_config(tmp_path, lines, model, optim=optim | {"warmup": 0}, train=train)
    )
    assert (last.status, last.step, last.saved.best_step) == ("diverged", 10, None)
    assert reason in last.reason


def test_late_divergence_keeps_the_last_good_checkpoint(tmp_path, lines, monkeypatch):
    monkeypatch.setattr(trainer, "learning_rate", lambda _, step, __: 1e-3 if step < 8 else 1e30)
    config = small_config(tmp_path, lines, train__steps=40, train__validate_every=8)
    *_, last = fitting(config)
    assert (last.status, last.step, checkpoint.saved_steps(folder_of(config))) == (
        "diverged",
        16,
        [8],
    )
    assert all(tensor.isfinite().all() for tensor in weights_at(config, 8).values())


def test_a_spike_is_not_divergence_but_a_collapsed_loss_scale_is():
    health = Health(scales_loss=True)
    for loss in (1, 1, 1e9, math.nan, 1e9, 1, 1, 1):
        health.record(loss, uniform_loss=2, skipped=math.isnan(loss))
    assert health.divergence(loss_scale=1, final=True) is None
    assert "collapsed" in health.divergence(loss_scale=2**-11, final=False)


@pytest.mark.slow
def test_a_decoder_that_ignores_the_image_is_reported(tmp_path, lines):
    def notes_and_last(config):
        reports = list(fitting(config))
        return [note for report in reports for note in report.notes], reports[-1].metrics

    learns = {"optim": {"name": "muon", "lr": 0.01}, "train": {"steps": 160, "validate_every": 80}}
    seeing = small_config(tmp_path, lines, SMALL_VIT, data__augment="none", **learns)
    notes, metrics = notes_and_last(seeing)
    assert not notes
    assert metrics["val/shuffled_loss"] > 2 * metrics["val/loss"]

    blank = tmp_path / "blank"
    shutil.copytree(lines.parent, blank)
    for image in (blank / "images").iterdir():
        shutil.copy(lines.parent / "images/0.png", image)
    notes, _ = notes_and_last(small_config(blank, blank / "labels.txt", SMALL_VIT))
    assert len(notes) == 1
    assert "ignores its images" in notes[0]


@pytest.mark.parametrize(("model", "optimizer"), [(SMALL_VIT, "adamw"), (SMALL_SVTR, "sgd")])
@pytest.mark.slow
def test_a_run_stopped_at_any_step_ends_with_the_same_bytes(tmp_path, lines, model, optimizer):
    train = {"steps": 7, "log_every": 1, "validate_every": 3, "micro_batch_size": 4}
    whole = small_config(
        tmp_path, lines, model | {"drop_path": 0.2}, train=train, optim__name=optimizer
    )
    list(fitting(whole))
    for broken_at in range(1, 7):
        config = with_values(whole, {"name": f"broken-{broken_at}"})
        if broken_at % 2:  # Killed: the steps since the last checkpoint are lost.
            reports = fitting(config)
            next(report for report in reports if report.step >= broken_at)
            reports.close()
        else:
            asked = itertools.count(1)
            *_, last = fitting(config, should_stop=lambda: next(asked) == broken_at)  # noqa: B023
            assert (last.status, last.saved.step) == ("stopped", broken_at)
        list(fitting(config))
        for name in (checkpoint.WEIGHTS, checkpoint.OPTIMIZER):
            ours, theirs = (checkpoint.step_folder(folder_of(c), 7) / name for c in (config, whole))
            assert ours.read() == theirs.read()


def test_the_best_checkpoint_is_kept_and_the_rest_are_bounded(tmp_path, lines, monkeypatch):
    errors = iter([9, 3, 9, 8, 7, 9])
    monkeypatch.setattr(validation.Validator, "_scores", lambda *_, **__: {"cer": next(errors)})
    config = small_config(tmp_path, lines, train__steps=6, train__validate_every=1)
    *_, last = fitting(config)
    assert (last.saved.best_step, last.saved.best_metrics) == (2, {"cer": 3})
    assert checkpoint.saved_steps(folder_of(config)) == [2, 5, 6]
    assert checkpoint.Checkpoint.find(str(folder_of(config))).progress.step == 2


def test_a_checkpoint_is_written_on_time_without_stalling_the_step(tmp_path, lines, monkeypatch):
    save, may_finish = checkpoint.Checkpoint.save, threading.Event()
    monkeypatch.setattr(checkpoint.Checkpoint, "save", lambda c: may_finish.wait(60) and save(c))
    train = {"steps": 8, "log_every": 1, "validate_every": 4}
    reports = fitting(small_config(tmp_path, lines, train=train))
    assert next(report for report in reports if report.step >= 4).step == 5
    may_finish.set()
    assert [report.step for report in reports if report.saved] == [4, 8]

    timed = small_config(tmp_path, lines, name="timed", train=train | {"checkpoint_minutes": 1e-9})
    assert [report.step for report in fitting(timed) if report.saved] == list(range(9))


def test_a_truncated_checkpoint_gives_way_to_the_one_before(tmp_path, lines):
    config = small_config(tmp_path, lines)
    list(fitting(config))
    newest = (checkpoint.step_folder(folder_of(config), 8) / checkpoint.WEIGHTS).local
    before = newest.read_bytes()
    newest.write_bytes(before[:1000])
    opening, *_ = fitting(config)
    assert (opening.step, newest.read_bytes()) == (4, before)
    assert "cut short" in opening.notes[0]

    for file in folder_of(config).local.glob("checkpoints/*/model.safetensors"):
        file.write_bytes(b"")
    with pytest.raises(InputError, match=r"No checkpoint .* is whole"):
        next(fitting(config))


def test_a_full_disk_spares_the_last_good_checkpoint(tmp_path, lines, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    config = small_config(tmp_path, lines)
    list(fitting(config))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match="No space left"):
        list(fitting(with_values(config, {"train.steps": 12})))
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["step-00000004", "step-00000008"]


@pytest.mark.slow
def test_many_short_epochs_leak_no_thread_or_file(tmp_path):
    train = {"steps": 200, "log_every": 1, "validate_every": 10}
    config = small_config(tmp_path, write_lines(tmp_path, ["a", "b"]), train=train)
    held = [(threading.active_count(), len(os.listdir("/dev/fd"))) for _ in fitting(config)]
    for kind in zip(*held, strict=True):
        assert max(kind[-50:]) <= max(kind[:50]) + 2


@every_family
@pytest.mark.slow
def test_fine_tuning_maps_the_head_by_character(tmp_path, lines, model):
    optim = {"name": "muon", "lr": 0.02}
    first = small_config(tmp_path, lines, model | {"beam": 1}, optim=optim, train__steps=120)
    list(fitting(first))
    (tmp_path / "dictionary.txt").write_text("c\né\nb\n2\na\n1\n", encoding="utf-8")
    changes = {"train.init_from": tmp_path / "run", "data.dictionary": tmp_path / "dictionary.txt"}
    second = with_values(first, changes)
    plan, reader = make_plan(second, packed(second)), Reader(tmp_path / "run")
    assert "1 tokens are new to it: 'é'" in "\n".join(plan.notes)
    images = sorted((lines.parent / "images").iterdir())
    before = [prediction.text for prediction in reader.read(images)]
    reader.engine.model = plan.model.eval()
    reader.engine.decoder = plan.model.build_decoder(reader.language)
    reader.engine.model.get_parameter(
        "classifier.bias" if model is SMALL_SVTR else "decoder.classifier.bias"
    ).data[2] = -1e4
    assert [prediction.text for prediction in reader.read(images)] == before
    assert len(set(before)) > 3


def test_a_run_with_every_technique_resumes_exactly_and_saves_what_it_scored(tmp_path, lines):
    settings = {"ema": 0.9, "refine": 0.25, "validate_every": 4}
    data = {"augment": "document"}
    whole = small_config(tmp_path, lines, train=settings, data=data, optim__lr=0.02)
    *_, last = fitting(whole)
    cut = with_values(whole, {"name": "cut"})
    assert list(fitting(cut, should_stop=lambda: True))[-1].step == 4
    list(fitting(cut))
    torch.testing.assert_close(weights_at(cut, 8), weights_at(whole, 8), rtol=0, atol=0)
    scores = Reader(str(folder_of(whole) / "checkpoints/step-00000008")).evaluate(lines)
    assert (scores["loss"], scores["cer"]) == pytest.approx(
        (last.metrics["val/loss"], last.metrics["val/cer"])
    )

    unrefined = with_values(whole, {"name": "unrefined", "train.refine": 0})
    list(fitting(unrefined))
    same = [
        torch.equal(*(weights_at(c, step)["classifier.weight"] for c in (whole, unrefined)))
        for step in (4, 8)
    ]
    assert same == [True, False]
