"""Searches for the best learning rate and momentum for a ViT.

Accepts key=value overrides, such as data.train=FILE. Without arguments, it trains on synthetic
text. For formulas, add model.tokenizer=latex.
"""

from raytrain_ocr.cli import run_search

hybrid = {"name": "vit-hybrid", "patch": 8, "ctc_weight": 0.3, "tokenizer": "characters"}
small = {"stem": [16, 48, 96], "dim": 128, "heads": 4, "head_dim": 32, "mlp_ratio": 1.5}
shallow = {"backbone": [], "encoder_depth": 1, "decoder_depth": 2, "max_tokens": 200}
both = {"name": "vit-tune", "optim": {"name": "muon", "clip": 1}, "data.synthetic_style": "plain"}

run_search(
    on_cpu=both
    | {"model": hybrid | small | shallow, "train": {"steps": 800, "batch_size": 16}}
    | {"tune": {"trials": 4, "space": {"optim.lr": {"loguniform": [1e-3, 1e-2]}}}}
    | {"tune.space.optim.momentum": {"uniform": [0.8, 0.95]}},
    on_gpu=both | {"model": hybrid | {"backbone": [2, 3]}, "train": {"batch_size": 64}},
)
