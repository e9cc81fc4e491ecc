"""A thin-plate spline that straightens a crop before it is read (Shi et al., ASTER, 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_ocr.config.models import RectifierConfig

_GLANCE = (32, 64)
_WIDTHS = (32, 64, 128, 256, 256, 256)


class Rectifier(nn.Module):
    """A small network places control points along the text's top and bottom."""

    spline: Tensor  # (output pixels, points): each pixel's source, as a mix of the points.

    def __init__(self, config: RectifierConfig, channels: int) -> None:
        super().__init__()
        self.config = config
        self.convolutions = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs))
            for inputs, outputs in zip((channels, *_WIDTHS), _WIDTHS, strict=False)
        )
        self.hidden, self.norm = nn.Linear(2 * _WIDTHS[-1], 512), nn.BatchNorm1d(512)
        self.points = nn.Linear(512, 2 * config.points)
        with torch.no_grad():  # It starts out by keeping nearly the whole crop.
            self.points.weight.zero_()
            self.points.bias.copy_(_two_rows(config.points, (0.01, 0.01)).flatten())
        self.register_buffer("spline", _spline(config).float(), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        image = pixels.permute(0, 3, 1, 2)
        x = F.interpolate(image, _GLANCE, mode="bilinear", align_corners=True)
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


def _two_rows(count: int, margins: tuple[float, float]) -> Tensor:
    across = torch.linspace(margins[0], 1 - margins[0], count // 2, dtype=torch.float64)
    return torch.cartesian_prod(across.new_tensor([margins[1], 1 - margins[1]]), across).flip(1)


def _spline(config: RectifierConfig) -> Tensor:
    anchors = _two_rows(config.points, config.margins)

    def basis(places: Tensor) -> Tensor:
        squared = (places[:, None] - anchors).square().sum(2)
        return torch.cat([squared.xlogy(squared) / 2, torch.ones_like(places[:, :1]), places], 1)

    # The spline passes through the anchors, and its bending part is orthogonal to its affine part.
    through = basis(anchors)
    system = torch.cat([through, F.pad(through[:, -3:].T, (0, 3))])
    sides = (torch.linspace(0, 1, side, dtype=torch.float64) for side in config.size)
    return (basis(torch.cartesian_prod(*sides).flip(1)) @ system.inverse())[:, : config.points]
