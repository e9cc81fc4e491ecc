"""Networks with random weights."""

import torch

from raytrain_ocr import load_config
from raytrain_ocr.text.vocab import Vocabulary
from support import SMALL_VIT


def build(model, tokens="abc"):
    torch.manual_seed(0)
    return load_config({"model": model}).model.build(Vocabulary(tuple(tokens)))


def untrained_vit(**changes):
    """Sharpened, so that its texts differ by image and end at various lengths."""
    model = build(SMALL_VIT | changes).eval().requires_grad_(False)
    for layer in model.decoder.layers:
        layer.image_query.weight *= 10
        layer.image_out.weight *= 5
    return model
