"""Quick validations early in a run, and the full ones that name its best checkpoint."""

import itertools
import math

import pytest
from support import fitting, folder_of, small_config, write_lines

from raytrain_ocr import Reader
from raytrain_ocr.config import with_values
from raytrain_ocr.decoding.ctc import CtcDecoder
from raytrain_ocr.decoding.decoded import Decoded
from raytrain_ocr.runs.checkpoint import LANGUAGE, Checkpoint, saved_steps, step_folder
from raytrain_ocr.training import validation
from raytrain_ocr.training.step import Step

LEARNS = {"optim": {"name": "muon", "lr": 0.02}, "train": {"steps": 160, "ema": 0.5}}


@pytest.fixture
def config(tmp_path, lines, monkeypatch):
    """Its quick validations take 25 of 120 lines."""
    monkeypatch.setattr(validation, "FEWEST_QUICK_SAMPLES", 8)
    return small_config(tmp_path, lines, data__val=str(write_lines(tmp_path, 120)), **LEARNS)


def spoil_from(monkeypatch, first_step, value):
    """From that step on, the classifier's weights are all this value."""
    prepare = Step.prepare

    def spoiled(step, batch, number, lr):
        if number >= first_step:
            step.model.classifier.weight.data.fill_(value)
        prepare(step, batch, number, lr * (number < first_step))

    monkeypatch.setattr(Step, "prepare", spoiled)


def sizes(reports):
    return [r.metrics["val/samples"] for r in reports if "val/samples" in r.metrics]


def assert_eval_agrees(config, progress):
    scores = Reader(str(folder_of(config))).evaluate(config.data.val[0].path)
    scores.pop("trained_on", None)
    assert scores.items() >= (progress.best_metrics | {"unreadable": 0}).items()


@pytest.mark.slow
def test_the_best_score_is_a_full_one_and_that_of_full_validations(config):
    reports = list(fitting(config))
    assert sizes(reports)[:2] == [25, 25]
    assert sizes(reports)[-1] == 120
    assert_eval_agrees(config, reports[-1].saved)
    assert {r.saved.best_metrics.get("samples") for r in reports if r.saved} == {None, 120}

    full = list(fitting(with_values(config, {"name": "full", "train.validate_every": 20})))
    assert sizes(full) == [120] * 8
    assert full[-1].saved == reports[-1].saved


@pytest.mark.parametrize(("value", "status"), [(0, "finished"), (math.nan, "diverged")])
@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.slow
def test_a_peak_that_had_only_a_quick_validation_is_the_best(
    config, monkeypatch, value, status, resumed
):
    spoil_from(monkeypatch, 60, value)
    if resumed:
        asked = itertools.count(1)
        *_, stopped = fitting(config, should_stop=lambda: next(asked) == 15)
        assert (saved_steps(folder_of(config)), stopped.saved.best_step) == ([40, 60], None)
    reports = list(fitting(config))
    assert (reports[-1].status, reports[-1].saved.best_step) == (status, 60)
    assert sizes(r for r in reports if r.step == 60) == ([] if resumed else [25])
    assert set(sizes(r for r in reports if r.step > 60)) <= {120}
    assert_eval_agrees(config, reports[-1].saved)


@pytest.mark.parametrize("change", [{"train.validate_every": 40}, {"train.steps": 1600}])
@pytest.mark.slow
def test_a_peak_survives_a_resume_without_quick_validations(config, monkeypatch, change):
    spoil_from(monkeypatch, 60, 0)
    asked = itertools.count(1)
    list(fitting(config, should_stop=lambda: next(asked) == 15))
    asked = itertools.count(1)
    changed = with_values(config, change | {"train.checkpoint_minutes": 1e-9})
    *_, last = fitting(changed, should_stop=lambda: next(asked) == 6)
    assert (last.saved.step, last.saved.best_step) == (84, 60)
    assert_eval_agrees(config, last.saved)


def test_a_stopped_run_is_saved_before_it_is_validated(config, monkeypatch):
    def killed(*_, **__):
        raise SystemExit

    monkeypatch.setattr(validation.Validator, "validate", killed)
    with pytest.raises(SystemExit):
        list(fitting(config, should_stop=lambda: True))
    assert saved_steps(folder_of(config)) == [4]


@pytest.mark.slow
def test_a_trial_has_a_full_score_wherever_it_may_be_pruned(config, monkeypatch):
    errors = iter(range(99, 0, -1))  # It never gets worse.
    plain = validation.Validator._scores
    monkeypatch.setattr(
        validation.Validator, "_scores", lambda v, quick: plain(v, quick) | {"cer": next(errors)}
    )
    reports = [r for r in fitting(config, later_trials=0) if "val/samples" in r.metrics]
    assert sizes(reports) == [25, 120, 25, 120, 25, 25, 25, 120]
    assert [r.saved.best_step for r in reports] == [None, 40, 40, 80, 80, 80, 80, 160]


@pytest.mark.slow
def test_a_resumed_trial_keeps_a_peak_between_its_rungs(config, monkeypatch):
    spoil_from(monkeypatch, 60, 0)
    reports = fitting(config, later_trials=0)
    assert next(r for r in reports if r.saved and r.saved.step == 60).saved.best_step == 40
    reports.close()
    *_, last = fitting(config, later_trials=0)
    assert last.saved.best_step == 60
    assert_eval_agrees(config, last.saved)


def read_as(monkeypatch, text):
    """Every line is read as `text(whether there are n-grams)`."""

    def reading(decoder, outputs):
        return [Decoded(text(bool(decoder.language.ngrams)), 1)] * len(outputs[0])

    monkeypatch.setattr(CtcDecoder, "__call__", reading)


BETTER, WORSE = "a", "#" * 9


def assert_decided(config, reports, kept):
    best = Checkpoint.find(str(folder_of(config)))
    assert (LANGUAGE in best.checksums, (best.folder / LANGUAGE).exists()) == (kept, kept)
    assert_eval_agrees(config, reports[-1].saved)
    *_, note = (note for report in reports for note in report.notes if "n-grams" in note)
    assert note.endswith("keeps them." if kept else "leaves them out.")


@pytest.mark.parametrize("metric", ["cer", "token_accuracy"])
@pytest.mark.parametrize(("steered", "plain"), [(BETTER, WORSE), (WORSE, BETTER), (BETTER, BETTER)])
def test_ngrams_are_kept_only_if_they_gain(tmp_path, lines, monkeypatch, steered, plain, metric):
    read_as(monkeypatch, lambda ngrams: steered if ngrams else plain)
    config = small_config(tmp_path, lines, train__steps=2, train__metric=metric)
    assert_decided(config, list(fitting(config)), kept=plain == WORSE)


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("resumed", [False, True])
def test_a_full_validation_corrects_what_a_quick_one_stored(config, monkeypatch, kept, resumed):
    """On the quick sample, the n-grams do the opposite of what they do on all lines."""
    config = with_values(config, {"train.steps": 8, "train.log_every": 2})
    spoil_from(monkeypatch, 2, math.nan)
    scores, quickly = validation.Validator._scores, [False]

    def telling(validator, quick):
        quickly[0] = quick
        return scores(validator, quick)

    monkeypatch.setattr(validation.Validator, "_scores", telling)
    read_as(monkeypatch, lambda ngrams: BETTER if (ngrams == kept) != quickly[0] else WORSE)
    if resumed:
        list(fitting(config, should_stop=lambda: True))
        assert (LANGUAGE in Checkpoint.find(str(folder_of(config))).checksums) != kept
    reports = list(fitting(config))
    assert reports[-1].saved.best_step == 2
    assert_decided(config, reports, kept)


@pytest.mark.parametrize("kept", [False, True])
def test_a_choice_of_ngrams_outlasts_a_resume(tmp_path, lines, monkeypatch, kept):
    read_as(monkeypatch, lambda ngrams: BETTER if ngrams == kept else WORSE)
    train = {"steps": 5, "log_every": 1, "validate_every": 3, "checkpoint_minutes": 1e-9}
    whole = small_config(tmp_path, lines, train=train)
    broken, asked = with_values(whole, {"name": "broken"}), itertools.count(1)
    list(fitting(broken, should_stop=lambda: next(asked) == 3))
    for config in whole, broken:
        list(fitting(config))
    for step in 4, 5:  # The first had no validation.
        ours, theirs = (Checkpoint.open(step_folder(folder_of(c), step)) for c in (broken, whole))
        assert (ours.checksums, ours.progress) == (theirs.checksums, theirs.progress)
        assert (LANGUAGE in ours.checksums) == kept
