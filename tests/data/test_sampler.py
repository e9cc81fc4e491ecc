"""Which samples each step has."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import small_config, write_lines
from support.labels import plan_of

from raytrain_ocr.data.loading.sampler import Sampler


def test_sources_mix_by_weight(tmp_path):
    big, small = (
        write_lines(tmp_path / "big", ["a"] * 40),
        write_lines(tmp_path / "small", ["b"] * 5),
    )
    sources = [{"path": str(big), "weight": 0.5}, {"path": str(small), "weight": 3}]
    sampler = plan_of(small_config(tmp_path, big, data__train=sources)).sampler

    def epoch(number):
        steps = range(number * sampler.steps_per_epoch, (number + 1) * sampler.steps_per_epoch)
        return Counter(np.concatenate([sampler.batch(step)[1] for step in steps]).tolist())

    assert [epoch(0)[row] for row in range(40, 45)] == [3] * 5
    assert sorted(epoch(0)[row] for row in range(40)) == [0] * 20 + [1] * 20
    assert set(epoch(0)) != set(epoch(1))


@given(st.lists(st.integers(0, 3), min_size=1), st.integers(1, 20), st.integers(0, 3))
def test_an_epoch_shows_each_sample_once_in_batches_of_one_bucket(buckets, batch_size, epoch):
    buckets = np.array(buckets)
    sampler = Sampler(np.arange(len(buckets)), buckets, np.ones(len(buckets)), batch_size, seed=0)
    first = epoch * sampler.steps_per_epoch
    batches = [sampler.batch(first + n) for n in range(sampler.steps_per_epoch)]
    assert sorted(np.concatenate([rows for _, rows in batches])) == list(range(len(buckets)))
    for bucket, rows in batches:
        assert set(buckets[rows]) == {bucket}
        assert (
            sampler.batch_size(bucket) - 1 <= len(rows) <= sampler.batch_size(bucket) <= batch_size
        )


def test_the_order_depends_on_seed_and_epoch_alone():
    def batch(seed, step):
        return (
            Sampler(np.arange(100), np.zeros(100, int), np.ones(100), 50, seed)
            .batch(step)[1]
            .tolist()
        )

    in_turn = Sampler(np.arange(100), np.zeros(100, int), np.ones(100), 50, seed=0)
    assert [in_turn.batch(step).rows.tolist() for step in range(8)][6] == batch(0, 6)
    assert len({frozenset(batch(*at)) for at in [(0, 0), (0, 2), (1, 0)]}) == 3
