"""One writer for each run."""

import fcntl
import threading

from raytrain_ocr.files.location import Location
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
