"""What training makes of a model's labels, and of the corrections that a person has saved."""

import json
import shutil

import pytest
from support import (
    draw,
    fitting,
    packed,
    small_config,
    write_lines,
)
from support.command_line import run
from support.labelling import KNOWN, RUN, labels_of, records_in, write_records

from raytrain_ocr import InputError


@pytest.fixture
def prelabelled(tmp_path):
    """A label list, and the records that `label` writes for its images."""
    lines = write_lines(tmp_path / "mine", KNOWN)
    run("label", RUN, lines.parent / "images", tmp_path / "out")
    return lines, records_in(tmp_path / "out/labels.jsonl")


def test_labels_of_a_model_are_never_held_out(tmp_path, lines):
    run("label", RUN, write_lines(tmp_path / "more", 200), tmp_path / "out")
    both = [str(tmp_path / "out"), str(lines)]
    train, val = packed(small_config(tmp_path, lines, data__train=both, data__val=None)).open()
    assert len(val.rows) and not val.dataset.by_model()[val.rows].any()
    assert train.dataset.by_model()[train.rows].sum() > 190
    with pytest.raises(InputError, match="too few images with a person's label"):
        list(fitting(small_config(tmp_path, tmp_path / "out", data__val=None)))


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
