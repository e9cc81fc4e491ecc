"""`train.patience` ends a run that no longer gains."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
from support import fitting, packed, small_config

from raytrain_ocr.config import with_values
from raytrain_ocr.orchestration.train import _resumption
from raytrain_ocr.runs.checkpoint import Progress
from raytrain_ocr.training.plan import make_plan
from raytrain_ocr.training.validation import Validator


@pytest.fixture
def config(tmp_path, lines):
    train = {"steps": 12, "validate_every": 1, "log_every": 1, "patience": 2}
    return small_config(tmp_path, lines, train=train, optim__warmup=0)


def last_report(config, errors, losses=None, accuracy=0.5, **options):
    """Trains with these validation scores."""
    scores = (
        {"cer": error, "loss": loss, "shuffled_loss": 99, "accuracy": accuracy, "samples": 40}
        for error, loss in zip(errors, losses or itertools.repeat(1.0), strict=False)
    )
    with mock.patch.object(Validator, "_scores", side_effect=scores):
        return list(fitting(config, **options))[-1]


def test_a_run_ends_after_so_many_validations_without_a_gain(config):
    last = last_report(config, [9, 9, 5, 7, 5, 1])
    assert (last.status, last.step, last.reason) == ("finished", 5, "no gain in 2 validation(s)")
    assert (last.saved.step, last.saved.best_metrics["cer"]) == (5, 5)

    again = last_report(config, [])
    assert (again.status, again.step) == ("finished", 5)
    more = last_report(with_values(config, {"train.patience": 3}), [4, 4, 4, 4, 1])
    assert (more.status, more.step) == ("finished", 9)


def test_a_run_that_has_ended_early_takes_no_other_learning_rate(config):
    plan = make_plan(config, packed(config))
    ended = Progress(step=5, without_gain=2)
    assert "optim.lr" not in _resumption(ended, plan).may_change
    assert "optim.lr" in _resumption(replace(ended, without_gain=1), plan).may_change


def test_the_count_survives_a_resume(config):
    asked = itertools.count(1)
    assert last_report(config, [5, 6], should_stop=lambda: next(asked) == 2).status == "stopped"
    assert last_report(config, [6, 1]).step == 3


def test_the_warm_up_does_not_count(config):
    assert last_report(with_values(config, {"optim.warmup": 0.5}), range(12)).step == 6 + 3


@pytest.mark.parametrize(("accuracy", "step"), [(0, 7), (0.5, 3)])
def test_a_falling_loss_counts_until_a_line_is_right(config, accuracy, step):
    losses = [9, 8, 7, 6, 5, 4.99, 4.98, 1]
    assert last_report(config, [1] * 12, losses, accuracy).step == step


def test_a_run_that_climbs_back_towards_its_base_goes_on(config, tmp_path):
    list(fitting(with_values(config, {"name": "base", "train.steps": 1})))
    config = with_values(config, {"train.init_from": str(tmp_path / "base")})
    last = last_report(config, [99, 98, 97, 96, 96, 96])
    assert (last.step, last.saved.best_step) == (6, 0)


def test_a_long_run_validates_often_enough_to_stop(tmp_path, lines):
    train = {"epochs": 1000, "batch_size": 20, "patience": 2}
    config = small_config(tmp_path, lines, train=train, optim={"lr": 1e-12, "warmup": 0})
    config = with_values(config, {"train.steps": None, "train.freeze_batch_norm": True})
    reports = list(fitting(config))
    assert [r.step for r in reports if "val/cer" in r.metrics] == [8, 16, 24]
    assert reports[-1].steps >= 2000
