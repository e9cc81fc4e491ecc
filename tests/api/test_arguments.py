"""The forms in which people pass a config, overrides and a model."""

import pandas as pd
import pytest
from support import STORED, draw

import raytrain_ocr as ocr
from raytrain_ocr.orchestration.tracking.results import RunResult

EXPORT, RUN = STORED / "v3/svtr.onnx", STORED / "v3/runs/svtr"


@pytest.mark.parametrize("given", [["model.beam=3"], "model.beam=3", {"model.beam": 3}])
def test_overrides_may_be_strings_one_string_or_a_dict(given):
    assert ocr.Reader(EXPORT, given).config.model.beam == 3
    assert ocr.load_config(None, given).model.beam == 3
    changed = ocr.load_config(ocr.load_config({"name": "mine"}), given)
    assert (changed.name, changed.model.beam) == ("mine", 3)


def test_a_value_in_a_dict_stays_as_it_is(tmp_path):
    root = tmp_path / 'a: "b" # ü\\c 😀'
    assert ocr.Reader(EXPORT, {"data.root": root}).config.data.root == str(root)
    assert ocr.Reader(EXPORT, {"data.root": None}).config.data.root is None


def test_a_config_may_be_a_dict_or_a_file(tmp_path):
    (file := tmp_path / "c.yaml").write_text("data: {columns: [scan, truth]}")
    table = pd.DataFrame({"scan": [draw("ab"), draw("c")], "truth": ["ab", "c"]})
    for number, config in enumerate([file, {"data": {"columns": ["scan", "truth"]}}]):
        assert ocr.pack_data(table, tmp_path / str(number), config) == (2, 0)


def test_a_result_stands_for_its_best_checkpoint():
    best = ocr.Reader(RUN).checkpoint
    assert ocr.Reader(RunResult("finished", 1, best, None, {}, None)).checkpoint == best
    with pytest.raises(ocr.InputError, match="has no checkpoint"):
        ocr.Reader(RunResult("diverged", 1, None, None, {}, None))


def test_a_misplaced_argument_is_named():
    table = pd.DataFrame({"image": [draw("ab")], "text": ["ab"]})
    with pytest.raises(ocr.InputError, match="train_data=rows"):
        ocr.train({}, table)
    with pytest.raises(ocr.InputError, match="overrides must be"):
        ocr.evaluate(EXPORT, table, ocr.load_config())
    with pytest.raises(TypeError, match="column of images"):
        ocr.Reader(EXPORT).read(table)
    with pytest.raises(ocr.InputError, match="is a tuple"):
        ocr.Reader(EXPORT).read([(draw("ab"), "ab")])


def test_empty_labels_are_counted_when_they_are_scored(caplog):
    ocr.Reader(EXPORT).evaluate([(draw("ab"), "ab"), (draw("c"), " ")])
    assert "1 labels are empty" in caplog.text
