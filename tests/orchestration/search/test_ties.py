"""Which trials the winner of a search has really beaten."""

import pytest
from support import packed, small_config, write_lines

from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.search.ties import rival_trials, store_predictions
from raytrain_ocr.orchestration.search.trials import Trial
from raytrain_ocr.orchestration.tracking.results import Outcome
from raytrain_ocr.runs.checkpoint import Progress
from raytrain_ocr.training.report import Report


@pytest.mark.parametrize(
    ("rivals", "tied", "beaten"),
    [
        ([range(12)], [1], []),  # Its mistakes may all be on one page.
        ([range(0, 60, 5)] * 8, [], [1, 2, 3, 4, 5]),
        ([[0], range(0, 60, 5)], [1], [2]),
        ([[0], *[range(0, 60, 5)] * 12], [1], []),  # The best of so many may lead by luck.
    ],
)
def test_a_search_names_only_the_trials_that_are_really_beaten(tmp_path, rivals, tied, beaten):
    packs = packed(small_config(tmp_path, write_lines(tmp_path, ["abc"] * 60)))
    images, trials = packs.open()[1].dataset.column("fingerprint").tolist(), []
    saved = Progress(step=8, best_step=8, best_metrics={"accuracy": 1})
    for number, mistakes in enumerate([(), *rivals]):
        texts = {image: "ab" if row in mistakes else "abc" for row, image in enumerate(images)}
        trials.append(Trial(number, {}, Outcome(status="finished", saved=saved)))
        report = Report(8, 8, saved=saved, predictions=texts)
        store_predictions(Location.of(tmp_path / trials[-1].name), report)
    found = rival_trials(Location.of(tmp_path), trials, packs, "accuracy")
    assert [[int(name[-3:]) for name in names] for names in found] == [tied, beaten]
