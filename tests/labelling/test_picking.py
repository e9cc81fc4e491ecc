"""Which lines `label --pick` takes."""

import shutil

from support import (
    fitting,
    folder_of,
    small_config,
    write_lines,
)
from support.command_line import run
from support.labelling import RUN, records_in, write_records

from raytrain_ocr.labelling.picking import pick
from raytrain_ocr.labelling.readings import Reading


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
