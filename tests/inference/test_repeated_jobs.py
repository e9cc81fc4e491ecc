"""A job that is run again notices what has changed since."""

import json
import shutil
import sys

import pandas
from support import write_lines
from support.command_line import run
from support.plugins import forget
from support.sources import MODEL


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
