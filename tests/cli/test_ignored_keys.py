"""A command refuses the keys that it would ignore."""

import pytest
from support.command_line import run
from support.sources import MODEL


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        (["predict", MODEL, "DATA"], "data.corrections=r.jsonl"),
        (["predict", MODEL, "DATA", "--out", "OUT"], "data={corrections: r.jsonl}"),
        (["predict", MODEL, "DATA"], "train.steps=3"),
        (["predict", MODEL, "DATA"], "data.join=0"),  # The model's own value.
        (["predict", MODEL, "DATA"], "model.image.scale=2"),
        (["eval", MODEL.parent / "runs/svtr", "DATA", "model.ngram=0"], "model.ngram_weight=1"),
        (["train", "CONFIG"], "tune.trials=3"),
        (["bench", "CONFIG"], "train.patience=3"),
        (["doctor"], "tune.trials=3"),
        (["data", "check", "DATA"], "data.train=other.txt"),
        (["data", "check", "DATA"], "model.beam=3"),
        (["data", "preview", "DATA"], "optim.lr=0.1"),
        (["data", "suspects", "DATA"], "data.val=other.txt"),
        (["data", "pack", "DATA", "OUT"], "data.augment=none"),
        (["data", "synth", "OUT"], "data.synthetic_samples=5"),
    ],
)
def test_a_key_that_a_command_ignores_is_refused(arguments, key, lines, tmp_path):
    (tmp_path / "config.yaml").write_text("tune: {trials: 2}")
    places = {"DATA": lines, "OUT": tmp_path / "out", "CONFIG": tmp_path / "config.yaml"}
    said = run(*(places.get(a, a) for a in arguments), key, status=2).stderr
    assert key.split("=")[0].replace("data", "", key.startswith("data=")) in said
    assert "does not exist" not in said
    assert not (tmp_path / "out").exists()
