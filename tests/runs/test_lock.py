"""One writer for each run."""

import fcntl
import subprocess
import sys
import threading

import pytest

from raytrain_ocr.files.location import Location
from raytrain_ocr.runs.lease import RunInUse
from raytrain_ocr.runs.lock import is_in_use, locked


def test_asking_whether_a_run_is_in_use_changes_nothing(tmp_path):
    run = Location.of(tmp_path / "run")
    assert not is_in_use(run)
    assert not run.exists()
    with locked(run):
        assert is_in_use(run)
        assert is_in_use(run)
    assert not is_in_use(run)


def test_a_run_starts_while_another_process_asks_about_it(tmp_path):
    asker = (tmp_path / ".lock").open("w+b")
    fcntl.flock(asker, fcntl.LOCK_SH)
    assert not is_in_use(Location.of(tmp_path))
    threading.Timer(0.1, asker.close).start()
    with locked(Location.of(tmp_path)):
        assert asker.closed


@pytest.mark.slow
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
