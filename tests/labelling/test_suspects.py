"""`data suspects`: its judges, its ranking and its page."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import (
    FAMILIES,
    draw,
    fitting,
    folder_of,
    packed,
    small_config,
    write_lines,
)
from support.command_line import run
from support.labelling import KNOWN, RUN, contents, labels_of
from support.review_page import press, retype, save, texts, visit

from raytrain_ocr import InputError, Reader
from raytrain_ocr.data.splits import open_dataset, pack_splits
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.files.location import Location
from raytrain_ocr.labelling import suspects
from raytrain_ocr.labelling.judges import train_judges
from raytrain_ocr.labelling.suspects import _judge

LEARNS = {"train__steps": 200, "train__batch_size": 16, "train__log_every": 100, "optim__lr": 0.02}


@pytest.fixture(scope="module")
def suspected(tmp_path_factory):
    """A label list with two wrong labels, and what `data suspects` says of it."""
    folder = tmp_path_factory.mktemp("suspected")
    lines = write_lines(folder / "mine", [*KNOWN, "1bb2", "ca"] * 14)
    rows = dict(row.split("\t") for row in lines.read_text().splitlines())
    wrong = [image for image, label in rows.items() if len(label) == 4 and label[1] != "c"][:2]
    truth = {image: rows[image] for image in wrong}
    rows |= {image: rows[image][0] + "c" + rows[image][2:] for image in wrong}
    lines.write_text("".join(f"{image}\t{label}\n" for image, label in rows.items()))
    (folder / "judge.yaml").write_text(json.dumps(small_config(folder, lines, **LEARNS).public()))
    before = contents(lines.parent)
    options = ["--config", folder / "judge.yaml", "--out", folder / "page.html", "--json"]
    found = json.loads(run("data", "suspects", lines, *options).stdout)["suspects"]
    assert contents(lines.parent) == before
    return lines, truth, found


@pytest.mark.slow
def test_wrong_labels_rank_first(suspected):
    _, truth, found = suspected
    assert {suspect["image"]: suspect["prediction"] for suspect in found[:2]} == truth
    assert [s["score"] for s in found] == sorted((s["score"] for s in found), reverse=True)


def test_suspects_are_corrected_by_keyboard_and_trained_on(tmp_path, suspected, page):
    lines, truth, found = suspected
    visit(page, lines.parent.parent / "page.html")
    assert texts(page)[:2] == [suspect["label"] for suspect in found[:2]]
    press(page, "Control+Enter")
    retype(page, truth[found[1]["image"]])
    press(page, "Enter")
    page.reload()
    visit(page, lines.parent.parent / "page.html")
    save(page, tmp_path / "reviewed.jsonl")

    config = small_config(tmp_path, lines, data__corrections=tmp_path / "reviewed.jsonl", **LEARNS)
    assert truth.items() <= labels_of(packed(config).open()[0]).items()
    list(fitting(config))
    read = Reader(folder_of(config).uri).read([lines.parent / image for image in truth])
    assert [prediction.text for prediction in read] == list(truth.values())


def test_a_second_round_of_suspects_keeps_saved_and_unsaved_decisions(tmp_path, monkeypatch, page):
    lines = write_lines(tmp_path, KNOWN)
    lines.write_text("".join(f"images/{n}.png\t{text}a\n" for n, text in enumerate(KNOWN)))
    file, saved = tmp_path / "suspects.html", tmp_path / "reviewed.jsonl"

    def next_round(rows, *overrides):
        judges = [(Reader(RUN).engine, np.array(rows))]
        monkeypatch.setattr(suspects, "train_judges", lambda *_: judges)
        run("data", "suspects", lines, "--out", file, *overrides)
        return visit(page, file)

    def decided():
        records = save(page, saved)
        return sorted(r["text"] for r in records if r["review"] != "unchecked")

    press(next_round([0]), "Control+Enter")
    assert decided() == ["abc"]
    with page.context.browser.new_context() as other_browser:
        page = other_browser.new_page()
        press(next_round([1], f"data.corrections={saved}"), "Control+Enter")
        next_round([2], f"data.corrections={saved}")
        assert decided() == ["abc", "c1"]


def test_rows_in_memory_get_files_beside_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(suspects, "train_judges", lambda *_: [(Reader(RUN).engine, np.arange(2))])
    found = suspects.find_suspects(
        [(draw("abc"), "abc"), (draw("c1"), "c2")], out=tmp_path / "s.html"
    )
    assert [suspect[:4] for suspect in found.suspects] == [("row 1", None, "c2", "c1")]
    (crop,) = (tmp_path / "s-images").iterdir()
    assert found.samples == 2 and str(crop) in Path(found.page).read_text()
    with pytest.raises(InputError, match="from 2 to 20"):
        suspects.find_suspects([], folds=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_judge_has_seen_its_lines(tmp_path, lines, family):
    listed = tmp_path / "twice.txt"
    listed.write_text(lines.read_text() * 2)
    config, judged = small_config(tmp_path, lines, FAMILIES[family], data__root=lines.parent), []
    with open_dataset(str(listed), config) as dataset:
        fingerprints = dataset.column("fingerprint")
        for judge, rows in train_judges(dataset.whole(), config, 3, Location.of(tmp_path)):
            assert set(judge.seen.trained_on) == set(fingerprints) - set(fingerprints[rows])
            found = _judge(judge, dataset.whole()._replace(rows=rows))
            assert found and all(np.isfinite(s.score) for s in found.values())
            judged += rows.tolist()
    assert sorted(judged) == list(range(80))


def test_a_judges_synthetic_lines_lack_the_labels_that_it_judges(tmp_path):
    lines = write_lines(tmp_path, ["%&%&", *KNOWN])
    synthetic = {"data__synthetic_share": 0.5, "data__synthetic_samples": 60}
    config, seen = small_config(tmp_path, lines, **synthetic), {}
    with open_dataset(str(lines), config) as dataset:
        scratch = Location.of(tmp_path / "scratch")
        for judge, rows in train_judges(dataset.whole(), config, 2, scratch):
            own = pack_splits(judge.config, scratch / "packs")
            seen[0 in rows] = any("%&%&" in label for label in Dataset(own.train[1:]).labels())
            assert "%" in judge.vocab.ids
    assert seen == {True: False, False: True}


def test_a_base_that_knows_the_lines_cannot_judge_them(tmp_path, lines):
    config = small_config(tmp_path, lines)
    list(fitting(config))
    options = [f"train.init_from={folder_of(config)}", "--out", tmp_path / "page.html"]
    assert "has trained on 40 of" in run("data", "suspects", lines, *options, status=2).stderr
    options[-1] = shutil.copy(lines, tmp_path / "mine.html")
    assert "exists already" in run("data", "suspects", lines, *options, status=2).stderr
