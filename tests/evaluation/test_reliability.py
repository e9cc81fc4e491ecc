"""How far `eval` says that a confidence can be trusted."""

import json

import numpy as np
import pytest
from support import FAMILIES, fitting, folder_of, small_config, write_lines
from support.command_line import run

from raytrain_ocr import InputError, Reader
from raytrain_ocr.evaluation.reliability import acceptance, calibration_error
from raytrain_ocr.exporting.export import export


def test_the_calibration_error_is_the_textbooks():
    confidences, correct = np.array([0.95, 1.0, 0.91, 0.94, 0.2]), np.array([1, 1, 1, 0, 1], bool)
    assert calibration_error(confidences, correct) == pytest.approx(0.8 * 0.2 + 0.2 * 0.8)


def test_acceptance_takes_the_lowest_threshold_whose_interval_is_within_the_error_rate():
    confidences, correct = np.tile([0.99, 0.96, 0.9, 0.5], 500), np.tile([1, 1, 1, 0], 500) > 0
    correct[2::40] = False
    found = [acceptance(confidences, correct, rate, total=2500) for rate in (0.03, 0.1, 0.3)]
    assert [one[:3] for one in found] == [(0.96, 1000, 0), (0.9, 1500, 50), (0.5, 2000, 550)]
    assert found[1].scores() == {
        "accepted_share": 0.6,
        "accepted_from": 0.9,
        "accepted_error": 50 / 1500,
    }
    assert 50 / 1500 < found[1].intervals()["accepted_error"][1] < 0.1
    for hopeless in ((~correct & (confidences > 0.5), 0.05), (correct, 0)):
        assert acceptance(confidences, *hopeless, total=2000).scores() == {"accepted_share": 0}


@pytest.mark.parametrize("rate", [0.005, 0.01, 0.05])
def test_few_lines_give_no_threshold_but_a_number_of_lines_that_would(rate):
    def all_right(lines):
        return acceptance(np.full(lines, 0.99), np.ones(lines, bool), rate, lines).scores()

    scores = all_right(122)
    assert scores.keys() == {"accepted_share", "lines_needed"} and not scores["accepted_share"]
    assert all_right(scores["lines_needed"])["accepted_share"] == 1
    assert all_right(scores["lines_needed"] // 2)["accepted_share"] == 0


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_a_run_calibrates_its_checkpoint_and_its_export(tmp_path, family):
    """A third of the validation labels are wrong, which the network cannot know."""
    labels = write_lines(tmp_path / "train", ["ab", "c1"] * 30)
    rows = labels.read_text().splitlines()
    val = labels.with_name("val.txt")
    val.write_text("".join(row + "2" * (n % 3 == 0) + "\n" for n, row in enumerate(rows)))
    changes = {"data__val": str(val), "train__steps": 100, "optim__lr": 0.02}
    config = small_config(tmp_path, labels, FAMILIES[family], data__augment="none", **changes)
    list(fitting(config))
    models = [folder_of(config).uri]
    if family == "svtr":  # Tracing a ViT is slow, and stores the calibration in the same way.
        models.append(export(models[0], tmp_path / "model.onnx")["file"])
    for model in models:
        (found,) = Reader(model).read_each([labels.parent / "images/1.png"])
        assert (found.probability > 0.75, found.confidence) == (
            True,
            pytest.approx(2 / 3, abs=0.07),
        )
        scores = json.loads(run("eval", model, val, "--max-error", 0.7, "--json").stdout)
        assert (scores["calibration_error"] < 0.05, scores["accepted_share"]) == (True, 1)
        low, high = scores["intervals"]["accepted_error"]
        assert low < scores["accepted_error"] == pytest.approx(1 / 3) and 0.4 < high < 0.7
    with pytest.raises(InputError, match=r"For 1%, give 0\.01"):
        Reader(model).evaluate(val, max_error=1)
