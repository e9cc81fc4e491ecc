"""Training speed beside the peers', each side in a process of its own.

Ours is `raytrain-ocr bench`: the whole loop, loader included. The peer's is its bare step on a
batch that is already on the device, with AMP on a GPU.

    python benchmarks/step.py [WORKLOAD ...] [key=value ...]
"""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from peers import DEVICE, calls_per_second, openocr_svtr, pix2tex_vit
from PIL import Image

SECONDS = 15
ON_GPU = DEVICE.type == "cuda"


@dataclass(frozen=True)
class Workload:
    size: tuple[int, int]
    classes: int
    label_length: int
    gpu_batch: int
    cpu_batch: int
    ours: dict[str, Any]
    openocr: dict[str, Any] | None  # None stands for pix2tex.

    @property
    def batch(self) -> int:
        return self.gpu_batch if ON_GPU else self.cpu_batch


_LARGE = {"dims": [192, 256, 512], "depths": [6, 6, 9], "heads": [6, 8, 16]}
WORKLOADS = {
    "L": Workload(
        (48, 320), 6624, 25, 128, 4,
        {"name": "svtr-large", **_LARGE, "mixers": ["conv"] * 9 + ["global"] * 12,
         "windows": [[5, 5]] * 3, "norm": "post", "out_dim": 512},
        {"embed_dim": _LARGE["dims"], "depth": _LARGE["depths"], "num_heads": _LARGE["heads"],
         "mixer": ["Conv"] * 9 + ["Global"] * 12, "local_mixer": [[5, 5]] * 3, "prenorm": True,
         "out_channels": 512, "out_char_num": 80},
    ),
    "Tzh": Workload(
        (32, 320), 6625, 15, 256, 16,
        {"name": "svtr-tiny", "out_dim": 96, "frames": 40},
        {"prenorm": False, "out_channels": 96, "out_char_num": 40},
    ),
    "Ten": Workload((32, 100), 37, 8, 512, 16, {"name": "svtr-tiny"}, {"prenorm": False}),
    "F": Workload(
        (48, 288), 8000, 56, 64, 16,
        {"name": "vit", "tokenizer": "characters", "label_smoothing": 0}, None,
    ),
}  # fmt: skip


def ours(work: Workload, overrides: list[str], folder: Path) -> float:
    alphabet = [chr(0x4E00 + index) for index in range(work.classes - 1)]
    (folder / "dictionary.txt").write_text("\n".join(alphabet), encoding="utf-8")
    noise, rows = np.random.default_rng(0), []
    for index in range(4 * work.batch):
        Image.fromarray(noise.integers(0, 256, (*work.size, 3), np.uint8)).save(
            folder / f"{index}.png"
        )
        rows.append(f"{index}.png\t{''.join(random.sample(alphabet, work.label_length))}")
    (folder / "labels.txt").write_text("\n".join(rows), encoding="utf-8")
    data = {"train": "labels.txt", "val": "labels.txt", "dictionary": "dictionary.txt"}
    config = {
        "model": work.ours | {"image": {"sizes": [list(work.size)]}},
        "data": data | {"augment": "none"},
        "train": {"batch_size": work.batch},
        "cluster": {"workers": 1},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "raytrain_ocr", "bench", "config.yaml", *overrides, "--json"]
    printed = subprocess.check_output([*command, f"--seconds={SECONDS}"], cwd=folder)
    return float(json.loads(printed)["samples_per_second"])


def theirs(work: Workload) -> float:
    torch.backends.cudnn.benchmark = True
    images = torch.randn(work.batch, 3 if work.openocr else 1, *work.size, device=DEVICE)
    ids = torch.randint(3, work.classes, (work.batch, work.label_length + 2), device=DEVICE)
    lengths = torch.full((work.batch,), work.label_length, device=DEVICE)
    loss: Callable[[], torch.Tensor]
    if work.openocr:
        model, ctc = openocr_svtr(work.openocr | {"img_size": work.size}, work.classes)
        loss = lambda: ctc(model(images), (images, ids, lengths))["loss"]  # noqa: E731
    else:
        model = pix2tex_vit()
        loss = lambda: model(images, ids, mask=torch.ones_like(ids, dtype=torch.bool))  # noqa: E731
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return work.batch * calls_per_second(step, SECONDS, warm_up=10 if ON_GPU else 2)


if __name__ == "__main__":
    print("| Workload | Batch | Peer, samples/s | Ours | Ratio |\n|---|---|---|---|---|")
    for name in [argument for argument in sys.argv[1:] if "=" not in argument] or WORKLOADS:
        work = WORKLOADS[name]
        with tempfile.TemporaryDirectory() as folder:
            own = ours(work, [argument for argument in sys.argv if "=" in argument], Path(folder))
        peer = theirs(work)
        torch.cuda.empty_cache()
        print(
            f"| {name} | {work.batch} | {peer:,.1f} | {own:,.1f} | {own / peer:.2f} |", flush=True
        )
