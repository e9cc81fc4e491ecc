"""`label`, `data suspects` and `data.corrections`, from the command line to a trained model."""

import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import (
    FAMILIES,
    SMALL_SVTR,
    draw,
    fitting,
    folder_of,
    packed,
    small_config,
    write_lines,
)
from support.command_line import run
from support.labelling import KNOWN, RUN, STORED, contents, records_in
from support.pages import TEXTS, flat_page, label_txt
from support.review_page import decisions, leave_old_drafts, press, retype, save, texts, visit

from raytrain_ocr import InputError, Reader
from raytrain_ocr.data import trained_on
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.splits import open_dataset, pack_data
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.prediction import ImageResult, Piece
from raytrain_ocr.labelling import suspects
from raytrain_ocr.labelling.judges import train_judges
from raytrain_ocr.labelling.label_parts import LAYOUT, review_parts
from raytrain_ocr.labelling.picking import pick
from raytrain_ocr.labelling.readings import Reading, reading_of
from raytrain_ocr.labelling.suspects import _judge

LEARNS = {"train__steps": 200, "train__batch_size": 16, "train__log_every": 100, "optim__lr": 0.02}


def write_records(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return file


def labels_of(split):
    return {split.dataset.value("name", r): split.dataset.value("label", r) for r in split.rows}


@pytest.fixture
def prelabelled(tmp_path):
    """A label list, and the records that `label` writes for its images."""
    lines = write_lines(tmp_path / "mine", KNOWN)
    run("label", RUN, lines.parent / "images", tmp_path / "out")
    return lines, records_in(tmp_path / "out/labels.jsonl")


def test_label_writes_a_source_whose_labels_are_marked(tmp_path, prelabelled):
    lines, records = prelabelled
    assert [record["text"] for record in records] == KNOWN
    assert records[0]["image"] == str(lines.parent / "images/0.png")
    assert all(record["labelled_by"].startswith(str(RUN)) for record in records)
    run("data", "pack", tmp_path / "out", tmp_path / "shards")
    checked = run("data", "check", tmp_path / "shards", "--json")
    assert json.loads(checked.stdout)["model_labelled"] == 5
    assert "no person has checked them" in run("eval", RUN, tmp_path / "out").stderr
    assert "exists already" in run("label", RUN, lines, tmp_path / "out", status=2).stderr


def test_labels_of_a_model_are_never_held_out(tmp_path, lines):
    run("label", RUN, write_lines(tmp_path / "more", 200), tmp_path / "out")
    both = [str(tmp_path / "out"), str(lines)]
    train, val = packed(small_config(tmp_path, lines, data__train=both, data__val=None)).open()
    assert len(val.rows) and not val.dataset.by_model()[val.rows].any()
    assert train.dataset.by_model()[train.rows].sum() > 190
    with pytest.raises(InputError, match="too few images with a person's label"):
        list(fitting(small_config(tmp_path, tmp_path / "out", data__val=None)))


@pytest.mark.parametrize(
    "listed",
    [
        "images/0.png\nimages/1.png\n",
        '\ufeff"images\\0.png"\r\n\r\n"images\\1.png"',
        "image,\nimages/0.png,\nimages/1.png,\n",
        "images/0.png\tignored\nimages/1.png\t\n",
    ],
)
def test_a_list_of_images_can_be_labelled_and_predicted(tmp_path, listed):
    write_lines(tmp_path, KNOWN)
    (tmp_path / "list.txt").write_bytes(listed.encode())
    run("label", RUN, tmp_path / "list.txt", tmp_path / "out")
    assert [record["text"] for record in records_in(tmp_path / "out/labels.jsonl")] == KNOWN[:2]
    printed = json.loads(run("predict", RUN, tmp_path / "list.txt", "--json").stdout)
    assert [row["text"] for row in printed["predictions"]] == KNOWN[:2]


def test_label_names_a_bad_image_and_leaves_nothing_if_all_are_bad(tmp_path):
    images = write_lines(tmp_path, KNOWN).parent / "images"
    (images / "2.png").write_bytes(b"")
    done = run("label", RUN, images, tmp_path / "out", "--json")
    assert "(2.png): the image is an empty file" in done.stderr
    assert [json.loads(done.stdout)[key] for key in ("labelled", "unreadable")] == [4, 1]
    run("label", RUN, images / "2.png", tmp_path / "none", status=2)
    assert not (tmp_path / "none").exists()


def test_lines_of_pages_get_files_and_keep_their_page(tmp_path, pages):
    printed = json.loads(run("predict", RUN, pages, "--json").stdout)
    assert [row["image"] for row in printed["predictions"]] == ["p.png#l0", "p.png#l1"]
    run("label", RUN, pages, tmp_path / "out")
    config = small_config(tmp_path, pages)
    with (
        open_dataset(str(pages), config) as cut,
        open_dataset(str(tmp_path / "out"), config) as new,
    ):
        assert (len(cut), len(new)) == (1, 2)
        assert new.value("image", 0) == cut.value("image", 0)
        assert set(new.pages()) == set(cut.pages()) != {0}


def test_label_shows_a_persons_text_first(tmp_path, pages, page):
    run("label", RUN, pages, tmp_path / "out")
    read = [record["text"] for record in records_in(tmp_path / "out/labels.jsonl")]
    visit(page, tmp_path / "out/review.html")
    assert texts(page) == [TEXTS[0], read[1]]
    assert page.locator(".suggestion").all_text_contents() == [read[0]]
    press(page, "x", "Enter")
    retype(page, "new")
    saved = tmp_path / "reviewed.jsonl"
    save(page, saved)
    both = {"data__train": [str(pages), str(saved)], "data__corrections": saved}
    train = packed(small_config(tmp_path, saved, **both)).open()[0]
    assert set(labels_of(train).values()) == {TEXTS[0] + "x", "new"}


@pytest.mark.parametrize(("lacking", "shown"), [([], "mine"), (["by_person"], "abc")])
def test_label_on_a_cluster_shows_a_persons_text_too(tmp_path, lacking, shown):
    reader, image = Reader(RUN), Location.of(write_lines(tmp_path, KNOWN).parent / "images/0.png")
    rows = list(LAYOUT.rows(reader, [Sample("0.png", "mine", image=image)]))
    table = pa.Table.from_pylist(rows, LAYOUT.schema).drop_columns(lacking)  # As 0.3 wrote it.
    pq.write_table(table, tmp_path / "part.parquet")
    out = Location.of(tmp_path)
    review_parts(reader, SimpleNamespace(place=out, files=lambda: [out / "part.parquet"]), "", None)
    assert (
        f'"record":{{"image":"{image}","text":"{shown}"' in (tmp_path / "review.html").read_text()
    )


def test_a_persons_labels_set_the_direction_that_a_model_lacks(tmp_path, page):
    lines = write_lines(tmp_path, KNOWN[:1])
    lines.write_text("images/0.png\tملف PDF جديد\n", encoding="utf-8")
    run("label", RUN, lines, tmp_path / "out")
    assert visit(page, tmp_path / "out/review.html").get_attribute("main .text", "dir") == "rtl"


def test_the_newest_file_holds_the_decisions_of_every_round_of_label(tmp_path, page):
    images = write_lines(tmp_path, KNOWN).parent / "images"
    first, second = tmp_path / "first.jsonl", tmp_path / "second.jsonl"
    run("label", RUN, images, tmp_path / "1")
    press(visit(page, tmp_path / "1/review.html"), "x", "Enter", "Alt+Enter")
    save(page, first)
    press(page, "y", "Enter", "z", "PageUp", "x")  # These are not saved.
    draw("1122").save(images / "3.png")  # The decision on the old image must not label this one.
    (images / "0.png").rename(images / "renamed.png")
    run("label", RUN, images, tmp_path / "2", "--pick", 1, f"data.corrections={first}")
    visit(page, tmp_path / "2/review.html")
    assert "not yet saved" in page.inner_text("#saved")
    assert {
        Path(record["image"]).name: (record["text"], record["review"])
        for record in save(page, second)
        if record["review"] != "unchecked"
    } == {
        "renamed.png": ("abcxx", "checked"),
        "1.png": ("c1", "illegible"),
        "2.png": ("21ay", "checked"),
    }
    run("label", RUN, second, tmp_path / "3", "--pick", 1)  # A saved file may be the source, too.
    with page.context.browser.new_context() as other_browser:
        third = save(visit(other_browser.new_page(), tmp_path / "3/review.html"), first)
    assert {"abcxx", "c1", "21ay"} == {r["text"] for r in third if r["review"] != "unchecked"}


def test_picking_takes_uncertain_lines_for_their_length_and_no_twins():
    texts = {
        "TOTAL 12.50": 0.30,
        "TOTAL 47.10": 0.31,
        "CASHIER": 0.6,
        "THANK YOU AND PLEASE COME AGAIN SOON, GOODS SOLD ARE NOT RETURNABLE": 0.29,
        "SURE": 0.999,
    }
    readings = [Reading(row, text, 0.5, p) for row, (text, p) in enumerate(texts.items())]
    assert [reading.row for reading in pick(readings, 3)] == [0, 2, 3]
    assert sorted(pick(readings, 9)) == readings


def test_a_models_label_gives_way_to_a_person_and_to_validation(tmp_path, prelabelled):
    _, records = prelabelled
    reviewed = [records[0] | {"review": "illegible"}, records[1] | {"review": "checked"}]
    both = [str(tmp_path / "out"), str(write_records(tmp_path / "reviewed.jsonl", reviewed))]
    shutil.copy(records[2]["image"], tmp_path / "copy.png")
    draw(KNOWN[3], 50).save(tmp_path / "3.bin.png")  # It is a variant of `3.png`.
    draw("1122", 50).save(tmp_path / "4.png")  # It is another line, of the same name and size.
    (tmp_path / "val.txt").write_text("copy.png\t21a\n3.bin.png\tbb\n4.png\t1122\n")
    config = small_config(tmp_path, tmp_path / "val.txt", data__train=both)
    dataset, rows = packed(config).open()[0]
    found = [(dataset.value("label", row), dataset.by_model()[row]) for row in rows]
    assert found == [("a2c1", True), ("c1", False)]


def test_a_partly_checked_page_stays_in_one_split(tmp_path):
    run("label", RUN, write_lines(tmp_path, 12), tmp_path / "out")
    records = [
        record | {"page": f"{1 + n // 4 << 61:016x}", "review": "checked" if n % 2 else "unchecked"}
        for n, record in enumerate(records_in(tmp_path / "out/labels.jsonl"))
    ]
    file = write_records(tmp_path / "reviewed.jsonl", records)
    train, val = packed(small_config(tmp_path, file, data__val=None)).open()
    assert (len(train.rows), len(val.rows)) == (8, 2)
    assert set(train.dataset.pages()[train.rows]).isdisjoint(val.dataset.pages()[val.rows])


def test_pick_skips_what_a_person_has_dealt_with(tmp_path):
    images = write_lines(tmp_path, 12).parent / "images"
    run("label", RUN, images, tmp_path / "first")
    records = records_in(tmp_path / "first/labels.jsonl")
    states = ["unchecked"] * 3 + ["illegible"] + ["checked"] * 8
    reviewed = [record | {"review": state} for record, state in zip(records, states, strict=True)]
    config = small_config(tmp_path, write_records(tmp_path / "a.jsonl", reviewed), data__val=None)
    list(fitting(config))
    shutil.copy(records[0]["image"], images / "copy.png")
    later = write_records(tmp_path / "b.jsonl", [records[2] | {"review": "checked"}])
    options = ["--pick", 10, f"data.corrections={later}"]
    run("label", folder_of(config), images, tmp_path / "out", *options)
    picked = sorted(record["image"] for record in records_in(tmp_path / "out/labels.jsonl"))
    assert picked == [record["image"] for record in records[:2]]


def test_whole_pages_are_never_taken_for_lines_silently(tmp_path, pages):
    flat_page().save(pages / "other.png")
    assert "are not read: 1 (1 .png): other.png" in run("predict", RUN, pages).stderr
    (pages / "p.xml").unlink()
    (pages / "Label.txt").write_text(label_txt("p.png"))
    (pages / "classes.txt").write_text("text")
    assert "several label files" in run("label", RUN, pages, tmp_path / "out", status=2).stderr


def test_shards_can_be_predicted():
    printed = json.loads(run("predict", RUN, STORED / "shards-2", "--json").stdout)
    assert [row["text"] for row in printed["predictions"]] == KNOWN[:2]


def test_doubts_are_the_positions_of_unsure_tokens():
    tokens = [Piece("\\pi", 0.5, None), Piece("r", 0.95, None), Piece("r", 0.8, None)]
    assert reading_of(0, ImageResult("\\pi rr", 0.38, characters=tokens)).doubts == (0, 1, 2, 5)


def test_corrections_find_their_lines_by_pixels_and_only_if_checked(tmp_path, prelabelled):
    lines, records = prelabelled
    records[0] |= {"review": "checked", "text": "007"}
    records[1] |= {"review": "illegible"}
    records[2] |= {"text": "unchecked"}
    records[3] |= {"review": "checked", "text": "first"}
    first = write_records(tmp_path / "first.jsonl", records)
    second = write_records(tmp_path / "second.jsonl", [records[3] | {"text": "second"}])
    run("data", "pack", lines, tmp_path / "shards")
    shutil.move(lines.parent, tmp_path / "moved")

    expected = {"images/0.png": "007", "images/2.png": "21a", "images/3.png": "second"}
    expected["images/4.png"] = "a2c1"
    both = f"data.corrections=[{first}, {second}]"
    run("data", "pack", tmp_path / "shards", tmp_path / "corrected", both)
    digests = set()
    for source in (tmp_path / "moved", tmp_path / "shards"):
        packs = packed(small_config(tmp_path, source, data__corrections=[str(first), str(second)]))
        assert list(map(labels_of, packs.open())) == [expected, expected]
        assert "7" in packs.vocab.ids
        digests |= {
            packs.digests()["data.train"],
            packed(small_config(tmp_path, source)).digests()["data.train"],
        }
    assert len(digests) == 2
    assert labels_of(packed(small_config(tmp_path, tmp_path / "corrected")).open()[0]) == expected

    scored = run("eval", RUN, tmp_path / "moved", both, "--json")
    assert json.loads(scored.stdout)["accuracy"] == 0.5
    assert "changes 2 labels, confirms 0, and leaves out 1 illegible" in scored.stderr


def test_corrections_that_cannot_apply_are_reported(tmp_path, prelabelled, lines):
    mine, records = prelabelled
    checked = records[4] | {"review": "checked"}

    def check(file, status):
        return run("data", "check", lines, f"data.corrections={file}", status=status).stderr

    assert "1 of the 1 checked lines" in check(write_records(tmp_path / "a.jsonl", [checked]), 0)
    assert "corrects nothing" in check(tmp_path / "out/labels.jsonl", 0)
    assert "that the review page has saved" in check(mine, 2)
    gone = write_records(tmp_path / "c.jsonl", [r | {"review": "illegible"} for r in records])
    assert "every line" in run("data", "check", mine, f"data.corrections={gone}", status=2).stderr


def test_of_two_decisions_on_an_image_the_later_counts_and_both_are_named(tmp_path, prelabelled):
    lines, records = prelabelled
    copy = str(shutil.copy(records[0]["image"], tmp_path / "copy.png"))
    first, second = (record | {"review": "checked"} for record in records[:2])
    rows = [first | {"text": "aa"}, second | {"text": "bc"}, first | {"image": copy, "text": "cc"}]
    twice = write_records(tmp_path / "twice.jsonl", rows)
    split, _ = packed(small_config(tmp_path, twice, data__corrections=[str(twice)])).open()
    assert labels_of(split) == {first["image"]: "cc", second["image"]: "bc", copy: "cc"}

    theirs = write_records(tmp_path / "theirs.jsonl", [second | {"review": "illegible"}, rows[2]])
    both = run("data", "check", lines, f"data.corrections=[{twice}, {theirs}]").stderr
    source = run("label", RUN, twice, tmp_path / "again").stderr
    assert f"{twice}, line 2 has 'bc', but {theirs}, line 1 has it as illegible" in both
    for said in (both, source):
        assert f"{twice}, line 1 has 'aa', but {twice}, line 3 has 'cc'" in said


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
        judges = [(Reader(RUN), np.array(rows))]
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
        old = [record for record in save(page, tmp_path / "old.jsonl") if record["text"] == "c1"]
        next_round([2], f"data.corrections={saved}")
        assert decided() == ["abc", "c1"]

        # The page that is replaced is one of 0.3, with an edit in the browser.
        old = [old[0] | {"review": "unchecked", "text": "c1a"}]
        content = json.dumps({"key": "", "lines": [{"record": old[0]}]})
        file.write_text(
            '<small class="faint">A review page of raytrain-ocr.</small>'
            f'<script type="application/json" id="content">{content}</script>'
        )
    with page.context.browser.new_context() as third_browser:
        page = third_browser.new_page()
        page.goto(file.as_uri())
        leave_old_drafts(page, old, [[0, "edited", "checked"]])
        next_round([3])
        assert decisions(page) == [("bba", "unchecked")] and decided() == ["edited"]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_judge_has_seen_its_lines(tmp_path, lines, family):
    listed = tmp_path / "twice.txt"
    listed.write_text(lines.read_text() * 2)
    config, judged = small_config(tmp_path, lines, FAMILIES[family], data__root=lines.parent), []
    with open_dataset(str(listed), config) as dataset:
        fingerprints = dataset.column("fingerprint")
        for judge, rows in train_judges(
            dataset.whole(), config, 3, Location.of(tmp_path), lambda *_: 0
        ):
            assert set(judge.engine.seen.trained_on) == set(fingerprints) - set(fingerprints[rows])
            found = _judge(judge, dataset.whole()._replace(rows=rows), lambda *_: 0)
            assert found and all(np.isfinite(s.score) for s in found.values())
            judged += rows.tolist()
    assert sorted(judged) == list(range(80))


def test_a_judges_synthetic_lines_lack_the_labels_that_it_judges(tmp_path):
    lines = write_lines(tmp_path, ["%&%&", *KNOWN])
    synthetic = {"data__synthetic_share": 0.5, "data__synthetic_samples": 60}
    config, seen = small_config(tmp_path, lines, **synthetic), {}
    with open_dataset(str(lines), config) as dataset:
        scratch = Location.of(tmp_path / "scratch")
        for judge, rows in train_judges(dataset.whole(), config, 2, scratch, lambda *_: 0):
            own = pack_data(judge.config, scratch / "packs")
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


def test_eval_says_when_it_scores_training_data(tmp_path, lines):
    first = small_config(tmp_path, lines, name="first")
    other = write_lines(tmp_path / "other", ["cab12c", "2b1cab", "ccc111"])
    second = small_config(tmp_path, other, SMALL_SVTR, train__init_from=folder_of(first).uri)
    list(fitting(first))
    list(fitting(second, validate_base=False))
    scored = run("eval", folder_of(first), lines, "--json")
    assert json.loads(scored.stdout)["trained_on"] == 40
    assert "has trained on 40 of these 40 images" in scored.stderr
    assert "trained_on" not in Reader(folder_of(first).uri).evaluate(other)
    reader = Reader(folder_of(second).uri)
    assert [reader.evaluate(data)["trained_on"] for data in (lines, other)] == [40, 3]


def test_a_large_training_set_is_recognised_from_a_sample(monkeypatch):
    monkeypatch.setattr(trained_on, "MOST_RECORDED", 5000)
    seen, new = np.random.default_rng(0).integers(0, 2**64, (2, 50_000), np.uint64)
    record = trained_on.SeenImages(seen).joined(trained_on.SeenImages())
    assert len(record.trained_on) == 5000 and record.count_trained_on(new) == 0
    mixed = np.concatenate([seen[:3000], new[:9000]])
    assert record.count_trained_on(mixed) == pytest.approx(3000, rel=0.15)


def test_eval_writes_every_result_and_keeps_labels_as_text(tmp_path):
    lines = write_lines(tmp_path, KNOWN[:3])
    lines.write_text("images/0.png\tabc\nimages/1.png\t=1+1\nmissing.png\t007\n")
    for name in ("all.csv", "all.csv", "all.jsonl"):
        run("eval", RUN, lines, "--results", tmp_path / name)
    rows = records_in(tmp_path / "all.jsonl")
    assert [
        [r[key] for key in ("line", "label", "prediction", "correct", "edits")] for r in rows
    ] == [
        [1, "abc", "abc", True, 0],
        [2, "=1+1", "c1", False, 3],
        [3, "007", None, False, None],
    ]
    assert "is missing" in rows[2]["error"]
    with (tmp_path / "all.csv").open() as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["abc", "'=1+1", "'007"]
    with open_dataset(str(tmp_path / "all.csv"), small_config(tmp_path, lines)) as again:
        assert list(again.labels()) == ["abc", "=1+1", "007"]
    run("eval", RUN, tmp_path / "all.jsonl", "--results", tmp_path / "all.jsonl", status=2)
    (tmp_path / "mine.csv").write_text("image,label\n")
    run("eval", RUN, lines, "--results", tmp_path / "mine.csv", status=2)
