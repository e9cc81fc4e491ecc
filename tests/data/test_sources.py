"""Every command finds the same lines in a place, and names the files that it does not read."""

import json
import os
import shutil
import sys

import pandas
import pytest
from lxml import etree
from support import draw, write_lines
from support.command_line import run
from support.pages import BOXES, PAGE, corners, page_xml, text_line
from support.plugins import forget
from support.sources import MODEL, predicted

from raytrain_ocr import load_config
from raytrain_ocr.data.splits import open_dataset, pack_data
from raytrain_ocr.files.location import Location


def labelled(place, out):
    result = run("label", MODEL, place, out)
    records = map(json.loads, (out / "labels.jsonl").read_text().splitlines())
    return list(records), " ".join(result.stderr.split())


@pytest.fixture
def scans(tmp_path):
    folder, elsewhere = tmp_path / "all/scans", tmp_path / "elsewhere"
    for number, file in enumerate([folder / "a.png", folder / "sub/b.png", elsewhere / "c.png"]):
        file.parent.mkdir(parents=True, exist_ok=True)
        draw("abc"[: number + 1]).save(file)
    links = {"linked": elsewhere, "again": folder / "sub", "up": folder.parent}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    (elsewhere / "back").symlink_to(folder)
    for name in ("letter.pdf", "photo.heic", ".hidden.png", ".DS_Store"):
        (folder / name).write_bytes(b"x")
    return folder


def test_predict_and_label_read_the_same_files_and_count_the_others(scans, tmp_path):
    for lines, said in (predicted(scans), labelled(scans, tmp_path / "out")):
        names = [os.path.relpath(line["image"], scans) for line in lines]
        assert names == ["a.png", "linked/c.png", "sub/b.png"]
        assert "that are not read: 6 (" in said
        assert all(name in said for name in ("letter.pdf", "photo.heic", ".hidden.png", "again"))


@pytest.mark.parametrize("layout", ["list", "pairs"])
def test_a_labelled_folder_names_the_files_that_no_label_uses(layout, tmp_path):
    folder = write_lines(tmp_path / "data", ["ab", "c1"]).parent
    if layout == "pairs":
        (folder / "labels.txt").unlink()
        for number, text in enumerate(["ab", "c1"]):
            (folder / f"images/{number}.gt.txt").write_text(text)
    (folder / "images/letter.pdf").write_bytes(b"x")
    if layout == "list":
        draw("12").save(folder / "images/forgotten.png")
    for command in (["data", "check"], ["eval", MODEL]):
        said = " ".join(run(*command, folder).stderr.split())
        assert "images/letter.pdf" in said
        assert ("images/forgotten.png" in said) == (layout == "list")


def test_a_folder_of_documents_says_what_it_holds(tmp_path):
    (tmp_path / "letter.pdf").write_bytes(b"x")
    assert "letter.pdf" in run("predict", MODEL, tmp_path, status=2).stderr


@pytest.fixture
def reviewed(write, tmp_path):
    """A page of which only the first line is transcribed, and a person's decisions on the rest."""
    boxes = [*BOXES[:2], (40, 45, 200, 85), (310, 205, 500, 245)]
    texts = ["first", "", "", ""]
    lines = "".join(text_line(f"l{n}", texts[n], corners(*box)) for n, box in enumerate(boxes))
    pages = write({"p.png": PAGE, "p.xml": page_xml(lines)})
    records, _ = labelled(pages, tmp_path / "labelled")
    records[1] |= {"review": "checked", "text": "my <own> text"}
    records[2] |= {"review": "illegible"}
    (file := tmp_path / "reviewed.jsonl").write_text("\n".join(map(json.dumps, records)))
    return pages, file, records


def test_a_correction_makes_an_untranscribed_line_a_sample(reviewed, tmp_path, caplog):
    pages, file, _ = reviewed
    cache, values = Location.of(tmp_path / "packs"), {"data.train": pages, "data.val": pages}
    for corrections, labels in ((None, ["first"]), (file, ["first", "my <own> text"])):
        config = load_config(None, values | {"data.corrections": corrections})
        train, _ = pack_data(config, cache).open()
        assert list(train.dataset.labels()) == labels
    assert "match no image" not in caplog.text
    assert train.dataset.left_out() == {"untranscribed": [f"{pages} (p.png#l3)"]}


def test_corrections_of_plain_images_are_advised_as_the_source(reviewed, lines):
    corrections = f"data.corrections={reviewed[1]}"
    said = run("data", "check", lines.parent / "images", corrections, status=2).stderr
    assert f"Give {reviewed[1]} as the source" in " ".join(said.split())
    run("data", "check", reviewed[1], corrections)


@pytest.mark.parametrize("option", ["--alto", "--page-xml"])
def test_written_pages_have_the_corrections_and_the_name_of_their_image(option, reviewed, tmp_path):
    pages, file, records = reviewed
    records[3] |= {"review": "checked"}  # The person agrees with the model.
    assert records[3]["text"]
    file.write_text("\n".join(map(json.dumps, records)))
    predicted(pages, option, tmp_path / "first")
    lines, said = predicted(
        tmp_path / "first", option, tmp_path / "out", f"data.corrections={file}"
    )
    assert [line["text"] for line in lines[1:3]] == ["my <own> text", "[illegible]"]
    assert "match no" not in said

    with open_dataset(str(tmp_path / "out"), load_config()) as dataset:
        assert list(dataset.labels())[1:] == ["my <own> text", records[3]["text"]]
        assert dataset.by_model().tolist() == [True, False, False]
        assert dataset.readable.all()
    document = etree.parse(tmp_path / "out/p.xml")
    assert document.xpath("//@imageFilename | //*[local-name()='fileName']/text()") == ["p.png"]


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


def test_a_repeated_job_reads_a_changed_file_again_and_keeps_the_row_of_a_lost_one(tmp_path):
    listed, out = write_lines(tmp_path, ["ab", "c1"] * 20), tmp_path / "out"

    def texts():
        summary = json.loads(run("predict", MODEL, listed, "--out", out, "--json").stdout)
        table = pandas.read_parquet(out)
        assert len(table) == 40
        return summary["resumed"], dict(zip(table["image"], table["text"], strict=True))

    _, before = texts()
    assert before["images/0.png"] != before["images/1.png"]
    assert texts() == (40, before)
    shutil.copy2(tmp_path / "images/1.png", tmp_path / "images/0.png")  # Its time stays old.
    (tmp_path / "images/39.png").unlink()
    resumed, after = texts()
    assert after == before | {"images/0.png": before["images/1.png"]}
    assert 0 < resumed < 40


def test_a_repeated_job_is_refused_after_its_plugin_has_changed(lines, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    plugin = tmp_path / "own_plugin.py"
    command = ["predict", MODEL, lines, "--out", tmp_path / "out", "--plugin", plugin]
    for code, status in (("GAIN = 1", 0), ("GAIN = 1", 0), ("GAIN = 2", 2)):
        plugin.write_text(code)
        try:
            said = run(*command, status=status).stderr
        finally:
            forget()
    assert "differs in: the plugins" in said
