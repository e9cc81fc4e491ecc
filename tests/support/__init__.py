"""Small data and small models."""

import io
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from raytrain_ocr import load_config
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.data.splits import pack_splits
from raytrain_ocr.files.location import Location
from raytrain_ocr.runs.checkpoint import WEIGHTS, Checkpoint, latest_valid_checkpoint, step_folder
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.plan import make_plan
from raytrain_ocr.training.trainer import Trainer, fit

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/stored"
CPU = torch.device("cpu")

SMALL_SVTR = {
    "name": "svtrv2-nano",
    "dims": [8, 16],
    "depths": [1, 1],
    "heads": [1, 2],
    "mixers": ["residual", "global"],
    "windows": [[3, 3], [3, 3]],
    "strides": [[2, 1]],
    "out_dim": 16,
    "image": {"sizes": [[16, 32], [16, 64]]},
}
SMALL_VIT = {
    "name": "vit-hybrid",
    "stem": [8],
    "backbone": [],
    "patch": 4,
    "dim": 32,
    "heads": 2,
    "head_dim": 16,
    "encoder_depth": 1,
    "decoder_depth": 2,
    "mlp_ratio": 1,
    "max_tokens": 12,
    "ctc_weight": 0.3,
    "tokenizer": "characters",
    "image": {"sizes": [[16, 32], [16, 64]]},
}
FAMILIES = {"svtr": SMALL_SVTR, "vit": SMALL_VIT}


def draw(text, shade=0):
    image = Image.new("L", (8 * len(text) + 6, 14), 255 - shade)
    ImageDraw.Draw(image).text((3, 1), text, fill=0)
    return image


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_lines(folder, labels):
    """`labels` is a list of texts, or how many to make up."""
    if isinstance(labels, int):
        rng = random.Random(labels)
        labels = ["".join(rng.choices("abc12", k=rng.randint(1, 6))) for _ in range(labels)]
    folder = Path(folder)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for number, label in enumerate(labels):
        draw(label[:8], number % 100).save(folder / f"images/{number}.png")
    rows = [f"images/{number}.png\t{label}\n" for number, label in enumerate(labels)]
    (folder / "labels.txt").write_text("".join(rows), encoding="utf-8")
    return folder / "labels.txt"


def small_config(storage, lines, model=SMALL_SVTR, **changes):
    """In the names of `changes`, `__` stands for a dot."""
    values = {
        "storage": str(storage),
        "model": model,
        "data": {"train": str(lines), "val": str(lines)},
        "train": {"steps": 8, "batch_size": 10, "log_every": 4, "precision": "fp32"},
        "cluster": {"device": "cpu"},
    }
    return load_config(values, {key.replace("__", "."): value for key, value in changes.items()})


def packed(config, resumed=None):
    return pack_splits(config, Location.of(config.storage) / ".packs", resumed)


def folder_of(config):
    return Location.of(config.storage) / config.name


def fitting(config, **options):
    """The loop in this process, without Ray."""
    folder = folder_of(config)
    resumed = config.train.init_from and latest_valid_checkpoint(folder)[0]
    return fit(config, packed(config, resumed), folder, DistributedContext.current(CPU), **options)


def set_up_here(config):
    return Trainer(make_plan(config, packed(config)), DistributedContext.current(CPU))


def weights_at(config, step):
    return Checkpoint.open(step_folder(folder_of(config), step)).tensors(WEIGHTS)


def run_apart(check, interpret):
    """Triton chooses its mode when it is imported. With a GPU, it never interprets."""
    module, mode = check.__module__, int(interpret and not torch.cuda.is_available())
    command = [sys.executable, "-c", f"import {module}; {module}.{check.__name__}()"]
    environment = os.environ | {
        "TRITON_INTERPRET": str(mode),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    subprocess.run(command, env=environment, check=True)


def predict(model, images):
    """Decodes without n-grams or a lexicon."""
    return model.build_decoder()(model.infer(images))


def stack(placed):
    """Stacks results of `canvas.place` into a batch."""
    pixels, extents = zip(*placed, strict=True)
    return Images(torch.from_numpy(np.stack(pixels)), torch.tensor(extents))


def random_images(count, size, channels=1, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (count, *size, channels), np.uint8)
    return Images(torch.from_numpy(pixels), torch.tensor([size] * count))
