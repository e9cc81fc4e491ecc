"""Every command finds the same lines in a place, and names the files that it does not read."""

import json
import os

import pytest
from lxml import etree
from support import draw, write_lines
from support.command_line import run
from support.pages import BOXES, PAGE, corners, page_xml, text_line
from support.sources import CROP, MODEL, predicted, refusal

from raytrain_ocr import load_config
from raytrain_ocr.data.splits import open_dataset, pack_splits
from raytrain_ocr.files.location import Location


@pytest.mark.parametrize(
    "table",
    [
        "id,filename\n7,a.png\n",
        "Scans\nid;file;date\n7;a.png;2020\n",
        "image\tid\na.png\t7\n",
        "text,image\nab,a.png\n",
    ],
)
def test_predict_takes_the_image_column_of_a_table(write, table):
    folder = write({"t.csv": table, "a.png": CROP})
    assert [line["image"] for line in predicted(folder / "t.csv")[0]] == ["a.png"]


@pytest.mark.parametrize("key", ["data.root=other", "data.columns=[a, b]"])
def test_predict_refuses_the_keys_of_a_list_for_plain_images(write, key):
    folder = write({"lines/a.png": CROP, "list.txt": "a.png\n"})
    for place in ("lines", "lines/a.png"):
        assert f"uses {key.partition('=')[0]} only" in refusal(
            "predict", MODEL, folder / place, key
        )
    lines, _ = predicted(folder / "lines", folder / "list.txt", f"data.root={folder / 'lines'}")
    assert len(lines) == 2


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
        train, _ = pack_splits(config, cache).open()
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
