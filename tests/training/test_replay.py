"""Replaying the step. Without a GPU, a tape of PyTorch's operations stands in for a CUDA graph."""

import numpy as np
import pytest
import torch
from support import SMALL_SVTR, SMALL_VIT, packed, predict, small_config
from support.tape import Tape, assert_same, reading_the_loss, train
from torch.utils._pytree import tree_map_only

from raytrain_ocr.config import with_values
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.hardware import prepare_process
from raytrain_ocr.training.plan import make_plan
from raytrain_ocr.training.trainer import Trainer

ONE_SHAPE = {"drop_path": 0.2, "image": {"sizes": [[16, 64]]}}
SVTR, VIT = SMALL_SVTR | ONE_SHAPE, SMALL_VIT | ONE_SHAPE


@pytest.mark.parametrize(("model", "name"), [(VIT, "adamw"), (SVTR, "sgd"), (SVTR, "muon")])
def test_a_replay_accumulates_skips_and_follows_the_learning_rate(tmp_path, lines, model, name):
    settings = {"micro_batch_size": 5, "ema": 0.9}
    config = small_config(tmp_path, lines, model, optim__name=name, train=settings)
    replayed, notes, replay = train(config, Tape)
    assert notes == []
    assert len(replay.graphs) == 1
    assert replayed[0][:, 2].tolist() == [0] * 9 + [1, 0, 0]
    assert_same(replayed, train(config, None)[0])


def on_stale_inputs(work):
    parts = tree_map_only(torch.Tensor, torch.clone, work.args[0])
    return Tape(lambda: work.func(parts))


def with_the_rate_baked_in(work):
    tape, step = Tape(work), work.func.__self__
    rate = step.lr.clone()
    return lambda: (step.lr.copy_(rate), tape())[1]


def with_one_weight_frozen(work):
    tape, weight = Tape(work), work.func.__self__.model.classifier.bias.detach()

    def replay():
        before, result = weight.clone(), tape()
        weight.copy_(before)
        return result

    return replay


@pytest.mark.parametrize(
    ("record", "fault"),
    [
        (with_one_weight_frozen, "the replayed update differs"),
        (reading_the_loss, "recording failed (operation not permitted"),
        (with_the_rate_baked_in, "the replayed update differs"),
        (on_stale_inputs, "the replayed loss or gradient differs"),
    ],
)
def test_a_faulty_graph_gives_way_and_leaves_no_trace(tmp_path, lines, record, fault):
    config = small_config(tmp_path, lines, SVTR)
    replayed, (note,), _ = train(config, record)
    assert note.startswith(f"Training without CUDA graphs, and so slower: {fault}")
    assert_same(replayed, train(config, None)[0])


def test_sums_in_any_order_do_not_fail_a_graph(tmp_path, lines):
    """The gradient of attention's key bias is only rounding, and Adam makes a full step of it."""

    def add_rounding(step, number):
        def rounded(gradient):
            return torch.empty_like(gradient).copy_(
                1e-6 * torch.from_numpy(rng.normal(size=len(gradient)))
            )

        if not number:
            step.model.encoder.norm.bias.register_hook(rounded)

    rng = np.random.default_rng(0)
    _, notes, replay = train(small_config(tmp_path, lines, SVTR), Tape, meddle=add_rounding)
    assert (notes, len(replay.graphs)) == ([], 1)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model", [SMALL_SVTR, SMALL_VIT], ids=["svtr", "vit"])
def test_a_cuda_graph_follows_the_plain_step(tmp_path, lines, model):
    def losses(config):
        prepare_process(torch.device(0))
        setup = Trainer(make_plan(config, packed(config)), DistributedContext(torch.device(0)))
        results = []
        for number in range(30):
            batch = setup.loader.batch(number)
            results.append(setup.fast_step(batch, number, 1e-4 * number)[0])
            if number == 20:  # Decoding records graphs of its own, and deletes them.
                with torch.no_grad():
                    predict(setup.plain_step.model.eval(), batch.parts[0].images)
                torch.cuda.empty_cache()
        assert setup.notes == []
        return torch.stack(results)

    config = small_config(tmp_path, lines, model, train__micro_batch_size=5)
    plain = losses(with_values(config, {"train.graph": False}))
    torch.testing.assert_close(losses(config), plain, rtol=0.05, atol=0)
