"""A run resumes only with the config that it began with."""

import re
import shlex

import pytest

from raytrain_ocr import InputError, load_config
from raytrain_ocr.files.location import Location
from raytrain_ocr.runs.identity import Resumption, claim


def test_a_refusal_lists_every_override_that_resumes_the_run(tmp_path):
    def claimed(*overrides):
        return claim(Location.of(tmp_path), load_config(None, overrides), {}, Resumption(True))

    own = ["seed=3", "optim.lr=1e-5", "data.hold_out=lines"]
    own += ["model.image.sizes=[[32, 64]]", "model.bidi=false", "model.image.rotate_tall=null"]
    run_id = claimed(*own, "train.log_every=7")
    with pytest.raises(InputError, match="seed was 3 and is now 0") as refusal:
        claimed()
    overrides = shlex.split(re.search(r"\(add (.*)\)", str(refusal.value))[1])
    assert len(overrides) == len(own)
    assert claimed(*overrides) == run_id


def test_a_changed_config_is_applied_or_refused_out_loud(tmp_path, caplog):
    def claim_with(overrides, data="one", begun=True):
        resumption = Resumption(begun, ("optim.lr",))
        return claim(
            Location.of(tmp_path), load_config({}, overrides), {"data.train": data}, resumption
        )

    caplog.set_level("INFO", "raytrain_ocr")
    first = claim_with([])
    assert claim_with(["optim.lr=0.5", "data.train=moved.txt"]) == first
    assert "optim.lr was 0.001 and is now 0.5" in caplog.text
    with pytest.raises(InputError, match=r"train\.batch_size was 256 and is now 8"):
        claim_with(["train.batch_size=8"])
    with pytest.raises(InputError, match=r"data\.train holds other data"):
        claim_with([], data="other")
    assert claim_with([], data="other", begun=False) != first
    assert "starts afresh" in caplog.text
