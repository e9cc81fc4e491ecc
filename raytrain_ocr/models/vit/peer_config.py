"""Translates a config of pix2tex (https://github.com/lukas-blecher/LaTeX-OCR)."""

from itertools import product
from typing import Any

from raytrain_ocr.interop.peer_file import PeerFile


def translate_pix2tex(peer: PeerFile) -> dict[str, Any]:
    """Returns all the sections of our config."""
    hybrid = peer.take("encoder_structure", default="hybrid") == "hybrid"
    patch, dim, heads = (
        int(peer.take(k, default=n)) for k, n in [("patch_size", 16), ("dim", 256), ("heads", 8)]
    )
    for key in ("attn_on_attn", "cross_attend", "ff_glu"):
        peer.require(f"decoder_args.{key}", "true")

    def sides(name: str, largest: int, fractions: tuple[float, ...]) -> list[int]:
        """Returns these fractions of the largest side, each rounded up to whole patches."""
        low, high = (
            int(peer.take(f"min_{name}", default=32)),
            int(peer.take(f"max_{name}", default=largest)),
        )
        return sorted({-(-max(round(high * f), low) // patch) * patch for f in fractions})

    heights = sides("height", 192, (1 / 6, 1 / 4, 1 / 3, 1 / 2, 1))
    widths = sides("width", 672, (1 / 7, 2 / 7, 3 / 7, 4 / 7, 3 / 4, 1))
    model = {
        "name": "vit-hybrid" if hybrid else "vit",
        "backbone": peer.take("backbone_layers") if hybrid else None,
        "patch": patch,
        "dim": dim,
        "heads": heads,
        "encoder_depth": peer.take("encoder_depth"),
        "decoder_depth": peer.take("num_layers"),
        "max_tokens": peer.take("max_seq_len"),
        "label_smoothing": 0,
        "ctc_weight": 0,
        "image": {"sizes": list(product(heights, widths)), "channels": peer.take("channels")},
    }
    for pickled in filter(None, map(peer.values.get, ("data", "valdata", "tokenizer"))):
        peer.find_file(pickled)
    peer.notes.append(
        "pix2tex's .pkl files are pickles, and are not read. Give data.train the formulas file "
        "that they were made from, and data.root the folder of its numbered images."
    )
    peer.notes.append("A cosine schedule replaces its StepLR, and LaTeX tokens replace its BPE.")
    micro = int(peer.take("micro_batchsize", default=-1))
    momentum, beta2 = peer.take("betas", default=[0.9, 0.999])
    peer.require("optimizer", "Adam")
    return {
        "name": peer.take("name"),
        "seed": peer.take("seed"),
        "model": model,
        "data": {"train": "math.txt"},
        "train": {
            "epochs": peer.take("epochs"),
            "batch_size": peer.take("batchsize"),
            "micro_batch_size": micro if micro > 0 else None,
            "validate_every": peer.take("sample_freq"),
            "metric": "bleu",
        },
        "optim": {
            "name": "adamw",
            "lr": peer.take("lr"),
            "momentum": momentum,
            "beta2": beta2,
            "weight_decay": 0,
            "clip": 1,
        },
    }
