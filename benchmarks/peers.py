"""Makes the peers importable from the folder in RAYTRAIN_OCR_PEERS; see benchmarks/README.md."""

import os
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import yaml

FOLDER = Path(os.environ.get("RAYTRAIN_OCR_PEERS", "peers")).absolute()
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
sys.path += [str(FOLDER), str(FOLDER / "openocr")]


def openocr_svtr(encoder: dict[str, Any], classes: int) -> tuple[torch.nn.Module, torch.nn.Module]:
    """Its network and its loss."""
    from openrec.losses.ctc_loss import CTCLoss
    from openrec.modeling import build_model

    decoder = {"name": "CTCDecoder", "out_channels": classes}
    model = build_model({"Encoder": {"name": "SVTRNet"} | encoder, "Decoder": decoder})
    return model.to(DEVICE), CTCLoss(zero_infinity=True)


def pix2tex_vit(**changes: object) -> Any:
    """Its pure ViT, at the published size."""
    from munch import Munch

    sys.modules["pix2tex"] = package = types.ModuleType("pix2tex")  # Its own imports much else.
    package.__path__ = [str(FOLDER / "pix2tex")]
    from pix2tex.models import get_model

    settings = yaml.safe_load((FOLDER / "pix2tex/model/settings/config-vit.yaml").read_text())
    return get_model(Munch(settings | changes, device=DEVICE, wandb=False))


def calls_per_second(call: Callable[[], object], seconds: float, warm_up: int) -> float:
    """By the wall clock, between two synchronisations."""
    synchronize = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    for _ in range(warm_up):
        call()
    synchronize()
    began, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - began < seconds:
        call()
        calls += 1
    synchronize()
    return calls / (time.perf_counter() - began)
