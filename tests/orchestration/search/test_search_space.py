"""Which values a search tries, on trials whose scores are made up."""

import math

import pytest

from raytrain_ocr import InputError, load_config
from raytrain_ocr.config.registry import presets
from raytrain_ocr.config.schema import TuneConfig
from raytrain_ocr.orchestration.search.pruning import should_prune
from raytrain_ocr.orchestration.search.sampler import Sampler
from raytrain_ocr.orchestration.search.space import Space
from raytrain_ocr.orchestration.search.trials import Trial
from raytrain_ocr.orchestration.tracking.results import Outcome
from raytrain_ocr.runs.checkpoint import Progress


def space(trials=16, config=(), **dimensions):
    dimensions = {key.replace("__", "."): value for key, value in dimensions.items()}
    return Space(load_config({"tune": {"trials": trials, "space": dimensions}}, config))


def ended(number, params, error):
    status = "finished" if math.isfinite(error) else "diverged"
    return Trial(number, params, Outcome(status, saved=Progress(best_metrics={"cer": error})))


def search(space, error=lambda params: 0.0, trials=()):
    sampler, trials = Sampler(space), list(trials)
    while len(trials) < sampler.total(trials) and (params := sampler.suggest(trials)):
        trials.append(ended(len(trials), params, error(params)))
    return [trial.params for trial in trials]


@pytest.mark.parametrize(
    ("dimensions", "message"),
    [
        ({"optim__lrr": {"uniform": [1, 2]}}, r"Did you mean `optim\.lr`"),
        ({"optim__momentum": {"uniform": [0.5, 2]}}, r"optim\.momentum 2\.0, but"),
        ({"optim__momentum": "auto"}, r"only optim\.lr can be `auto`"),
        ({"cluster__workers": {"grid": [1, 2]}}, "cannot be searched"),
        ({"seed": {"grid": list(range(17))}}, r"17 points, but tune\.trials is 16"),
    ],
)
def test_a_mistake_in_the_space_is_refused(dimensions, message):
    with pytest.raises(InputError, match=message):
        space(**dimensions)


def test_the_configs_own_values_come_first_even_from_outside_the_space():
    dimensions = {
        "optim__lr": {"loguniform": [1e-3, 1e-2]},
        "optim__weight_decay": {"uniform": [0, 1]},
        "optim__schedule": {"choice": ["step", "constant"]},
    }
    own, *others = search(space(8, ["optim.lr=0.5"], **dimensions))
    assert list(own.values()) == [0.5, "auto", "cosine"]
    assert len(others) == 7
    assert all(p["optim.lr"] <= 1e-2 and p["optim.schedule"] != "cosine" for p in others)


@pytest.mark.parametrize(
    ("grid", "trials", "seeds"),
    [([3, 0, 5], 16, [0, 3, 5]), ([3, 5], 16, [0, 3, 5]), ([3, 5], 2, [3, 5]), ([3, 0], 2, [0, 3])],
)
def test_a_grid_runs_each_point_once_and_within_the_number_of_trials(grid, trials, seeds):
    assert [params["seed"] for params in search(space(trials, seed={"grid": grid}))] == seeds


def test_a_grid_that_began_without_the_own_values_gains_no_trial():
    begun = [ended(0, {"seed": 3}, 0.1)]
    assert search(space(seed={"grid": [3, 5]}), trials=begun) == [{"seed": 3}, {"seed": 5}]


def test_the_next_trials_triple_the_own_rate_and_then_divide_it_by_three():
    rates = space(3, ["optim.lr=0.3"], optim__lr={"loguniform": [0.01, 1]})
    assert [params["optim.lr"] for params in search(rates)] == pytest.approx([0.3, 0.9, 0.1])


def test_a_strength_begins_at_the_value_of_its_preset():
    key = "data.augment_strength.blur"
    own, drawn = search(space(2, ["data.augment=formula"], **{key: {"uniform": [0, 1]}}))
    assert own == {key: 0.5}
    assert 0 < drawn[key] < 1


def test_choices_are_not_repeated():
    seeds = [params["seed"] for params in search(space(9, seed={"choice": [1, 2, 3, 4]}))]
    assert sorted(seeds) == [0, 1, 2, 3, 4]


def test_an_integer_key_gets_integers():
    _, *drawn = search(space(4, train__batch_size={"uniform": [8, 64]}))
    assert all(type(size) is int and 8 <= size <= 64 for p in drawn for size in p.values())


def test_the_search_learns_from_its_trials():
    def error(params):
        return abs(math.log10(params["optim.lr"]) - 0.5)

    late = search(space(40, optim__lr={"loguniform": [1e-6, 100]}), error)[20:]
    assert sum(error(params) < 1 for params in late) >= 10  # Chance would give 5.


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rates", [{"loguniform": [1e-4, 1e4]}, {"choice": [1e-2, 1, 2, 10, 100]}])
def test_no_rate_above_one_that_diverged_is_tried(seed, rates):
    limits = {"adamw": 0.1, "sgd": 5}

    def error(params):  # A higher rate is better, right up to the limit.
        lr = params["optim.lr"]
        return math.inf if lr > limits[params["optim.name"]] else 1 / lr

    dimensions = {"optim__lr": rates, "optim__name": {"choice": [*limits]}}
    tried = search(space(24, [f"seed={seed}", "optim.name=sgd"], **dimensions), error)
    for name in limits:
        alike = [params for params in tried if params["optim.name"] == name]
        diverged = [params["optim.lr"] for params in alike if error(params) == math.inf]
        assert diverged
        assert diverged == sorted(diverged, reverse=True)
    assert any(0.1 < params["optim.lr"] < 5 for params in tried)  # AdamW does not limit SGD.


def test_a_search_ends_if_every_rate_would_diverge():
    assert len(search(space(optim__lr={"uniform": [1, 2]}), lambda _: math.inf)) == 1


def test_other_keys_are_still_searched_after_the_lowest_rate_diverged():
    tried = search(Space(load_config()), lambda p: math.inf if p["optim.momentum"] >= 0.9 else 0.1)
    assert len(tried) == 16
    assert tried[1]["optim.lr"] == tried[0]["optim.lr"]


def test_the_own_trial_keeps_its_steps_when_epochs_are_searched():
    epochs = space(16, ["train.steps=600"], train__epochs={"grid": [10, 30]})
    lengths = [epochs.config_of(params).train for params in search(epochs)]
    assert [train.steps or train.epochs for train in lengths] == [600, 10, 30]


def test_a_divergence_below_a_finished_rate_sets_no_limit():
    earlier = [ended(0, {"optim.lr": 3}, 0.1), ended(1, {"optim.lr": 1}, math.inf)]
    assert len(search(space(optim__lr={"uniform": [1, 4]}), trials=earlier)) == 16


def test_the_default_range_suits_the_optimizer_the_base_and_the_own_rate():
    def rates(*overrides, **more):
        return space(16, overrides, optim__lr="auto", **more).bounds["optim.lr"]

    assert rates() == Space(load_config()).bounds["optim.lr"]
    sgd, adamw = rates("optim.name=sgd"), rates("optim.name=adamw")
    assert adamw[1] < 0.03 < sgd[1]
    assert rates(optim__name={"choice": ["sgd", "adamw"]}) == (adamw[0], sgd[1])
    assert rates("model.name=svtrv2-tiny", "train.init_from=base")[1] < rates()[1]
    assert rates("optim.lr=1e-6") == (5e-7, rates()[1])

    model = {"name": "trocr", "definition": "{}", "image": {"sizes": [[8, 8]]}}
    low, high = Space(load_config({"model": model}, ["train.init_from=base"])).bounds["optim.lr"]
    assert low < presets()["trocr"].family.OPTIM["lr"] < high < 2e-4


@pytest.mark.parametrize(
    ("lr", "curve", "score", "pruned"),
    [
        (0.002, [], (50, 0.11), True),
        (0.002, [], (50, 0.09), False),
        (0.002, [], (5, 0.9), False),  # It has not reached a rung.
        (0.002, [(50, 0.09)], (60, 0.9), False),  # It has passed this rung already.
        (0.002, [(50, 0.09)], (100, 0.9), False),
        (0.001, [], (50, 0.9), False),  # These are the config's own values.
        (0.016, [], (50, 0.15), False),  # A higher rate may still catch up,
        (1.0, [], (50, 0.2), True),  # but not from far behind.
    ],
)
def test_which_trials_are_pruned(lr, curve, score, pruned):
    rival = Trial(1, {"optim.lr": 0.004}, Outcome("finished"), [(25, 0.3), (50, 0.1), (100, 0.01)])
    trial, rates = Trial(2, {"optim.lr": lr}, curve=curve), space(optim__lr="auto")
    assert should_prune(trial, score, [rival, trial], rates) == pruned


@pytest.mark.parametrize(
    ("after", "factor", "rungs"), [(0.25, 2, [25, 50, 100]), (0.1, 3, [10, 30, 90]), (1, 2, [100])]
)
def test_the_rungs_grow_by_the_factor(after, factor, rungs):
    assert TuneConfig(prune_after=after, prune_factor=factor).rungs() == rungs
