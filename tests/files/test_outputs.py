"""What commands write appears whole, and never over a user's files."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import small_config, write_lines
from support.command_line import run

from raytrain_ocr import InputError, train
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.driver import open_run
from raytrain_ocr.runs.checkpoint import Checkpoint


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.mark.parametrize(
    "name", ["train.txt", "labels.json", "line.png", "page.html", "their.onnx"]
)
@pytest.mark.parametrize("kind", ["preview", "trace", "report", "export"])
def test_no_output_replaces_another_kind_of_file(tmp_path, trained, lines, kind, name):
    before = (lines.parent / "images/0.png" if name == "line.png" else lines).read_bytes()
    (tmp_path / name).write_bytes(before)
    arguments = {
        "preview": ["data", "preview", lines, "--config", trained / "config.yaml", "--out"],
        "trace": ["bench", trained / "config.yaml", "--seconds", 0.01, "--trace"],
        "report": ["eval", trained / "run", lines, "--report"],
        "export": ["export", "--replace", trained / "run"],
    }
    result = run(*arguments[kind], tmp_path / name, status=2)
    assert (tmp_path / name).read_bytes() == before
    assert name in result.stderr


def test_a_preview_replaces_an_earlier_one(tmp_path, trained, lines):
    out, sheets = tmp_path / "sheet.png", set()
    for count in (1, 30):
        options = ["--config", trained / "config.yaml", "--out", out, "--count", count]
        run("data", "preview", lines, *options)
        sheets.add(out.read_bytes())
    assert len(sheets) == 2


@pytest.mark.parametrize("searching", [False, True])
@pytest.mark.parametrize("file", ["config.yaml", "ray/notes.txt", "search/notes.txt", "run.json"])
def test_a_run_takes_no_folder_that_holds_anything_else(tmp_path, lines, file, searching):
    mine = Location.of(tmp_path / "invoices")
    (mine / file).write(b'{"mine": 1}')
    config, before = small_config(tmp_path, lines, name="invoices"), contents(tmp_path)
    with (
        pytest.raises(InputError, match="another name="),
        open_run(config, mine / "search" if searching else mine, train),
    ):
        pass
    assert contents(tmp_path) == before


@pytest.mark.parametrize("kind", ["pack", "synth", "init"])
def test_a_command_killed_at_any_write_can_be_run_again(tmp_path, lines, monkeypatch, kind):
    out, states = tmp_path / "out", []
    arguments = {
        "pack": ["data", "pack", lines, out],
        "synth": ["data", "synth", out, "--count", 2, "data.synthetic_style=plain"],
        "init": ["init", out],
    }[kind]

    def keep_state(descriptor):
        """Whenever a file is about to be renamed, which is when a kill leaves the most behind."""
        states.append(shutil.copytree(out, tmp_path / f"killed-{len(states)}"))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", keep_state)
        run(*arguments)
    whole = contents(out)
    assert len(states) >= len(whole)
    for state in states:
        shutil.rmtree(out)
        state.rename(out)
        run(*arguments)
        assert {
            name: data for name, data in contents(out).items() if ".partial" not in name
        } == whole


def test_an_unfinished_folder_that_a_user_has_added_to_is_left_alone(tmp_path, lines):
    for name in (".raytrain-ocr-unfinished", "labels.txt", "notes.txt"):
        (tmp_path / name).write_text(name)
    before = contents(tmp_path)
    run("data", "synth", tmp_path, "--count", 1, status=2)
    assert contents(tmp_path) == before


def test_predict_reads_the_rest_and_names_the_bad_images(tmp_path, trained, lines):
    good = (lines.parent / "images/0.png").read_bytes()
    files = {b"a.png": good, b"b.png": good[:40], b"caf\xe9.png": good, b"d.png": good}
    for name, content in files.items():
        (tmp_path / os.fsdecode(name)).write_bytes(content)
    result = run("predict", trained / "run", tmp_path, "--json", status=2)
    found = json.loads(result.stdout)["predictions"]
    assert [Path(row["image"]).name for row in found] == ["a.png", "b.png", r"caf\xe9.png", "d.png"]
    assert ["error" in row for row in found] == [False, True, True, False]
    assert [row["text"] is None for row in found] == [False, True, True, False]
    plain = run("predict", trained / "run", tmp_path, status=2)
    assert plain.stdout.count("\n") == 2
    assert "b.png" in plain.stderr and r"caf\xe9.png" in plain.stderr


def test_every_result_names_its_checkpoint(trained, lines):
    best, image = str(Checkpoint.find(trained / "run").folder), lines.parent / "images/0.png"
    for arguments in (["eval", trained / "run", lines], ["predict", trained / "run", image]):
        assert json.loads(run(*arguments, "--json").stdout).get("checkpoint") == best
        assert best in run(*arguments).output


@pytest.mark.slow
def test_output_is_utf_8_in_any_locale(tmp_path):
    lines = write_lines(tmp_path, ["a"])
    (lines.parent / "images/0.png").rename(lines.parent / "images/café.png")
    lines.write_text("images/café.png\t漢字\n", "utf-8")
    not_utf_8 = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": "latin-1"}
    result = subprocess.run(
        [sys.executable, "-m", "raytrain_ocr", "data", "check", lines, "--json"],
        env=os.environ | not_utf_8,
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.decode())["alphabet"] == ["字", "漢"]


def test_a_full_disk_is_named_by_the_file_that_did_not_fit(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    result = run("init", tmp_path, status=1)
    assert f"No space left on device: '{tmp_path}/experiments/" in result.stderr
    assert not contents(tmp_path)
