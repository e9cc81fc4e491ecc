import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CPU, packed, small_config

from raytrain_ocr.data.loading.batch import Images, Labels
from raytrain_ocr.data.loading.loader import MicroBatch
from raytrain_ocr.data.loading.sampler import Sampler
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.plan import make_plan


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

    assert batch(0, 2) == batch(0, 2)
    assert len({frozenset(batch(*at)) for at in [(0, 0), (0, 2), (1, 0)]}) == 3


def test_a_step_has_the_same_samples_and_draws_on_any_workers(tmp_path, lines):
    config = small_config(tmp_path, lines)
    plan = make_plan(config, packed(config))

    def seen(step, ranks, micro):
        loaders = [
            plan.loader(micro, DistributedContext(CPU, rank, ranks)) for rank in range(ranks)
        ]
        parts = [part for loader in loaders for part in loader.batch(step).parts]
        assert len({part.images.pixels.shape for part in parts}) == 1
        assert len(parts[0].draws) <= micro
        return [
            (pixels.numpy().tobytes(), draws.tolist())
            for part in parts
            for pixels, draws, weight in zip(
                part.images.pixels, part.draws, part.labels.weights, strict=True
            )
            if weight
        ]

    for step in range(6):
        assert seen(step, 1, 10) == seen(step, 3, 2) == seen(step, 16, 1)


def test_mapping_a_micro_batch_reaches_every_tensor():
    numbers = [torch.tensor(number) for number in range(6)]
    part = MicroBatch(Images(*numbers[:2]), Labels(*numbers[2:5]), numbers[5])
    assert part.tensors() == numbers
    assert part.map(torch.neg).tensors() == [0, -1, -2, -3, -4, -5]
