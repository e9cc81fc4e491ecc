"""The smallest run."""

from support import fitting, small_config, write_lines


def test_a_run_shorter_than_a_batch_or_its_validation_still_ends_with_a_best(tmp_path):
    train = {"steps": 1, "batch_size": 256, "validate_every": 1000}
    *_, last = fitting(
        small_config(tmp_path, write_lines(tmp_path, 3), train=train, optim__warmup=0.9)
    )
    assert (last.status, last.saved.best_step) == ("finished", 1)
    assert "val/empty_share" in last.metrics
