"""PP-OCRv6 small's training step on real lines, beside `transformers`' module of that network.

python benchmarks/finetune.py ppocrv6-small receipts/train.txt [KEY=VALUE ...]
"""

import sys
import tempfile
from collections.abc import Callable
from itertools import islice
from statistics import median

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from harness import ROOT
from peers import DEVICE, calls_per_second
from step import ON_GPU, bare_step
from transformers import PPOCRV6SmallRecConfig, PPOCRV6SmallRecForTextRecognition

from raytrain_ocr import load_config
from raytrain_ocr.config import Config, with_values
from raytrain_ocr.data.images import decode_checked
from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.data.splits import pack_data
from raytrain_ocr.orchestration.driver import packs_folder
from raytrain_ocr.training.base import with_base

BATCHES, ROUNDS = 24, 3
# What the peer does: every layer is trained, with AdamW and without rehearsal.
SAME_WORK = {"optim.name": "adamw", "model.freeze_encoder": 0, "model.rehearsal": 0}

Epoch = tuple[Callable[[], object], int]  # Trains on some batches, and their number of samples.


def ours(config: Config) -> Epoch:
    update, batch_of = bare_step(config)
    batches = [batch_of(step) for step in range(BATCHES)]
    return lambda: [update(batch) for batch in batches], sum(batch.samples for batch in batches)


def theirs(config: Config) -> Epoch:
    """Random batches, each padded to its widest line and to at least 320, as its processor does."""
    packs, size = pack_data(config, packs_folder(config)), config.train.batch_size
    dataset, rows = packs.open()[0]
    rows, batches = iter(np.random.default_rng(0).permutation(rows)), []
    for _ in range(BATCHES):
        chosen = list(islice(rows, size))
        images = [decode_checked(dataset.value("image", row), 3) for row in chosen]
        widths = [max(round(48 * image.shape[1] / image.shape[0]), 1) for image in images]
        pixels = np.zeros((size, 48, max(320, *widths), 3), np.float32)
        for canvas, image, width in zip(pixels, images, widths, strict=True):
            canvas[:, :width] = cv2.resize(image, (width, 48)) / 127.5 - 1
        ids = [packs.vocab.encode(dataset.value("label", row)) for row in chosen]
        labels = Labels.of(ids, [True] * size).to(DEVICE)
        batches.append(
            (torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous().to(DEVICE), labels)
        )

    settings = PPOCRV6SmallRecConfig(
        backbone_config={"model_type": "pp_lcnet_v4"}, head_out_channels=packs.vocab.classes
    )
    model = PPOCRV6SmallRecForTextRecognition(settings).to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def update(pixels: torch.Tensor, labels: Labels) -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            # Its head ends in a softmax. Taking the logits before that is faster, and is safer.
            frames = model.head.encoder(model.model(pixels).last_hidden_state).last_hidden_state
            log_probs = model.head.head(frames).float().log_softmax(2).transpose(0, 1)
        lengths = [len(log_probs)] * size
        F.ctc_loss(
            log_probs, labels.ids, lengths, labels.lengths.tolist(), zero_infinity=True
        ).backward()
        optimizer.step()
        optimizer.zero_grad()

    return lambda: [update(*batch) for batch in batches], BATCHES * size


def main(model: str, data: str, *overrides: str) -> None:
    with tempfile.TemporaryDirectory() as storage:
        given = [f"train.init_from={model}", f"data.train={data}", f"storage={storage}"]
        recipe = ROOT / "experiments/finetune.yaml"
        config = with_base(load_config(recipe, [*given, "train.compile=false", *overrides]))
        sides = {
            "transformers": theirs(config),
            "Ours, with the same work": ours(with_values(config, SAME_WORK)),
            "Ours, as `finetune.yaml` trains": ours(config),
        }
        speeds: dict[str, list[float]] = {name: [] for name in sides}
        for number in range(ROUNDS):  # In turns, since a machine's speed wanders.
            for name, (train, samples) in sides.items():
                warm_up = 0 if number else 4 if ON_GPU else 1
                speeds[name].append(samples * calls_per_second(train, 0, warm_up))
    print("| Side | Lines/s | Ratio |\n|---|---|---|")
    for name, found in speeds.items():
        speed, peer = median(found), median(speeds["transformers"])
        print(f"| {name} | {speed:,.1f} | {speed / peer:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
