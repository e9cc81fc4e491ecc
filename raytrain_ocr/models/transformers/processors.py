"""Describes how a pretrained model prepares its images, and checks that description."""

from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.data.loading.canvas import place
from raytrain_ocr.models.transformers.model import EncoderDecoder

_FILTERS = {2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.


class Preparation(NamedTuple):
    image: dict[str, Any]  # The `model.image` section.
    mean: list[float]
    std: list[float]


def of_texteller(size: tuple[int, ...]) -> Preparation:
    """TexTeller's repository has no processor. These are the values of its own package."""
    image = {"sizes": [size], "resample": "bicubic", "processor": {"kind": "texteller"}}
    return Preparation(image, [0.9545467], [0.15394445])


def of_processor(processor: Any, channels: int) -> Preparation:
    """Raises ValueError, with the setting, for a processor that cannot be reproduced."""
    if (resample := getattr(processor, "resample", None)) not in _FILTERS:
        raise ValueError(f"resample={resample}")
    size = processor.size
    own: dict[str, Any] | None = None
    if hasattr(processor, "do_thumbnail"):
        own = {
            "kind": "nougat" if hasattr(processor, "do_crop_margin") else "donut",
            "crop_margin": getattr(processor, "do_crop_margin", False),
            "align_long_axis": processor.do_align_long_axis,
        }
    elif processor.do_center_crop:
        own = {"kind": "crop", "before_crop": size.shortest_edge or (size.height, size.width)}
        size = processor.crop_size
    if channels == 1:
        own = (own or {"kind": "crop"}) | {"grey": True}
    if not (size.height and size.width and processor.do_resize):
        raise ValueError("it gives images of no fixed size")
    image = {"sizes": [(size.height, size.width)], "resample": _FILTERS[resample]}

    white = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    given = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    if {np.size(values) for values in given} - {1, channels}:
        raise ValueError(f"image_mean or image_std does not suit num_channels={channels}")
    mean, std = ((np.broadcast_to(values, channels) / white).tolist() for values in given)
    return Preparation(image | {"processor": own}, mean, std)


def gives_same_pixels(model: EncoderDecoder, processor: Any, channels: int) -> bool:
    """Returns whether the model's input is the processor's, for a wide and a tall image.

    So a setting or a processor that `of_processor` does not know is never passed over.
    """
    # Nougat's `crop_margin` fails with Pillow 13, so its images have no margin to crop.
    options = {"do_crop_margin": False} if hasattr(processor, "do_crop_margin") else {}
    for height, width in [(45, 101), (83, 58)]:
        noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        pixels = noise if options else np.pad(noise, [(3, 5), (7, 2), (0, 0)], constant_values=255)
        image = Image.fromarray(pixels).convert("RGB" if channels == 3 else "L")
        expected = processor(image, return_tensors="pt", **options).pixel_values.float()
        placed, extent = place(pixels, model.image.sizes[0], model.image)
        found = model.pixel_values(Images(torch.tensor(placed[None]), torch.tensor([extent])))
        if found.shape != expected.shape or not torch.allclose(found, expected, atol=1e-3):
            return False
    return True
