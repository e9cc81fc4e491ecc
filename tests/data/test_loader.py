"""Batches do not depend on who builds them."""

import pytest
import torch
from support import CPU, packed, small_config

from raytrain_ocr.data.loading.batch import Images, Labels
from raytrain_ocr.data.loading.loader import MicroBatch
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.plan import make_plan


@pytest.mark.slow
def test_processes_decode_the_batches_that_the_worker_would(tmp_path, lines):
    config = small_config(tmp_path, lines, data__cache_gib=1e-5)  # Room for a few of the images.
    loader = make_plan(config, packed(config)).loader(4, DistributedContext(CPU))
    apart = [batch.parts for batch in loader.batches(range(12), processes=2)]
    here = [loader.batch(step).parts for step in range(12)]
    torch.testing.assert_close(apart, here, rtol=0, atol=0)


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
