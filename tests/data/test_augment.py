"""The built-in augmentations, and their strengths."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    draw,
    encoded,
    random_images,
)

from raytrain_ocr import load_config
from raytrain_ocr.config.augmentation import STRENGTHS, Strength
from raytrain_ocr.data.loading import augment
from raytrain_ocr.data.loading.batch import Images


@pytest.mark.parametrize("preset", [name for name in STRENGTHS if name != "none"])
def test_a_samples_augmentation_depends_on_its_own_draws_alone(preset):
    images = random_images(16, (20, 44), channels=3)
    draws = torch.rand(16, augment.DRAWS, generator=torch.Generator().manual_seed(0))
    together = augment.augment(images, draws, STRENGTHS[preset]).pixels
    alone = augment.augment(
        Images(*(part[5:6] for part in images)), draws[5:6], STRENGTHS[preset]
    ).pixels
    torch.testing.assert_close(alone[0], together[5], rtol=0, atol=0.01)
    assert ((together - images.pixels).abs().flatten(1).mean(1) > 0.5).sum() >= 14


def test_compression_rounds_as_jpeg_does():
    image = draw("Compressed").crop((0, 0, 80, 16))
    jpeg = np.asarray(Image.open(io.BytesIO(encoded(image, "JPEG", qtables=[[64] * 64]))))
    pixels = torch.tensor(np.asarray(image)).float()[None, None]
    step, basis = torch.full((1, 1, 1, 1), 64.0), augment._cosine_basis(pixels.device)
    ours = augment._compress(pixels, step, basis).clamp(0, 255)[0, 0].numpy()
    assert np.abs(ours - jpeg).mean() < 0.1 * np.abs(pixels[0, 0].numpy() - jpeg).mean()


@pytest.mark.parametrize("name", Strength._fields)
def test_a_strength_changes_only_the_samples_that_its_own_draw_chooses(name):
    config = load_config(None, ["data.augment=none", f"data.augment_strength.{name}=0.9"])
    images = random_images(32, (16, 40))
    draws = torch.rand(32, augment.DRAWS, generator=torch.Generator().manual_seed(0))
    result = augment.augment(images, draws, config.data.strength)
    changed = (result.pixels - images.pixels).abs().flatten(1).amax(1) > 0.3
    chosen = draws[:, max(6, 4 + Strength._fields.index(name))] < 0.5
    assert not (changed & ~chosen).any()
    assert changed.sum() > 0.7 * chosen.sum()


def test_a_strength_overrides_one_value_of_the_preset():
    data = load_config(None, ["data.augment=scene", "data.augment_strength.blur=0.5"]).data
    assert data.strength == (0.3, 0.4, 0.35, 0.5, 0.9, 0.4, 0.8, 0.7, 1.5)


@pytest.mark.parametrize("preset", [name for name in STRENGTHS if name != "none"])
def test_augmentation_keeps_the_ink_of_a_tight_crop_in_the_frame(preset):
    ink = torch.zeros(60, 4, 64, 160)
    ink[:, 0, :6, :6] = ink[:, 1, :6, 114:120] = ink[:, 2, 42:48, :6] = ink[
        :, 3, 42:48, 114:120
    ] = 1
    draws = torch.rand(60, 7, generator=torch.Generator().manual_seed(0))
    warped = augment._warp(ink, torch.tensor([[48, 120]] * 60), draws, STRENGTHS[preset])
    corners = warped[:, :, :48, :120].sum((2, 3))
    # An affine map scales all areas alike, so a corner that was cut would have less ink.
    assert (corners.min(1).values > 0.8 * corners.max(1).values).all()
    assert not torch.allclose(warped, ink, atol=0.5)
