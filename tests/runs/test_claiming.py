"""One process at a time writes a run, and only with a config that can carry it on."""

import subprocess
import sys

import pytest

from raytrain_ocr import InputError, load_config
from raytrain_ocr.files.location import Location
from raytrain_ocr.runs.identity import Resumption, claim
from raytrain_ocr.runs.lease import RunInUse
from raytrain_ocr.runs.lock import locked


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


def test_two_processes_cannot_write_one_run_and_a_killed_one_leaves_no_lock(tmp_path):
    hold = (
        "import sys; from raytrain_ocr.runs.lock import *\n"
        "with locked(Location.of(sys.argv[1])): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(RunInUse), locked(Location.of(tmp_path)):
            pass
        holder.kill()
    with locked(Location.of(tmp_path)):
        pass
