"""One optimizer step, and the average of the weights."""

import copy
import math
from typing import NamedTuple

import pytest
import torch
from support import (
    CPU,
    FAMILIES,
    folder_of,
    random_images,
    set_up_here,
    small_config,
    weights_at,
)
from support.tape import Tape, assert_same

from raytrain_ocr import load_config
from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.loading.augment import DRAWS
from raytrain_ocr.data.loading.loader import Batch, MicroBatch
from raytrain_ocr.networks.network import Loss, Network
from raytrain_ocr.runs import checkpoint
from raytrain_ocr.training.acceleration import memory
from raytrain_ocr.training.acceleration.cuda_graph_step import CudaGraphStep
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.ema import Ema
from raytrain_ocr.training.health import Health
from raytrain_ocr.training.log_window import Window
from raytrain_ocr.training.report import Report
from raytrain_ocr.training.saver import Saver
from raytrain_ocr.training.step import Step


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_the_step_equals_a_plain_pytorch_step(tmp_path, lines, name):
    optim = {"name": name, "momentum": 0.7, "clip": 2, "weight_decay": 0.1}
    config = small_config(tmp_path, lines, optim=optim, data__augment="none")
    setup = set_up_here(config)
    plain = copy.deepcopy(setup.plain_step.model)
    groups = [
        {"params": [p for p in plain.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in plain.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.SGD(groups, 0.01, 0.7)
    if name == "adamw":
        optimizer = torch.optim.AdamW(groups, 0.01, (0.7, 0.99))
    # A key's bias has no gradient but rounding errors, which AdamW may scale up to a step.
    exact = [key for key in plain.state_dict() if not key.endswith("qkv.bias")]
    for step in range(4):
        batch = setup.loader.batch(step)
        loss, norm, _ = setup.plain_step(batch, step, 0.01)
        plain_loss = plain(*batch.parts[0][:2]).total / batch.samples
        plain_loss.backward()
        plain_norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 2)
        optimizer.step()
        optimizer.zero_grad()
        assert plain_norm > 2
        torch.testing.assert_close(
            (loss, norm), (plain_loss.detach(), plain_norm), rtol=1e-3, atol=0
        )
        ours, theirs = (
            {key: model.state_dict()[key] for key in exact}
            for model in (setup.plain_step.model, plain)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["adamw", "sgd", "muon"])
def test_a_step_with_nan_leaves_no_trace(tmp_path, lines, name):
    config = small_config(tmp_path, lines, optim__name=name)
    hurt, spared = set_up_here(config), set_up_here(config)
    for step in range(3):
        poison = hurt.plain_step.model.encoder.register_forward_pre_hook(
            lambda _, x: x[0] * math.nan
        )
        assert hurt.plain_step(hurt.loader.batch(9), 9, 0.01)[2] == 1
        poison.remove()
        for setup in (hurt, spared):
            assert setup.plain_step(setup.loader.batch(step), step, 0.01)[2] == 0
    for key, value in spared.plain_step.model.state_dict().items():
        assert not value.is_floating_point() or torch.equal(
            value, hurt.plain_step.model.state_dict()[key]
        )


@pytest.mark.parametrize("model", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(tmp_path, lines, model, precision):
    def results(precision):
        setup = set_up_here(small_config(tmp_path, lines, model, train__precision=precision))
        return torch.tensor([setup.plain_step(setup.loader.batch(n), n, 1e-3) for n in range(3)])

    half, full = results(precision), results("fp32")
    torch.testing.assert_close(half, full, rtol=0.05, atol=0)
    assert not torch.equal(half, full)


def average_of(values, decay, skipped=()):
    """The average of a weight that begins at 0, and has these values after each step."""
    model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    model.weight.fill_(0)
    ema = Ema(model, decay)
    for number, value in enumerate(values):
        model.weight.fill_(value)
        ema.update(skip=torch.tensor(number in skipped))
    with ema.applied():
        mean = model.weight.item()
    assert model.weight.item() == values[-1]
    return mean


@pytest.mark.parametrize("steps", [50, 400])
def test_an_early_average_lags_by_a_tenth_of_the_run(steps):
    assert steps - average_of(range(1, steps + 1), 0.9999) == pytest.approx(steps / 10, rel=0.03)


def test_a_late_average_is_pytorchs():
    torch.manual_seed(0)
    values, model = torch.rand(300).tolist(), torch.nn.Linear(1, 1).requires_grad_(False)
    tools = torch.optim.swa_utils
    reference = tools.AveragedModel(model, multi_avg_fn=tools.get_ema_multi_avg_fn(0.9))
    for value in values:
        model.weight.fill_(value)
        reference.update_parameters(model)
    assert average_of(values, 0.9) == pytest.approx(reference.module.weight.item())


def test_the_average_ignores_a_skipped_step():
    assert average_of([1, 50, 2, 3], 0.9, skipped=[1]) == average_of([1, 2, 3], 0.9)


class Masks(NamedTuple):
    ink: torch.Tensor  # (batch, height, width)
    weights: torch.Tensor


class InkFinder(Network):
    """Its target is a mask, and not a text."""

    def __init__(self):
        super().__init__(ImageConfig(sizes=[(8, 8)], channels=1))
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Linear(4, 1))

    def forward(self, images, targets):
        logits = self.layers(self.normalize(images))[..., 0]
        losses = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, targets.ink, reduction="none"
        )
        return Loss((losses.mean((1, 2)) * targets.weights).sum(), targets.weights.sum())

    def uniform_loss(self, canvas):
        return math.log(2)


def masks_of(number):
    images = random_images(4, (8, 8), seed=number)
    masks = Masks((images.pixels[..., 0] < 128).float(), torch.ones(4))
    return Batch([MicroBatch(images, masks, torch.zeros(4, DRAWS))] * 2, 8, (8, 8))


def test_a_network_whose_target_is_not_text_is_trained_replayed_and_saved(tmp_path):
    config = load_config(None, [f"storage={tmp_path}", "data.augment=none", "train.ema=0.5"])
    plain, step = (Step(InkFinder(), config, "fp32", DistributedContext(CPU)) for _ in range(2))
    target = masks_of(0).parts[0].map(lambda tensor: tensor[:1]).labels
    assert memory.largest_micro_batch(step.model, (8, 8), target, "fp32", 4, gpu_share=1) == 4

    replayed, window, health = CudaGraphStep(step, Tape, []), Window(), Health(scales_loss=False)
    for number in range(30):
        result = replayed(masks_of(number), number, 0.2)
        assert_same(result, plain(masks_of(number), number, 0.2))
        window.add(result, 8, step.model.uniform_loss((8, 8)))
    window.close(health)
    assert replayed.graphs and result.loss < 0.5 * math.log(2)
    assert health.divergence(loss_scale=1, final=True) is None

    progress, no_tokens = checkpoint.Progress(step=30), config.model.vocabulary()
    saver = Saver(folder_of(config), step, config, no_tokens, checkpoint.Progress(), {})
    saver.save(progress, {}, Report(30, 30))
    saver.close()
    with plain.ema.applied():
        assert_same(weights_at(config, 30), plain.model.state_dict())
