"""Augments a whole batch on its device. A sample's fate depends on its own draws alone."""

import math
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_ocr.data.loading.batch import Images

DRAWS = 20
_NOISE_VALUES = 1_000_003
_BLOCK = 8  # JPEG's.


@dataclass(frozen=True)
class Strength:
    """The most that each change may reach. Each is made to half of the samples."""

    shrink: float  # As a share of the height.
    slant: float  # Sideways, in heights.
    tilt: float  # From one end to the other, in heights.
    blur: float  # 1 is a 3x3 mean. It sharpens as often as it blurs.
    gamma: float  # The logarithm of the exponent.
    noise: float  # As a share of the image's own contrast.
    ink: float = 0  # 1 makes strokes a pixel thicker or thinner.
    fade: float = 0  # The share of its contrast that one end of the line loses.
    compression: float = 0  # JPEG's quantisation step, as a share of the contrast.


STRENGTHS = {
    "light": Strength(shrink=0.2, slant=0.15, tilt=0.12, blur=0.9, gamma=0.6, noise=0.2),
    "strong": Strength(shrink=0.3, slant=0.4, tilt=0.35, blur=1.0, gamma=0.9, noise=0.4),
    "document": Strength(0.2, 0.15, 0.12, 0.9, 0.6, 0.2, ink=0.8, fade=0.6, compression=1.0),
    "scene": Strength(0.3, 0.4, 0.35, 1.0, 0.9, 0.4, ink=0.8, fade=0.7, compression=1.5),
    # A formula's meaning is in its sizes and baselines, and its strokes are one pixel wide.
    "formula": Strength(0.1, 0.03, 0.03, 0.5, 0.4, 0.1, ink=0.3, fade=0.3, compression=0.5),
}


def augment(images: Images, draws: Tensor, preset: str) -> Images:
    if preset not in STRENGTHS:
        return images
    strength = STRENGTHS[preset]
    mask = images.mask(torch.float32).permute(0, 3, 1, 2)
    pixels = images.pixels.permute(0, 3, 1, 2).float()
    paper, contrast = _paper_and_contrast(pixels, mask)
    ink = _warp((pixels - paper).mul_(mask), images.extents, draws[:, :7], strength)

    chosen, amounts = draws[:, 7:19, None, None, None].unflatten(1, (2, 6)).unbind(1)
    blur, gamma, noise, thickness, fade, loss = ((2 * amounts - 1) * (chosen < 0.5)).unbind(1)
    if strength.ink:
        ink = _thicken(ink, thickness * strength.ink)
    if strength.fade:
        ink = _fade(ink, images.extents, fade * strength.fade)
    ink = ink.lerp_(_mean_3x3(ink), blur * strength.blur)
    shade = ink.add_(paper).div_(255).clamp_(1e-3, 1)
    pixels = shade.log_().mul_((gamma * strength.gamma).exp()).exp_().mul_(255)
    pixels = pixels.addcmul_(noise * strength.noise * contrast, _noise(pixels, draws[:, 19]))
    if strength.compression:
        pixels = _compress(pixels, loss.abs() * strength.compression * contrast)
    return Images(pixels.clamp_(0, 255).permute(0, 2, 3, 1), images.extents)


def _paper_and_contrast(pixels: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """What a change uncovers is paper, which is whichever side of the mean most pixels are on."""

    def total(values: Tensor) -> Tensor:
        return values.sum((2, 3), keepdim=True)

    area, whole = total(mask), total(pixels)
    centred = (pixels - whole / area).mul_(mask)
    light = centred.sign().clamp_(min=0)
    lit = total(light)
    mostly_dark, on_light = lit * 2 <= area, total(light.mul_(pixels))
    # Pixels are whole numbers, so the sum of the dark ones is what the light ones leave.
    paper = torch.where(mostly_dark, (whole - on_light) / (area - lit), on_light / lit)
    return paper, (total(centred.square_()) / area).sqrt()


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
    across, down = (width / ink.shape[3])[:, None, None], (height / ink.shape[2])[:, None, None]
    sources = ink.new_empty(len(ink), 2, *ink.shape[2:])  # Planes fill faster than pairs.
    torch.sub((x + 1) * across, slant[:, None, None] * across * y + 1, out=sources[:, 0])
    torch.sub((y + 1) * down, tilt[:, None, None] * down * x + 1, out=sources[:, 1])
    return F.grid_sample(ink, sources.permute(0, 2, 3, 1), align_corners=False)


def _thicken(ink: Tensor, amount: Tensor) -> Tensor:
    """Towards the darkest pixel of each 2x2 or, for a negative amount, the lightest."""
    sign = amount.sign()
    padded = F.pad(ink * sign, (0, 1, 0, 1))
    rows = padded[..., :-1, :].minimum(padded[..., 1:, :])
    return ink.lerp_(rows[..., :-1].minimum(rows[..., 1:]).mul_(sign), amount.abs())


def _fade(ink: Tensor, extents: Tensor, amount: Tensor) -> Tensor:
    along = torch.arange(ink.shape[3], device=ink.device) / extents[:, 1, None, None, None]
    return ink.mul_(1 - amount.abs() * torch.where(amount > 0, along, 1 - along).clamp(0, 1))


def _mean_3x3(ink: Tensor) -> Tensor:
    padded = F.pad(ink, (1, 1, 1, 1))
    rows = (padded[..., :-2, :] + padded[..., 1:-1, :]).add_(padded[..., 2:, :])
    return (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:]).div_(9)


def _compress(pixels: Tensor, step: Tensor) -> Tensor:
    """Rounds the cosine transform of each block, as JPEG does."""
    height, width = pixels.shape[2:]
    if height % _BLOCK or width % _BLOCK:
        pixels = F.pad(pixels, (0, -width % _BLOCK, 0, -height % _BLOCK), "replicate")

    def transform(values: Tensor, matrix: Tensor) -> Tensor:
        """Along the rows of each block and then its columns, which moves no pixel in memory."""
        along_rows = values.reshape(-1, _BLOCK) @ matrix.T
        return (matrix @ along_rows.view(-1, _BLOCK, values.shape[3])).view(values.shape)

    basis, step = _cosine_basis(pixels.device), step + 1e-3
    rounded = transform(pixels, basis).div_(step).round_().mul_(step)
    return transform(rounded, basis.T)[..., :height, :width]


@cache
def _cosine_basis(device: torch.device) -> Tensor:
    places = torch.arange(_BLOCK)
    return F.normalize(torch.cos(places[:, None] * (places + 0.5) * math.pi / _BLOCK)).to(device)


def _noise(like: Tensor, draw: Tensor) -> Tensor:
    """A stretch of one fixed table, so that it does not depend on who shares the batch."""
    pixels = like.shape[2] * like.shape[3]
    stretches = _noise_table(like.device, pixels.bit_length()).unfold(0, pixels, 1)
    return stretches[(draw * _NOISE_VALUES).long()].view(-1, 1, *like.shape[2:])


@cache
def _noise_table(device: torch.device, size_bits: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_NOISE_VALUES + 2**size_bits, generator=generator).to(device)
