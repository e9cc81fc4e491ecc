"""Augments a whole batch on its device. A sample's fate depends on its own draws alone."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_ocr.data.batch import Images

DRAWS = 14
_NOISE_VALUES = 1_000_003


@dataclass(frozen=True)
class Strength:
    """The most that each change may reach. Each is made to half of the samples."""

    shrink: float  # As a share of the height.
    slant: float  # Sideways, in heights.
    tilt: float  # From one end to the other, in heights.
    blur: float  # 1 is a 3x3 mean. It sharpens as often as it blurs.
    gamma: float  # The logarithm of the exponent.
    noise: float  # As a share of the image's own contrast.


STRENGTHS = {
    "light": Strength(shrink=0.2, slant=0.15, tilt=0.12, blur=0.9, gamma=0.6, noise=0.2),
    "strong": Strength(shrink=0.3, slant=0.4, tilt=0.35, blur=1.0, gamma=0.9, noise=0.4),
}


def augment(images: Images, draws: Tensor, preset: str) -> Images:
    if preset not in STRENGTHS:
        return images
    strength = STRENGTHS[preset]
    mask = images.mask().permute(0, 3, 1, 2)
    pixels = images.pixels.permute(0, 3, 1, 2).float()
    area = images.extents.prod(1)[:, None, None, None]
    mean = pixels.sum((2, 3), keepdim=True) / area
    contrast = ((pixels - mean).square() * mask).sum((2, 3), keepdim=True).div(area).sqrt()

    # What a change uncovers is paper, which is whichever side of the mean most pixels are on.
    light = (pixels > mean) & mask
    on_paper = torch.where(light.sum((2, 3), keepdim=True) * 2 > area, light, ~light & mask)
    paper = (pixels * on_paper).sum((2, 3), keepdim=True) / on_paper.sum((2, 3), keepdim=True)
    ink = _warp((pixels - paper) * mask, images.extents, draws[:, :7], strength)

    chosen, amounts = draws[:, 7:13, None, None, None].unflatten(1, (2, 3)).unbind(1)
    blur, gamma, noise = ((2 * amounts - 1) * (chosen < 0.5)).unbind(1)
    ink = ink + blur * strength.blur * (_mean_3x3(ink) - ink)
    pixels = 255 * ((ink + paper) / 255).clamp(1e-3, 1) ** (gamma * strength.gamma).exp()
    pixels = pixels + noise * strength.noise * contrast * _noise(pixels, draws[:, 13])
    return Images(pixels.clamp(0, 255).permute(0, 2, 3, 1), images.extents)


def _warp(ink: Tensor, extents: Tensor, draws: Tensor, strength: Strength) -> Tensor:
    """Slants, tilts, shrinks and shifts so that the image's corners stay inside its extent."""
    shrink_x, shrink_y, slant, tilt, shift_x, shift_y, _ = (2 * draws - 1).unbind(1)
    on = (draws[:, 6] < 0.5).float()
    height, width = extents.float().unbind(1)
    per_width = (height / width).clamp(max=1)
    slant, tilt = on * slant * strength.slant * per_width, on * tilt * strength.tilt
    # In coordinates where the extent spans -1 to 1, the image's corners reach +-reach.
    reach_x = 1 - on * shrink_x.abs() * strength.shrink * (2 * per_width).clamp(max=1)
    reach_y = 1 - on * shrink_y.abs() * strength.shrink

    def axis(size: int, extent: Tensor, reach: Tensor, shift: Tensor, lean: Tensor) -> Tensor:
        target = (2 * torch.arange(size, device=ink.device) + 1) / extent[:, None] - 1
        undo = (1 + lean.abs()) / reach / (1 - slant * tilt)
        return (target - (shift * (1 - reach))[:, None]) * undo[:, None]

    x = axis(ink.shape[3], width, reach_x, shift_x, slant)[:, None, :]
    y = axis(ink.shape[2], height, reach_y, shift_y, tilt)[:, :, None]
    source_x = (x - slant[:, None, None] * y + 1) * (width / ink.shape[3])[:, None, None] - 1
    source_y = (y - tilt[:, None, None] * x + 1) * (height / ink.shape[2])[:, None, None] - 1
    return F.grid_sample(ink, torch.stack([source_x, source_y], -1), align_corners=False)


def _mean_3x3(ink: Tensor) -> Tensor:
    padded = F.pad(ink, (1, 1, 1, 1))
    rows = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9


def _noise(like: Tensor, draw: Tensor) -> Tensor:
    """A stretch of one fixed table, so that it does not depend on who shares the batch."""
    pixels = like.shape[2] * like.shape[3]
    stretches = _noise_table(like.device, pixels.bit_length()).unfold(0, pixels, 1)
    return stretches[(draw * _NOISE_VALUES).long()].view(-1, 1, *like.shape[2:])


@cache
def _noise_table(device: torch.device, size_bits: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_NOISE_VALUES + 2**size_bits, generator=generator).to(device)
