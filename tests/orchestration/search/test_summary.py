"""The summary's page, on searches that are made up."""

import base64
import html
import math
import random
import re
import shlex
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from raytrain_ocr import load_config
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.search import charts
from raytrain_ocr.orchestration.search.controller import Search
from raytrain_ocr.orchestration.search.result import SearchResult
from raytrain_ocr.orchestration.search.sampler import Sampler
from raytrain_ocr.orchestration.search.space import Space
from raytrain_ocr.orchestration.search.summary import edge_notes, write_summary
from raytrain_ocr.orchestration.search.trials import Trial
from raytrain_ocr.orchestration.tracking.journal import Journal
from raytrain_ocr.orchestration.tracking.recording import Recording
from raytrain_ocr.orchestration.tracking.results import Outcome
from raytrain_ocr.runs.checkpoint import Progress


@pytest.mark.parametrize(
    ("dimension", "best", "end"),
    [
        ({"loguniform": [1e-4, 1e-2]}, 1.2e-4, "low"),
        ({"loguniform": [1e-4, 1e-2]}, 5e-4, None),  # At the edge only on a linear scale.
        ({"loguniform": [1e-4, 1e-2]}, 0.1, "high"),
        ({"uniform": [0.1, 0.9]}, 0.88, "high"),
        ({"grid": ["1e-2", "1e-4", "1e-3"]}, 1e-2, "high"),
        ({"grid": ["1e-2", "1e-4", "1e-3"]}, 1e-3, None),
    ],
)
def test_a_best_value_at_an_edge_is_pointed_out(dimension, best, end):
    config = load_config({"tune": {"space": {"optim.lr": dimension}}})
    notes = " ".join(edge_notes(Space(config), {"optim.lr": best}))
    assert re.findall(r"the (\w+) end", notes) == ([end] if end else [])


def test_a_curve_joins_the_gains_and_reaches_the_trials_end(monkeypatch):
    drawn = []
    monkeypatch.setattr(charts, "_draw_curve", lambda axes, curve, *_: drawn.append(curve))
    curve = [(25, 0.5), (37.5, 0.5), (50, 0.25), (62.5, 0.25), (75, 0.125), (100, 0.125)]
    charts.curves_chart("accuracy", [Trial(0, {}, curve=curve)], None)
    assert drawn == [{25: 0.5, 50: 0.75, 75: 0.875, 100: 0.875}]


def test_a_key_that_decides_who_diverges_matters_most():
    sampler, rng = Sampler(Space(load_config())), random.Random(0)
    drawn = [
        {"optim.lr": 10 ** rng.uniform(-3, -2), "optim.momentum": rng.uniform(0.8, 0.95)}
        for _ in range(16)
    ]
    for key, limit in (("optim.lr", 3e-3), ("optim.momentum", 0.89)):
        shares = sampler.importance([(p, math.inf if p[key] > limit else 0.1) for p in drawn])
        assert shares[key] > 0.7
    assert sampler.importance([(params, math.inf) for params in drawn]) == {}


@pytest.mark.parametrize(
    "more",
    [{}, {"train.batch_size": {"uniform": [8, 64]}}, {"optim.weight_decay": {"uniform": [0, 1]}}],
)
def test_a_searched_value_stays_text(tmp_path, more):
    names = ["<script>$\\no$", "字典"]
    dimensions = {"data.dictionary": {"grid": names}} | more
    tracking = {"uri": "http://me:secret@host"}
    config = load_config({"tune": {"space": dimensions, "trials": 2}, "tracking": tracking})
    space, saved = Space(config), Progress(8, None, 8, {"cer": 0.1, "accuracy": 0.5})
    trials = [
        Trial(0, space.own, Outcome("finished", None, 8, saved), [(100, 0.1)]),
        Trial(1, dict.fromkeys(more, 1) | space.grid[0], Outcome("failed", "<script>", 0)),
    ]
    parent = Recording(Journal(tmp_path), "key", Location.of(tmp_path))
    search = Search(space, None, [], parent, None, None)
    search.trials = trials
    (tmp_path / "best.yaml").write_text("name: <script>")
    results = [trial.result(parent.run) for trial in trials]
    result = SearchResult(results[0], results, "cer", None, "", continue_command="<script>")
    write_summary(search, result)
    page = (parent.run / "summary.html").read().decode()
    assert "<script" not in page
    assert "secret" not in page
    chart = base64.b64decode(re.search(r'base64,([^"]+)', page)[1])
    assert {*names, "failed"} <= set(ElementTree.fromstring(chart).itertext())


def test_a_summary_orders_its_grid_names_its_curves_and_ends_with_a_new_run(tmp_path):
    rates = [0.01 * n for n in (5, 1, 12, 3, 9, 7, 2, 11, 4, 8, 6, 10)]
    tune = {"space": {"optim.lr": {"grid": rates}}, "trials": 13}
    config = load_config({"name": "n" * 80, "tune": tune, "optim": {"lr": 0.055}})
    space, journal = Space(config), Journal(tmp_path)
    parent = Recording(journal, "key", Location.of(tmp_path))
    trials = []
    for number, params in enumerate([space.own, *space.grid]):
        saved = Progress(8, None, 8, {"cer": 0.1 + number / 100, "accuracy": 0.5})
        trials.append(Trial(number, params, Outcome("finished", None, 8, saved), [(100, 0.1)]))
        journal.log(f"key-{number}", 8, {"train/loss": 1.0}, {})
    (tmp_path / "best.yaml").write_text(f"name: {config.name}")
    results = [trial.result(parent.run) for trial in trials]
    result = SearchResult(results[0], results, "cer", None, "")
    search = Search(space, None, [], parent, None, None)
    search.trials = trials
    write_summary(search, result)
    page = (tmp_path / "summary.html").read_text()
    grid, *curves = (
        [
            text
            for text in ElementTree.fromstring(base64.b64decode(chart)).itertext()
            if text.strip()
        ]
        for chart in re.findall(r'base64,([^"]+)', page)
    )
    in_order = [f"{rate:.3g}" for rate in sorted([0.055, *rates])]
    assert grid[grid.index("optim.lr") - 13 : grid.index("optim.lr")] == in_order
    for texts in curves:
        assert {"000 best", *(f"{number:03d}" for number in range(1, 13))} <= set(texts)
    _, _, best, *overrides = shlex.split(
        html.unescape(re.search(r"start:</p>\s*<pre.*?>(.*)</pre>", page)[1])
    )
    assert load_config(best, overrides).name == "n" * 64 + "-trial-000-again"
    assert replace(result, own_params=trials[1].params, beaten=["trial-001"]).notes() == [
        "trial-000 is better than trial-001 (the config's own values), by more than chance "
        "explains."
    ]
