"""Searches for the best learning rate and momentum for an SVTRv2.

Accepts key=value overrides, such as data.train=FILE.
"""

from raytrain_ocr.cli import run_search

both = {"name": "svtr-tune", "data": {"synthetic_style": "plain"}}

run_search(
    on_cpu=both
    | {
        "model": {"name": "svtrv2-nano"},
        "optim": {"name": "muon"},
        "train": {"steps": 500, "batch_size": 32},
        "tune": {"trials": 4, "space": {"optim.lr": {"loguniform": [1e-3, 1e-2]}}},
        "tune.space.optim.momentum": {"uniform": [0.8, 0.95]},
    },
    on_gpu=both | {"model": {"name": "svtrv2-tiny"}, "train": {"steps": 1500}},
)
