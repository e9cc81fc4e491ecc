"""Replaying the step. Without a GPU, a tape of PyTorch's operations stands in for a CUDA graph."""

import math

import pytest
import torch
from support import SMALL_SVTR, SMALL_VIT, packed, set_up_here, small_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from raytrain_ocr.config import with_values
from raytrain_ocr.training.group import Group
from raytrain_ocr.training.plan import make_plan
from raytrain_ocr.training.replay import Replay
from raytrain_ocr.training.setup import set_up

ONE_SHAPE = {"drop_path": 0.2, "image": {"sizes": [[16, 64]]}}
SVTR, VIT = SMALL_SVTR | ONE_SHAPE | {"guidance": 1}, SMALL_VIT | ONE_SHAPE


class Tape(TorchDispatchMode):
    """Like a graph, it runs no Python again, and refuses to hand a value to the host."""

    def __init__(self, work):
        super().__init__()
        self.calls = []
        with self:
            self.result = work()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        outputs = operation(*args, **kwargs or {})
        if operation.namespace == "aten":
            self.calls.append((operation, args, kwargs or {}, outputs))
        return outputs

    @torch.no_grad()
    def __call__(self):
        now = {}

        def current(tensor):
            return now.get(id(tensor), tensor)

        for operation, *inputs, outputs in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, current, inputs)
            results = tree_leaves(operation(*args, **kwargs))
            now.update(zip(map(id, tree_leaves(outputs)), results, strict=True))
        return current(self.result)


def train(config, record, steps=12, meddle=lambda step, number: None):
    setup, notes, results = set_up_here(config), [], []
    update = Replay(setup.step, record, notes) if record else setup.step
    for number in range(steps):
        batch = setup.loader.batch(number)
        if number == steps - 3:
            batch.parts[0].labels.weights[0] = math.nan
        meddle(setup.step, number)
        results.append(update(batch, number, 0.001 * (number + 1)))
    return (torch.stack(results), setup.step.changing_tensors()), notes, update


def assert_same(replayed, plain):
    torch.testing.assert_close(replayed, plain, rtol=1e-4, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize(("model", "name"), [(VIT, "adamw"), (SVTR, "sgd"), (SVTR, "muon")])
def test_a_replay_accumulates_skips_and_follows_rate_and_momentum(tmp_path, lines, model, name):
    def lower_momentum(step, number):
        for group in step.optimizer.param_groups if number == 4 else ():
            group.update({"momentum": 0.5} if name == "sgd" else {"betas": (0.5, 0.99)})

    settings = {"micro_batch_size": 5, "ema": 0.9}
    config = small_config(tmp_path, lines, model, optim__name=name, train=settings)
    replayed, notes, replay = train(config, Tape, meddle=lower_momentum)
    assert notes == []
    assert len(replay.graphs) == 2
    assert replayed[0][:, 2].tolist() == [0] * 9 + [1, 0, 0]
    assert_same(replayed, train(config, None, meddle=lower_momentum)[0])


def reading_the_loss(work):
    return Tape(lambda: torch.tensor(work()[0].item()))


def on_stale_inputs(work):
    parts = tree_map_only(torch.Tensor, torch.clone, work.args[0])
    return Tape(lambda: work.func(parts))


def with_the_rate_baked_in(work):
    tape, step = Tape(work), work.func.__self__
    rate = step.lr.clone()
    return lambda: (step.lr.copy_(rate), tape())[1]


@pytest.mark.parametrize(
    ("record", "fault"),
    [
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


def breaking_off_in_backward(work):
    def fail(gradient):
        raise torch.OutOfMemoryError("no memory")

    with next(work.func.__self__.model.parameters()).register_hook(fail):
        work()


def one_of_two_ranks(rank, config, store):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    replayed, notes, _ = train(config, breaking_off_in_backward, steps=16)
    assert notes == ["Training without CUDA graphs, and so slower: recording failed (no memory)."]
    assert_same(replayed, train(config, None, steps=16)[0])


def test_ranks_give_way_together_though_a_reduction_was_half_made(tmp_path, lines):
    config = small_config(tmp_path, lines, SVTR)
    packed(config)
    torch.multiprocessing.spawn(one_of_two_ranks, (config, tmp_path / "store"), nprocs=2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model", [SMALL_SVTR, SMALL_VIT], ids=["svtr", "vit"])
def test_a_cuda_graph_follows_the_plain_step(tmp_path, lines, model):
    def losses(config):
        setup = set_up(config, make_plan(config, packed(config)), None, Group(torch.device(0)))
        results = [setup.update(setup.loader.batch(n), n, 1e-4 * n)[0] for n in range(30)]
        assert setup.notes == []
        return torch.stack(results)

    config = small_config(tmp_path, lines, model, train__micro_batch_size=5)
    plain = losses(with_values(config, {"train.graph": False}))
    torch.testing.assert_close(losses(config), plain, rtol=0.05, atol=0)
