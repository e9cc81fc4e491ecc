"""Applies the augmentations of plugins to a batch on its device, before the step takes it.

They stay outside the step, because a CUDA graph would freeze whatever they compute in Python.
"""

import random
import zlib
from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain_ocr.config import Config
from raytrain_ocr.config.augmentation import unknown_augmentation
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.errors import InputError
from raytrain_ocr.plugins.importing import blame
from raytrain_ocr.plugins.registry import AUGMENTATIONS

DRAWS_EACH = 8


class PluginAugmentations:
    """Those that the config turns on. It is false if there are none."""

    def __init__(self, config: Config) -> None:
        self._seed, self._strengths = config.seed, config.data.augment_strength.of_plugins
        if unknown := [name for name in self._strengths if name not in AUGMENTATIONS]:
            raise InputError(f"data.augment_strength: {unknown_augmentation(unknown[0])}.")

    def __bool__(self) -> bool:
        return bool(self._strengths)

    def draws(self, step: int, samples: int) -> list[NDArray[np.float32]]:
        """Returns (samples, DRAWS_EACH) for each. Turning one on changes no other's numbers."""
        seeds = ([self._seed, 3, step, zlib.crc32(name.encode())] for name in self._strengths)
        return [np.random.default_rng(s).random((samples, DRAWS_EACH), np.float32) for s in seeds]

    @torch.no_grad()
    def __call__(self, images: Images, draws: Tensor, *position: int) -> Images:
        """Returns uint8 images whose padding is still 0.

        Args:
            draws: (batch, DRAWS_EACH for each augmentation).
            position: The step, the rank and the micro-batch.
        """
        if not self:
            return images
        self._seed_libraries(position, draws.device)
        pixels = images.pixels.permute(0, 3, 1, 2).to(
            torch.float32, memory_format=torch.contiguous_format
        )
        for name, own in zip(self._strengths, draws.split(DRAWS_EACH, 1), strict=True):
            pixels = self._apply(name, pixels, own, images.extents).clamp(0, 255)
        pixels = pixels.round().byte().permute(0, 2, 3, 1) * images.mask(torch.uint8)
        return Images(pixels.contiguous(), images.extents)

    def _apply(self, name: str, pixels: Tensor, draws: Tensor, extents: Tensor) -> Tensor:
        module, _, function = AUGMENTATIONS[name]
        subject = f"The augmentation {name!r} of the plugin {module}"
        try:
            result = function(pixels, self._strengths[name], draws, **_optional(function, extents))
        except Exception as error:
            raise InputError(f"{subject} failed: {blame(module, error)}") from error
        if not isinstance(result, Tensor) or result.shape != pixels.shape:
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise InputError(f"{subject} must return a tensor of {(*pixels.shape,)}, not {found}.")
        return result.to(pixels)

    def _seed_libraries(self, position: tuple[int, ...], device: torch.device) -> None:
        """A plugin that draws its own numbers must also give the same batch after a resume."""
        seed = int(np.random.SeedSequence([self._seed, 4, *position]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)


def unused_augmentations(config: Config) -> list[str]:
    """Returns a note for each one that is off only because the config does not mention it."""
    keys = {name: f"data.augment_strength.{name}" for name in AUGMENTATIONS}
    return [
        f"The augmentation {name} is off. To turn it on, set {key}."
        for name, key in keys.items()
        if name not in dict(config.data.augment_strength) and key not in config.tune.space
    ]


def _optional(function: Callable[..., Any], extents: Tensor) -> dict[str, Tensor]:
    return {"extents": extents.clone()} if "extents" in signature(function).parameters else {}
