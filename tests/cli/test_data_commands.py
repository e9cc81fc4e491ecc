"""`raytrain-ocr data ...`"""

import json
import shutil
import signal

import pytest
from PIL import Image
from support import write_lines
from support.command_line import run

ONE_SIZE = ("model.name=svtrv2-nano", "model.image.sizes=[[32, 64]]")


@pytest.fixture
def labels(tmp_path):
    """Two usable samples, one whose label is too long, and one whose image is empty."""
    file = write_lines(tmp_path / "data", ["ab", "ba", "abc" * 20, "ca"])
    (tmp_path / "data/images/3.png").write_bytes(b"")
    return file


def test_check_counts_and_names_what_is_left_out(labels):
    found = json.loads(run("data", "check", labels, *ONE_SIZE, "--json").stdout)
    assert (found["samples"], found["usable"], sum(found["problems"].values())) == (4, 2, 2)
    words = run("data", "check", labels, *ONE_SIZE).stdout
    assert [f"{n}.png" in words for n in range(4)] == [False, False, True, True]


def test_check_takes_a_config_and_refuses_data_of_no_use(tmp_path):
    labels = write_lines(tmp_path, ["abc" * 4])
    (tmp_path / "narrow.yaml").write_text("model: {image: {sizes: [[32, 32]]}}")
    run("data", "check", labels)
    refused = run("data", "check", labels, "--config", tmp_path / "narrow.yaml", status=2)
    assert "No sample is usable" in refused.stderr


@pytest.mark.parametrize(("count", "shown"), [(48, 2), (1, 1)])
def test_preview_draws_the_usable_samples(tmp_path, labels, count, shown):
    colours = [(200, 0, 0), (0, 200, 0), (200, 200, 0)]
    for number, colour in enumerate(colours):
        Image.new("RGB", (64, 32), colour).save(labels.parent / f"images/{number}.png")
    plain = ("data.augment=none", "model.image.channels=3", "model.image.normalize=symmetric")
    sheet = tmp_path / "sheet.png"
    run("data", "preview", labels, *ONE_SIZE, *plain, "--out", sheet, "--count", count)
    areas = {colour: area for area, colour in Image.open(sheet).getcolors(2**24)}
    *usable, too_long = (areas.get(colour, 0) for colour in colours)
    assert (usable.count(64 * 32), too_long) == (shown, 0)


def test_a_pack_stands_in_for_its_source(tmp_path, labels):
    before = json.loads(run("data", "check", labels, "--json").stdout)
    counts = json.loads(run("data", "pack", labels, tmp_path / "pack", "--json").stdout)
    assert (counts["samples"], counts["unreadable"]) == (4, 1)
    shutil.rmtree(labels.parent)
    after = json.loads(run("data", "check", tmp_path / "pack", "--json").stdout)
    assert all(after[key] == before[key] for key in ("samples", "usable", "problems", "alphabet"))
    again = run("data", "pack", tmp_path / "pack", tmp_path / "copy", status=2)
    assert "packed already" in again.stderr


def test_synth_writes_usable_lines_of_the_dictionary(tmp_path):
    (tmp_path / "dict.txt").write_text("1\n2\n3\n")
    keys = (f"data.dictionary={tmp_path / 'dict.txt'}", "data.space=false")
    run("data", "synth", tmp_path / "out", "--count", 6, "data.synthetic_fonts=bundled", *keys)
    found = json.loads(run("data", "check", tmp_path / "out/labels.txt", "--json").stdout)
    assert (found["samples"], found["usable"]) == (6, 6)
    assert set(found["alphabet"]) <= set("123")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_gives_one_line_and_status_130(labels, monkeypatch, number):
    monkeypatch.setattr(
        "raytrain_ocr.api.inspection.audit", lambda *_, **__: signal.raise_signal(number)
    )
    result = run("data", "check", labels, status=130)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert result.stderr.startswith("Interrupted")
