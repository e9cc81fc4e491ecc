"""The keys that each command takes."""

import pytest

from raytrain_ocr import InputError, load_config
from raytrain_ocr.api.keys import _KEYS, load_for
from raytrain_ocr.config import flatten


@pytest.mark.parametrize(
    ("command", "override", "key"),
    [
        ("train", "tune.trials=3", "tune.trials"),
        ("bench", "train.patience=3", "train.patience"),
        ("data check", "model.beam=3", "model.beam"),
        ("data check", "data.synthetic_style=plain", "data.synthetic_style"),
        ("data pack", "data={root: a, augment: none}", "data.augment"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(command, override, key):
    with pytest.raises(InputError, match=f"`{command}` does not use {key}"):
        load_for(command, None, [override], "labels.txt")


def test_a_file_may_hold_any_key_and_synthetic_data_takes_its_own(tmp_path):
    (file := tmp_path / "config.yaml").write_text("tune: {trials: 3}")
    config = load_for("data check", str(file), ["data.synthetic_style=plain"], "synthetic")
    assert (config.tune.trials, config.data.synthetic_style) == (3, "plain")


def test_judges_are_fine_tuned_unless_a_model_is_named():
    assert load_for("data suspects", None, []).train.init_from
    assert not load_for("data suspects", None, ["model.name=svtrv2-nano"]).train.init_from


def test_the_table_names_only_keys_that_exist():
    paths = [key.split(".") for key in flatten(load_config().model_dump())]
    known = {".".join(path[:length]) for path in paths for length in range(3)}
    assert {name for used, ignored in _KEYS.values() for name in used + ignored} <= known
