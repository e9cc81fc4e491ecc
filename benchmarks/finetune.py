"""PP-OCRv6 small's training step on real lines, beside kraken's own PP-OCRv6 small.

python benchmarks/finetune.py ppocrv6-small receipts/train.txt [KEY=VALUE ...]

Both sides train on the same lines, in turns, with the same batch size and precision. kraken runs
its own trainer, which compiles the network. It gets our height, and pads to the widest line.
"""

import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from harness import ROOT
from peers import DEVICE, calls_per_second
from PIL import Image
from step import bare_step

from raytrain_ocr import load_config
from raytrain_ocr.config import Config, with_values
from raytrain_ocr.data.images import decode_checked
from raytrain_ocr.data.splits import pack_splits
from raytrain_ocr.orchestration.driver import packs_folder
from raytrain_ocr.training.base_model import with_base
from raytrain_ocr.training.hardware import resolve_precision
from raytrain_ocr.training.plan import make_plan

LINES, HEIGHT, ROUNDS = 96, 48, 3
KRAKEN_MARGIN = 16  # It adds so many pixels at each end of a line.
EVERY_LAYER = {"model.freeze_encoder": 0, "model.rehearsal": 0}


def write_lines(config: Config, folder: Path) -> int:
    """Writes some training lines as pairs of files. Returns the width that holds them all."""
    dataset, rows = pack_splits(config, packs_folder(config)).open()[0]
    folder.mkdir()
    widest = 0.0
    for row in np.random.default_rng(0).permutation(rows)[:LINES].tolist():
        pixels = decode_checked(dataset.value("image", row), 3)
        Image.fromarray(pixels).save(folder / f"{row}.png")
        (folder / f"{row}.gt.txt").write_text(dataset.value("label", row), encoding="utf-8")
        widest = max(widest, HEIGHT * pixels.shape[1] / pixels.shape[0])
    return 8 * int(np.ceil(widest / 8)) + 2 * KRAKEN_MARGIN


def our_epoch(config: Config) -> Callable[[], float]:
    """Returns a function that trains one more epoch, and returns its lines per second."""
    update, batch_of = bare_step(config)
    length = make_plan(config, pack_splits(config, packs_folder(config))).sampler.steps_per_epoch
    steps = iter(range(10**9))

    def train() -> float:
        batches = [batch_of(next(steps)) for _ in range(length)]
        samples = sum(batch.samples for batch in batches)
        return samples * calls_per_second(lambda: [update(batch) for batch in batches], 0, 0)

    return train


def race(config: Config, lines: Path, width: int) -> dict[str, list[float]]:
    """Returns each side's lines per second in each epoch. Ours run between kraken's."""
    from kraken.configs import PPOCRv6RecognitionTrainingConfig as Training
    from kraken.configs import PPOCRv6RecognitionTrainingDataConfig as Data
    from kraken.train import KrakenTrainer
    from kraken.train.ppocr import PPOCRv6RecognitionDataModule, PPOCRv6RecognitionModel
    from lightning import Callback

    ours = {
        "Ours, with every layer and no rehearsal": our_epoch(with_values(config, EVERY_LAYER)),
        "Ours, as `finetune.yaml` trains": our_epoch(config),
    }
    speeds = defaultdict(list)

    class Clock(Callback):
        seconds = samples = 0.0

        def on_train_batch_start(self, *_: Any) -> None:
            self.began = time.perf_counter()

        def on_train_batch_end(self, _: Any, __: Any, output: Any, batch: Any, *___: Any) -> None:
            float(output["loss"])  # This waits for a GPU.
            self.seconds += time.perf_counter() - self.began
            self.samples += len(batch["image"])

        def on_train_epoch_end(self, *_: Any) -> None:
            speeds["kraken"].append(self.samples / self.seconds)
            self.seconds = self.samples = 0.0
            for name, train in ours.items():
                speeds[name].append(train())

    files = sorted(map(str, lines.glob("*.png")))
    data = Data(
        training_data=files, evaluation_data=files[:1], format_type="path", max_width=width,
        num_workers=0,
    )  # fmt: skip
    settings = Training(variant="small", height=HEIGHT, batch_size=config.train.batch_size)
    precision = resolve_precision(config.train.precision, DEVICE)
    trainer = KrakenTrainer(
        accelerator=DEVICE.type, devices=1, min_epochs=1, max_epochs=1 + ROUNDS,
        precision={"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[precision],
        callbacks=[Clock()], limit_val_batches=0, enable_checkpointing=False,
        enable_progress_bar=False, enable_summary=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(PPOCRv6RecognitionModel(settings), PPOCRv6RecognitionDataModule(data))
    print(f"In {precision}; kraken pads to {width} pixels.\n")
    return speeds


def main(model: str, data: str, *overrides: str) -> None:
    with tempfile.TemporaryDirectory() as storage:
        given = [f"train.init_from={model}", f"data.train={data}", f"storage={storage}"]
        recipe, lines = ROOT / "experiments/finetune.yaml", Path(storage) / "lines"
        config = load_config(
            recipe, [*given, f"data.val={data}", "train.compile=false", *overrides]
        )
        width = write_lines(config := with_base(config), lines)
        config = with_values(config, dict.fromkeys(["data.train", "data.val"], str(lines)))
        speeds = {name: median(found[1:]) for name, found in race(config, lines, width).items()}
    print("| Side | Lines/s | Ratio |\n|---|---|---|")
    for name, speed in speeds.items():
        print(f"| {name} | {speed:,.1f} | {speed / speeds['kraken']:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
