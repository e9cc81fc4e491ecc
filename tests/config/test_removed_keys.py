"""`model.guidance` and `data.join`, in what an earlier release stored and in a new config."""

import json
import shutil

import pytest
import torch
from support import STORED, fitting, folder_of, small_config

from raytrain_ocr import InputError, Reader, load_config, register_model
from raytrain_ocr.config import with_values
from raytrain_ocr.config.removed import REMOVED_KEYS
from raytrain_ocr.plugins.registry import MODELS
from raytrain_ocr.runs.checkpoint import MANIFEST, OPTIMIZER, WEIGHTS, Checkpoint, step_folder


@pytest.mark.parametrize("key", REMOVED_KEYS)
def test_a_new_config_may_name_one_only_to_turn_it_off(tmp_path, key):
    assert load_config(None, [f"{key}=0.0"]) == load_config({key: 0}) == load_config()
    (file := tmp_path / "new.yaml").write_text("seed: 1\n{}: {{{}: 0.05}}".format(*key.split(".")))
    with pytest.raises(InputError, match=f"line 2: {key} has been removed.*Delete the key"):
        load_config(file)
    with pytest.raises(InputError, match=f"{key} has been removed"):
        with_values(load_config(), {key: 10})


def test_a_runs_own_config_opens_with_a_warning(tmp_path, caplog):
    run = shutil.copytree(STORED / "v3/runs/svtr", tmp_path / "run")
    plain, text = load_config(file := run / "config.yaml"), file.read_text()
    assert not caplog.text
    file.write_text(text.replace("guidance: 0.0", "guidance: 0.5").replace("join: 0.0", "join: 1"))
    assert load_config(file) == plain
    assert all(f"{key} has been removed" in caplog.text for key in REMOVED_KEYS)


def test_a_checkpoint_with_a_guidance_decoder_predicts_and_resumes(tmp_path, lines):
    config = small_config(tmp_path, lines, train__steps=4)
    list(fitting(config))
    saved = Checkpoint.open(step_folder(folder_of(config), 4))
    expected = Reader(saved.folder.uri).evaluate(lines)["loss"]

    more = {WEIGHTS: "guidance.query.weight", OPTIMIZER: "guidance.query.weight/momentum_buffer"}
    files = {file: saved.tensors(file) | {name: torch.ones(2, 2)} for file, name in more.items()}
    saved.with_files(files).save()
    manifest = json.loads((saved.folder / MANIFEST).read())
    manifest["config"]["model"]["guidance"], manifest["config"]["data"]["join"] = 0.5, 0.3
    (saved.folder / MANIFEST).write(json.dumps(manifest).encode())

    assert Reader(saved.folder.uri).evaluate(lines)["loss"] == expected
    opening, *_, last = fitting(with_values(config, {"train.steps": 8}))
    assert (opening.step, last.status) == (4, "finished")


def test_another_family_may_have_a_key_of_that_name():
    try:
        register_model("guided")(lambda guidance=0.0: None)
        assert load_config({"model": {"name": "guided", "guidance": 2}}).model.guidance == 2
    finally:
        MODELS.restore({})
