"""`raytrain-ocr import ...`"""

import json

from support.command_line import run
from support.paddle_weights import write_peer

from raytrain_ocr import Reader, load_config
from raytrain_ocr.files.outputs import UNFINISHED


def test_config_prints_a_config_of_ours(tmp_path):
    write_peer(tmp_path, "svtrv2")
    other = tmp_path / "other.txt"
    other.write_text("x\ny\n")
    printed = run("import", "config", tmp_path / "peer.yml", "--dictionary", other).stdout
    (tmp_path / "ours.yaml").write_text(printed)
    config = load_config(tmp_path / "ours.yaml")
    assert (config.model.dims, config.data.dictionary) == ([8, 16], str(other))


def test_weights_writes_a_checkpoint_and_lists_the_rest(tmp_path, lines):
    write_peer(tmp_path, "svtrv2")
    (tmp_path / "other.txt").write_text("x\ny\nz\n")
    files = [tmp_path / name for name in ("peer.yml", "best.pdparams", "out")]
    printed = run("import", "weights", *files, "--dictionary", tmp_path / "other.txt").stdout
    assert "Not used: head.gtc_head.decoder.0.mlp.fc1.weight" in printed.splitlines()
    assert Reader(tmp_path / "out").vocab.tokens == ("x", "y", "z")
    assert json.loads(run("eval", tmp_path / "out", lines, "--json").stdout)["samples"] == 40


def test_weights_clears_what_a_killed_import_left(tmp_path):
    write_peer(tmp_path, "svtr")
    (out := tmp_path / "out").mkdir()
    for name in (UNFINISHED, "model.safetensors"):
        (out / name).touch()
    run("import", "weights", tmp_path / "peer.yml", tmp_path / "best.pdparams", out)
    assert Reader(out).vocab.tokens == ("a", "b", "c")
    assert not (out / UNFINISHED).exists()


def test_weights_leaves_another_folder_alone(tmp_path):
    write_peer(tmp_path, "svtr")
    before = sorted(tmp_path.iterdir())
    run("import", "weights", tmp_path / "peer.yml", tmp_path / "best.pdparams", tmp_path, status=2)
    assert sorted(tmp_path.iterdir()) == before
