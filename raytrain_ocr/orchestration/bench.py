"""Benchmarks with the share of this machine that one worker would get, without starting Ray."""

from typing import Any

import torch
from ray._private.utils import get_num_cpus  # What Ray counts, container limits included.

from raytrain_ocr.config import Config, with_values
from raytrain_ocr.data.splits import pack_data
from raytrain_ocr.orchestration.driver import packs_folder
from raytrain_ocr.orchestration.resources import lay_out
from raytrain_ocr.training.bench import bench


def bench_one_worker(config: Config, seconds: float) -> dict[str, Any]:
    machine: dict[str, float] = {"CPU": get_num_cpus(), "GPU": torch.cuda.device_count()}
    layout = lay_out(config.cluster, [machine])
    torch.set_num_threads(layout.threads)
    device = torch.device("cuda", 0) if layout.gpus else torch.device("cpu")
    data = pack_data(config, packs_folder(config))
    share = max(config.train.batch_size // layout.workers, 1)
    return bench(with_values(config, {"train.batch_size": share}), data, device, seconds)
