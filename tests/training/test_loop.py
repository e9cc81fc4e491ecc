"""The loop and the step, in this process."""

import copy
import errno
import itertools
import math
import os
import shutil
import threading
from pathlib import Path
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
    set_up_here,
    small_config,
    weights_at,
    write_lines,
)

from raytrain_ocr import InputError, Reader, RunError
from raytrain_ocr.config import OptimConfig, with_values
from raytrain_ocr.data.loading.loader import Loader
from raytrain_ocr.runs import checkpoint
from raytrain_ocr.training import trainer, validation
from raytrain_ocr.training.acceleration import compiling, memory
from raytrain_ocr.training.health import Health
from raytrain_ocr.training.muon import Muon, orthogonalize
from raytrain_ocr.training.optim import learning_rate
from raytrain_ocr.training.plan import make_plan
from raytrain_ocr.training.step import Step

every_family = pytest.mark.parametrize("model", FAMILIES.values(), ids=FAMILIES)


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_the_step_equals_a_plain_pytorch_step(tmp_path, lines, name):
    optim = {"name": name, "momentum": 0.7, "clip": 2, "weight_decay": 0.1}
    config = small_config(tmp_path, lines, optim=optim, data__augment="none")
    setup = set_up_here(config)
    plain = copy.deepcopy(setup.plain_step.model)
    groups = [
        {"params": [p for p in plain.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in plain.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.SGD(groups, 0.01, 0.7)
    if name == "adamw":
        optimizer = torch.optim.AdamW(groups, 0.01, (0.7, 0.99))
    # A key's bias has no gradient but rounding errors, which AdamW may scale up to a step.
    exact = [key for key in plain.state_dict() if not key.endswith("qkv.bias")]
    for step in range(4):
        batch = setup.loader.batch(step)
        loss, norm, _ = setup.plain_step(batch, step, 0.01)
        plain_loss = plain(*batch.parts[0][:2]).total / batch.samples
        plain_loss.backward()
        plain_norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 2)
        optimizer.step()
        optimizer.zero_grad()
        assert plain_norm > 2
        torch.testing.assert_close(
            (loss, norm), (plain_loss.detach(), plain_norm), rtol=1e-3, atol=0
        )
        ours, theirs = (
            {key: model.state_dict()[key] for key in exact}
            for model in (setup.plain_step.model, plain)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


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


@every_family
def test_a_spare_slot_adds_nothing_to_the_loss(tmp_path, lines, model):
    setup = set_up_here(small_config(tmp_path, lines, model))
    network, (images, labels, *_) = setup.plain_step.model.eval(), setup.loader.batch(0).parts[0]
    labels.weights[3:] = 0
    without = (type(group)(*(tensor[:3] for tensor in group)) for group in (images, labels))
    torch.testing.assert_close(network(images, labels), network(*without))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(48, 200), (200, 200)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_their_values(shape, dtype):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(3, *shape), full_matrices=False)
    values = torch.logspace(-1.7, 0, min(shape))
    found = left.mT @ orthogonalize(1e-4 * left * values @ right, dtype).float() @ right.mT
    evened = found.diagonal(dim1=1, dim2=2)
    assert 0.6 < evened.min() < evened.max() < 1.22
    assert (found - evened.diag_embed()).norm() < (
        1e-2 if dtype == torch.float32 else 0.3
    ) * found.norm()


def test_muon_follows_pytorchs_muon(monkeypatch):
    monkeypatch.setattr("raytrain_ocr.training.muon._NEWTON_SCHULZ", [(3.4445, -4.775, 2.0315)] * 5)
    torch.manual_seed(0)
    starts = [torch.randn(shape) for shape in [(24, 16), (8, 40), (16, 24), (24, 16)]]
    ours, theirs = ([torch.nn.Parameter(start.clone()) for start in starts] for _ in range(2))
    group = {"params": ours, "orthogonal": torch.float32}
    muon = Muon([group], 0.01, (0.9, 0.99), weight_decay=0.1)
    muon.grad_scale, muon.found_inf = torch.tensor(4.0), torch.tensor(0.0)
    reference = torch.optim.Muon(theirs, 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for own, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(other)
            own.grad = 4 * other.grad
        muon.step()
        reference.step()
    for own, other, start in zip(ours, theirs, starts, strict=True):
        assert (own - other).norm() < 0.03 * (other - start).norm()  # Theirs works in bf16.


@pytest.mark.parametrize("name", ["adamw", "sgd", "muon"])
def test_a_step_with_nan_leaves_no_trace(tmp_path, lines, name):
    config = small_config(tmp_path, lines, optim__name=name)
    hurt, spared = set_up_here(config), set_up_here(config)
    for step in range(3):
        poison = hurt.plain_step.model.encoder.register_forward_pre_hook(
            lambda _, x: x[0] * math.nan
        )
        assert hurt.plain_step(hurt.loader.batch(9), 9, 0.01)[2] == 1
        poison.remove()
        for setup in (hurt, spared):
            assert setup.plain_step(setup.loader.batch(step), step, 0.01)[2] == 0
    for key, value in spared.plain_step.model.state_dict().items():
        assert not value.is_floating_point() or torch.equal(
            value, hurt.plain_step.model.state_dict()[key]
        )


@every_family
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(tmp_path, lines, model, precision):
    def results(precision):
        setup = set_up_here(small_config(tmp_path, lines, model, train__precision=precision))
        return torch.tensor([setup.plain_step(setup.loader.batch(n), n, 1e-3) for n in range(3)])

    half, full = results(precision), results("fp32")
    torch.testing.assert_close(half, full, rtol=0.05, atol=0)
    assert not torch.equal(half, full)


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


def test_schedules():
    def rates(**optim):
        return [learning_rate(OptimConfig(lr=1, warmup=0.2, **optim), n, 20) for n in range(20)]

    assert rates()[:5] == [0.25, 0.5, 0.75, 1, 1]
    assert rates()[12] == pytest.approx(0.5)
    assert 0 < rates()[-1] < 0.01
    assert rates(schedule="onecycle")[1] == pytest.approx((1 + 1 / 25) / 2)
    assert rates(schedule="step", decay_every=0.5)[4:] == [1] * 6 + [0.1] * 10


@pytest.mark.parametrize(
    ("model", "optimizer"), [(SMALL_SVTR, "adamw"), (SMALL_VIT, "muon"), (SMALL_SVTR, "sgd")]
)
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


def test_many_short_epochs_leak_no_thread_or_file(tmp_path):
    train = {"steps": 200, "log_every": 1, "validate_every": 10}
    config = small_config(tmp_path, write_lines(tmp_path, ["a", "b"]), train=train)
    held = [(threading.active_count(), len(os.listdir("/dev/fd"))) for _ in fitting(config)]
    for kind in zip(*held, strict=True):
        assert max(kind[-50:]) <= max(kind[:50]) + 2


def test_the_micro_batch_shrinks_to_fit_and_a_resume_keeps_it(tmp_path, lines, monkeypatch):
    config = small_config(tmp_path, lines)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "CPU_ACTIVATION_BYTES", 200_000)
        opening, *reports = fitting(config)
    assert 1 < int(opening.settings["micro_batch_size"]) < 10
    roomy = list(fitting(with_values(config, {"name": "roomy"})))
    assert reports[0].metrics["train/samples"] == roomy[1].metrics["train/samples"]
    assert next(fitting(with_values(config, {"train.steps": 9}))).settings == opening.settings


def test_a_micro_batch_that_runs_out_of_memory_is_halved():
    def forward(samples, room=20):
        if samples > room:
            raise torch.OutOfMemoryError
        return torch.ones((), requires_grad=True)

    assert memory.shrink_to_fit(forward, 100) == 12
    with pytest.raises(InputError, match="Not even one sample"):
        memory.shrink_to_fit(lambda samples: forward(samples, room=0), 100)


@every_family
def test_compiled_blocks_train_like_plain_ones(tmp_path, lines, model):
    def run(compiled):
        one_shape = {"model__image__sizes": [[16, 64]], "train__batch_size": 40}
        config = small_config(tmp_path, lines, model, name=f"{compiled}", **one_shape)
        opening, first, last = fitting(with_values(config, {"train.compile": compiled}))
        assert opening.settings["compiled"] == "False"  # The first step does not wait for it.
        assert (opening.settings | first.settings)["compiled"] == str(compiled), first.notes
        return last.metrics["val/loss"]

    assert run(True) == pytest.approx(run(False), rel=1e-3)


@pytest.mark.parametrize(
    ("broken", "message"), [(lambda *_: 1 / 0, "compiling failed"), (lambda m, x, y: -y, "differs")]
)
def test_a_faulty_compiler_gives_way_to_the_plain_step(
    tmp_path, lines, monkeypatch, broken, message
):
    monkeypatch.setattr(compiling.Repeated, "compile", lambda m: m.register_forward_hook(broken))
    opening, first, last = fitting(small_config(tmp_path, lines, train__compile=True))
    assert message in first.notes[0]
    assert ((opening.settings | first.settings)["compiled"], last.status) == ("False", "finished")


@every_family
def test_a_moved_checkpoint_scores_as_it_did_in_validation(tmp_path, lines, model):
    *_, last = fitting(small_config(tmp_path, lines, model))
    moved = Path(shutil.move(tmp_path / "run", tmp_path / "elsewhere"))
    expected = last.saved.best_metrics | {"unreadable": 0, "trained_on": 40}
    assert Reader(moved).evaluate(lines).items() >= expected.items()


@every_family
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
    reader.decoder = plan.model.build_decoder(reader.language)
    reader.engine.model.get_parameter(
        "classifier.bias" if model is SMALL_SVTR else "decoder.classifier.bias"
    ).data[2] = -1e4
    assert [prediction.text for prediction in reader.read(images)] == before
    assert len(set(before)) > 3
