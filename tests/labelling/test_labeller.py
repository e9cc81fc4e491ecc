"""`label`: the labels that it writes, and the lines on its page."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import (
    draw,
    packed,
    small_config,
    write_lines,
)
from support.command_line import run
from support.labelling import EXPORT, KNOWN, RUN, labels_of, records_in, shown_on
from support.pages import TEXTS, flat_page, label_txt
from support.review_page import press, retype, save, texts, visit

from raytrain_ocr import Reader
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.bulk.part_folder import PartFolder
from raytrain_ocr.inference.prediction import ImageResult, Messages, Piece
from raytrain_ocr.labelling import labeller
from raytrain_ocr.labelling.label_table import LAYOUT, doubts_of
from raytrain_ocr.labelling.labeller import review_parts


def test_label_writes_a_source_whose_labels_are_marked(tmp_path):
    lines = write_lines(tmp_path / "mine", KNOWN)
    run("label", RUN, lines.parent / "images", tmp_path / "out")
    records = records_in(tmp_path / "out/labels.jsonl")
    assert [record["text"] for record in records] == KNOWN
    assert records[0]["image"] == str(lines.parent / "images/0.png")
    assert all(record["labelled_by"].startswith(str(RUN)) for record in records)
    run("data", "pack", tmp_path / "out", tmp_path / "shards")
    checked = run("data", "check", tmp_path / "shards", "--json")
    assert json.loads(checked.stdout)["model_labelled"] == 5
    assert "no person has checked them" in run("eval", RUN, tmp_path / "out").stderr
    assert "exists already" in run("label", RUN, lines, tmp_path / "out", status=2).stderr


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
    assert "The image 2.png is an empty file" in done.stderr
    assert [json.loads(done.stdout)[key] for key in ("labelled", "unreadable")] == [4, 1]
    refusal = run("label", RUN, images / "2.png", tmp_path / "none", status=2).stderr
    assert "2.png is an empty file" in refusal and "set data.root" in refusal
    assert not (tmp_path / "none").exists()


def test_the_page_has_the_least_sure_lines_and_the_file_has_all(tmp_path, monkeypatch):
    monkeypatch.setattr(labeller, "MAX_REVIEWED", 4)
    monkeypatch.setattr(labeller, "_ROWS_AT_ONCE", 7)
    images = write_lines(tmp_path, 30).parent / "images"
    done = json.loads(run("label", EXPORT, images, tmp_path / "out", "--json").stdout)
    assert (done["labelled"], done["to_review"]) == (30, 4)
    results = list(Reader(EXPORT).predict(images))
    records = records_in(done["labels"])
    assert [(r["image"], r["text"]) for r in records] == [(r.image, r.text) for r in results]
    least_sure = sorted(results, key=lambda result: result.confidence)[:4]
    shown = [record["image"] for record, *_ in shown_on(tmp_path / "out")]
    assert shown == [result.image for result in least_sure]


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
    engine, image = (
        Reader(RUN).engine,
        Location.of(write_lines(tmp_path, KNOWN).parent / "images/0.png"),
    )
    rows = list(LAYOUT.rows(engine, [Sample("0.png", "mine", image=image)]))
    table = pa.Table.from_pylist(rows, LAYOUT.schema).drop_columns(lacking)  # As 0.3 wrote it.
    pq.write_table(table, tmp_path / f"part-0-{0:016x}.parquet")
    out = Location.of(tmp_path)
    review_parts(engine, PartFolder(out, out), "", None, Messages())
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


def test_whole_pages_are_never_taken_for_lines_silently(tmp_path, pages):
    flat_page().save(pages / "other.png")
    assert "are not read: 1 (1 .png): other.png" in run("predict", RUN, pages).stderr
    (pages / "p.xml").unlink()
    (pages / "Label.txt").write_text(label_txt("p.png"))
    (pages / "classes.txt").write_text("text")
    assert "several label files" in run("label", RUN, pages, tmp_path / "out", status=2).stderr


def test_doubts_are_the_positions_of_unsure_tokens():
    tokens = [Piece("\\pi", 0.5, None), Piece("r", 0.95, None), Piece("r", 0.8, None)]
    assert list(doubts_of(ImageResult("\\pi rr", 0.38, characters=tokens))) == [0, 1, 2, 5]
