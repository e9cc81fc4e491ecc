"""One writer for each run."""

import threading
from concurrent.futures import ThreadPoolExecutor

from filelock import lock_descriptor

from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.lock import is_in_use, locked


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
    lock_descriptor(asker.fileno())
    threading.Timer(0.1, asker.close).start()
    with locked(Location.of(tmp_path)):
        assert asker.closed


def test_those_who_ask_do_not_take_each_other_for_a_writer(tmp_path):
    (tmp_path / ".lock").touch()
    with ThreadPoolExecutor(2) as threads:
        assert not any(threads.map(is_in_use, [Location.of(tmp_path)] * 20))
