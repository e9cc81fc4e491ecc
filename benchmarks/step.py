"""The bare training step beside the peers'. Both get the same batches, already on the device."""

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from harness import Options, apart, as_overrides
from peers import DEVICE, calls_per_second, openocr_svtr, pix2tex_vit
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from raytrain_ocr import load_config
from raytrain_ocr.config import Config, with_values
from raytrain_ocr.data.loading.loader import Batch
from raytrain_ocr.data.splits import pack_splits
from raytrain_ocr.orchestration.driver import packs_folder
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.hardware import peak_memory_bytes, prepare_process
from raytrain_ocr.training.plan import Plan, make_plan
from raytrain_ocr.training.trainer import Trainer

ON_GPU = DEVICE.type == "cuda"
SECONDS = 3 if ON_GPU else 10
TWO_CORES = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "2"}


@dataclass(frozen=True)
class Workload:
    """Lines of noise, for which the speed is that of real ones."""

    size: tuple[int, int]
    classes: int
    label_length: int
    gpu_batch: int
    cpu_batch: int
    ours: dict[str, Any]
    openocr: dict[str, Any]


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
}  # fmt: skip
FORMULAS = "F"  # Real ones, by bucket, against pix2tex.


def against_peer(name: str, options: Options, **env: str) -> str:
    return _compared(apart(_ours, name, options, **env), apart(_theirs, name, options, **env))


def on_two_cores(options: Options) -> str:
    rounds = [  # In turns, since a machine's speed wanders.
        [apart(side, "Tzh", options, **TWO_CORES) for side in (_ours, _theirs)]
        for _ in range(1 if options.tiny else 3)
    ]
    ours, theirs = map(median, zip(*rounds, strict=True))
    work, peak = apart(_products, "Tzh", options, **TWO_CORES)
    return (
        f"{_compared(ours, theirs)}; its {work / 1e9:.1f} GFLOP a sample alone, at the "
        f"{peak / 1e9:.0f} GFLOP/s of a large product, would give {peak / work / theirs[0]:.2f}x"
    )


def bare_step(config: Config) -> tuple[Callable[[Batch], object], Callable[[int], Batch]]:
    """The update as training runs it, but without augmentation, and the batch of each step."""
    compiles = ON_GPU if config.train.compile == "auto" else config.train.compile  # As a long run.
    config = with_values(config, {"data.augment": "none", "train.compile": compiles})
    prepare_process(DEVICE)
    setup, steps = Trainer(_plan(config), DistributedContext(DEVICE)), count(1)

    def update(batch: Batch) -> None:
        before = setup.fast_step.settings
        setup.fast_step(batch, next(steps), 1e-4)
        if setup.fast_step.settings != before:
            print(setup.fast_step.settings, file=sys.stderr)
        for note in setup.take_notes():  # Of a fast path that has fallen back.
            print(note, file=sys.stderr)

    return update, setup.loader.batch


def warm_up(name: str, options: Options) -> None:
    """Packs the workload's data, and leaves its compiled code in the cache."""
    update, batch_of = bare_step(with_values(_config(name, options), {"train.graph": False}))
    for step in _steps(name):
        update(batch_of(step))


def _compared(ours: tuple[float, int], theirs: tuple[float, int]) -> str:
    return (
        f"{ours[0] / theirs[0]:.2f}x: {ours[0]:,.1f} against {theirs[0]:,.1f} samples/s, "
        f"in {ours[1] / 2**30:.1f} against {theirs[1] / 2**30:.1f} GiB"
    )


def _ours(name: str, options: Options) -> tuple[float, int]:
    update, batch_of = bare_step(_config(name, options))
    batches = [batch_of(step) for step in _steps(name)]
    samples = sum(batch.samples for batch in batches)
    return _measure(f"{name}-ours", update, batches, samples, options)


def _theirs(name: str, options: Options) -> tuple[float, int]:
    torch.backends.cudnn.benchmark = True
    config = _config(name, options)
    plan = _plan(config)
    loader, batches = plan.loader(config.train.batch_size, DistributedContext(DEVICE)), []
    for step in _steps(name):
        ((images, labels, *_),) = loader.batch(step).parts
        floats = plan.model.normalize(images).permute(0, 3, 1, 2).contiguous()
        batches.append((floats, labels.ids[:, : int(labels.lengths.max())], labels.lengths))
    classes = plan.model.vocab.classes
    if name == FORMULAS:
        model = pix2tex_vit(num_tokens=classes)
        batches = [(images, F.pad(ids, (1, 1)), lengths) for images, ids, lengths in batches]

        def loss(images: torch.Tensor, ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
            written = torch.arange(ids.shape[1], device=DEVICE) < lengths[:, None] + 2
            return model(images, ids, mask=written)
    else:
        work = WORKLOADS[name]
        model, ctc = openocr_svtr(work.openocr | {"img_size": work.size}, classes)

        def loss(images: torch.Tensor, ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
            return ctc(model(images), (images, ids, lengths))["loss"]

    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def update(batch: tuple[torch.Tensor, ...]) -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            value = loss(*batch)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    samples = sum(len(batch[0]) for batch in batches)
    return _measure(f"{name}-peer", update, batches, samples, options)


def _measure(
    side: str, update: Callable[[Any], object], batches: list[Any], samples: int, options: Options
) -> tuple[float, int]:
    """Samples a second over whole rounds of the batches, and the peak of memory."""
    seconds, warm_up = (0, 0) if options.tiny else (SECONDS, 5 if ON_GPU else 2)
    rounds = calls_per_second(lambda: [update(batch) for batch in batches], seconds, warm_up)
    peak = peak_memory_bytes(DEVICE)
    if options.profiles:
        with torch.profiler.profile() as profile:
            calls_per_second(lambda: [update(batch) for batch in batches[:4]], 0, warm_up=0)
        own_time = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
        kernels = profile.key_averages().table(own_time, row_limit=40, max_name_column_width=90)
        (options.profiles / f"{side}-kernels.txt").write_text(kernels)
        profile.export_chrome_trace(str(options.profiles / f"{side}-trace.json.gz"))
    return samples * rounds, peak


def _products(name: str, options: Options) -> tuple[float, float]:
    """The operations a sample in our matrix products and convolutions, and this CPU's best rate."""

    def attention(query: torch.Size, key: torch.Size, *_: object, **__: object) -> int:
        return 3 * 4 * query.numel() * key[2]  # The backward pass has twice the forward's.

    update, batch_of = bare_step(with_values(_config(name, options), {"train.compile": False}))
    uncounted = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        update(batch := batch_of(0))
    square = torch.randn(2048, 2048)
    best = max(calls_per_second(lambda: square @ square, 0, warm_up=0) for _ in range(10))
    return counter.get_total_flops() / batch.samples, 2 * 2048**3 * best


def _steps(name: str) -> range:
    return range(32 if name == FORMULAS and ON_GPU else 1)


def _plan(config: Config) -> Plan:
    return make_plan(config, pack_splits(config, packs_folder(config)))


def _config(name: str, options: Options) -> Config:
    if name == FORMULAS:
        model: dict[str, Any] = {"name": "vit", "label_smoothing": 0, "ctc_weight": 0}
        batch, lists = 64 if ON_GPU else 16, options.lists("formulas")
    else:
        work = WORKLOADS[name]
        model = work.ours | {"image": {"sizes": [work.size]}}
        batch, lists = work.gpu_batch if ON_GPU else work.cpu_batch, _noise(name, options)
    size = 2 if options.tiny else batch
    config = {"storage": str(options.scratch), "model": model, "train": {"batch_size": size}}
    config["optim.name"] = "adamw"  # As the peers train.
    if ON_GPU:  # Fixed, or it would depend on what the rows that are prepared beside it hold.
        config["train.micro_batch_size"] = size
    return load_config(config, [*as_overrides(lists), *options.overrides])


def _noise(name: str, options: Options) -> dict[str, str]:
    work, folder = WORKLOADS[name], options.scratch / name
    labels, dictionary = folder / "labels.txt", folder / "dictionary.txt"
    if not labels.exists():
        folder.mkdir(exist_ok=True)
        alphabet = [chr(0x4E00 + index) for index in range(work.classes - 1)]
        dictionary.write_text("\n".join(alphabet), encoding="utf-8")
        noise, rows = np.random.default_rng(0), []
        for index in range(work.gpu_batch):
            pixels = noise.integers(0, 256, (*work.size, 3), np.uint8)
            Image.fromarray(pixels).save(folder / f"{index}.png")
            rows.append(f"{index}.png\t{''.join(random.sample(alphabet, work.label_length))}")
        labels.write_text("\n".join(rows), encoding="utf-8")
    return {"data.train": str(labels), "data.val": str(labels), "data.dictionary": str(dictionary)}
