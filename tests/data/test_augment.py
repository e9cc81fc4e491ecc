"""The built-in augmentations."""

import pytest
import torch
from support import draw, encoded, stack

from raytrain_ocr.config.augmentation import STRENGTHS
from raytrain_ocr.config.registry import preset_of
from raytrain_ocr.data.images import decode
from raytrain_ocr.data.loading.augment import DRAWS, _warp, augment
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.data.loading.canvas import place


@pytest.mark.parametrize("preset", [name for name in STRENGTHS if name != "none"])
def test_augmentation_keeps_the_ink_of_a_tight_crop_in_the_frame(preset):
    ink = torch.zeros(60, 4, 64, 160)
    ink[:, 0, :6, :6] = ink[:, 1, :6, 114:120] = ink[:, 2, 42:48, :6] = ink[
        :, 3, 42:48, 114:120
    ] = 1
    draws = torch.rand(60, 7, generator=torch.Generator().manual_seed(0))
    warped = _warp(ink, torch.tensor([[48, 120]] * 60), draws, STRENGTHS[preset])
    corners = warped[:, :, :48, :120].sum((2, 3))
    # An affine map scales all areas alike, so a corner that was cut would have less ink.
    assert (corners.min(1).values > 0.8 * corners.max(1).values).all()
    assert not torch.allclose(warped, ink, atol=0.5)


def test_a_sample_is_augmented_alike_in_any_batch():
    config = preset_of("vit").image
    images = stack(
        [place(decode(encoded(draw(t)), 1), (32, 96), config) for t in ("a", "bc", "12a")]
    )
    draws = 0.5 * torch.rand(3, DRAWS, generator=torch.Generator().manual_seed(0))
    together = augment(images, draws, STRENGTHS["strong"]).pixels
    alone = augment(
        Images(images.pixels[1:2], images.extents[1:2]), draws[1:2], STRENGTHS["strong"]
    ).pixels
    torch.testing.assert_close(alone[0], together[1])
    assert not torch.allclose(together * images.mask(), images.pixels.float(), atol=5)
