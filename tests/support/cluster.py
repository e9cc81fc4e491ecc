"""What the tests on the shared Ray have in common."""

import time

from support import small_config

CUDA_ERROR = (
    "CUDA error: misaligned address\nCompile with `TORCH_USE_CUDA_DSA` to enable assertions."
)
# With SGD, an error in the scale of the gradient shows in the weights; AdamW would hide it.
EXACT = {"optim": {"name": "sgd", "lr": 0.01, "clip": None}, "train__freeze_batch_norm": True}


def assert_cluster_becomes_idle(seconds=60):
    import ray

    deadline = time.monotonic() + seconds
    while ray.available_resources().get("CPU") != ray.cluster_resources()["CPU"]:
        assert time.monotonic() < deadline
        time.sleep(0.2)


def sane_and_wild(storage, lines, workers):
    space = {"optim.lr": {"grid": ["10000", "0.002"]}, "optim.momentum": {"uniform": [0.8, 0.9]}}
    return small_config(
        storage, lines, tune={"space": space, "trials": 2}, cluster__workers=workers,
        train__log_every=8, train__steps=40,
    )  # fmt: skip
