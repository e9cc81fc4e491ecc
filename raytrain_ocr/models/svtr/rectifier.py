"""A spatial transformer that straightens a crop with a thin-plate spline (TPS).

Spatial transformer networks (Jaderberg et al., 2015): https://arxiv.org/abs/1506.02025
ASTER (Shi et al., 2018): https://doi.org/10.1109/TPAMI.2018.2848939
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_ocr.models.svtr.family import RectifierConfig

# The input size and the channels of the localisation network.
_INPUT_SIZE = (32, 64)
_CHANNELS = (32, 64, 128, 256, 256, 256)


class Rectifier(nn.Module):
    """Predicts control points along the top and the bottom of the text, and resamples the crop."""

    spline: Tensor  # (output pixels, points): each pixel's source as a weighted sum of the points.

    def __init__(self, config: RectifierConfig, channels: int) -> None:
        super().__init__()
        self.config = config
        self.convolutions = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs))
            for inputs, outputs in zip((channels, *_CHANNELS), _CHANNELS, strict=False)
        )
        self.hidden, self.norm = nn.Linear(2 * _CHANNELS[-1], 512), nn.BatchNorm1d(512)
        self.points = nn.Linear(512, 2 * config.points)
        with torch.no_grad():  # At first, the points enclose nearly the whole crop.
            self.points.weight.zero_()
            self.points.bias.copy_(_control_points(config.points, (0.01, 0.01)).flatten())
        self.register_buffer("spline", _spline_weights(config).float(), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Maps (batch, height, width, channels) to (batch, *config.size, channels)."""
        image = pixels.permute(0, 3, 1, 2)
        x = F.interpolate(image, _INPUT_SIZE, mode="bilinear", align_corners=True)
        for index, convolution in enumerate(self.convolutions):
            x = F.relu(convolution(F.max_pool2d(x, 2) if index else x))
        # Half precision would move the points by whole pixels.
        with torch.autocast(pixels.device.type, enabled=False):
            if self.training and len(x) == 1:  # One sample has no variance.
                self.norm.eval()
            hidden = F.relu(self.norm(self.hidden(x.flatten(1).float())))
            sources = self.spline @ self.points(0.1 * hidden).unflatten(1, (-1, 2))
            grid = (2 * sources.clamp(0, 1) - 1).unflatten(1, self.config.size)
            straight = F.grid_sample(image, grid, align_corners=self.config.align_corners)
        return straight.permute(0, 2, 3, 1)


def _control_points(count: int, margins: tuple[float, float]) -> Tensor:
    """Returns (count, 2) points (x, y) in the unit square: a top row, then a bottom row."""
    xs = torch.linspace(margins[0], 1 - margins[0], count // 2, dtype=torch.float64)
    return torch.cartesian_prod(xs.new_tensor([margins[1], 1 - margins[1]]), xs).flip(1)


def _spline_weights(config: RectifierConfig) -> Tensor:
    """Solves the thin-plate spline, and returns (output pixels, points)."""
    anchors = _control_points(config.points, config.margins)

    def basis(positions: Tensor) -> Tensor:
        squared = (positions[:, None] - anchors).square().sum(2)
        return torch.cat(
            [squared.xlogy(squared) / 2, torch.ones_like(positions[:, :1]), positions], 1
        )

    # The spline passes through the anchors, and its bending part is orthogonal to its affine part.
    at_anchors = basis(anchors)
    system = torch.cat([at_anchors, F.pad(at_anchors[:, -3:].T, (0, 3))])
    sides = (torch.linspace(0, 1, side, dtype=torch.float64) for side in config.size)
    return (basis(torch.cartesian_prod(*sides).flip(1)) @ system.inverse())[:, : config.points]
