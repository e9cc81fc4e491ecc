"""Suggests what to change, given where the time of a step goes."""

from typing import Any

from raytrain_ocr.config import Config

LARGE_SHARE = 0.2


def advise(measured: dict[str, Any], config: Config) -> list[str]:
    """`measured` is the result of `bench`."""
    seconds = measured["phase_seconds"]
    share = {phase: value / sum(seconds.values()) for phase, value in seconds.items()}
    on_gpu, advice = measured["device"] != "cpu", []
    waits = measured["data_wait_share"] > LARGE_SHARE / 4
    if waits or (share["data"] > LARGE_SHARE and not on_gpu):
        advice.append(
            "Data is slow. The first epoch decodes every image; if later ones are as slow, raise "
            "data.cache_gib or cluster.cpus_per_worker, or lighten data.augment."
        )
    if share["optimizer"] > LARGE_SHARE:
        cheaper = ", or set optim.name=adamw" if config.optim.name == "muon" else ""
        advice.append(f"The optimizer's cost is fixed: raise train.batch_size{cheaper}.")
    if share["communication"] > LARGE_SHARE:
        advice.append(
            "Reducing the gradients is a large part of the step: raise train.batch_size, or lower "
            "cluster.workers."
        )
    if on_gpu and measured["precision"] == "fp32":
        advice.append("fp32 leaves the GPU's tensor cores idle: set train.precision=auto.")
    if on_gpu and "False" in (measured["compiled"], measured["cuda_graphs"]):
        advice.append("The step lacks compiling or CUDA graphs: see train.compile and train.graph.")
    return advice or [
        "The network itself takes the time. For less, choose a smaller model.name, or fewer pixels "
        "by model.image.widen or model.image.sizes."
    ]
