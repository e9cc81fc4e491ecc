"""Draws a contact sheet: one picture with many images and their labels."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from raytrain_ocr.data.images import Pixels, UnreadableImage, decode
from raytrain_ocr.data.synth.captions import HEIGHT, draw_captions
from raytrain_ocr.files.outputs import FileKind

WIDTH, GAP = 1200, 12  # In pixels.
BACKGROUND = (221, 230, 240)

# An image, (height, width, channels), and the lines of its caption.
Tile = tuple[Pixels, *tuple[str, ...]]


def _is_contact_sheet(content: bytes) -> bool:
    try:
        pixels = decode(content, channels=3)
    except UnreadableImage:
        return False
    return pixels.shape[1] >= WIDTH and bool((pixels[:GAP] == BACKGROUND).all())


SHEET = FileKind("preview", (".png",), _is_contact_sheet)


def contact_sheet(tiles: Sequence[Tile]) -> Image.Image:
    """Lays out the tiles in rows."""
    inks = iter(draw_captions([line[:100] for _, *lines in tiles for line in lines]))
    drawn = [_tile(pixels, [next(inks) for _ in lines]) for pixels, *lines in tiles]
    width = max(WIDTH, *(tile.width + 2 * GAP for tile in drawn))
    sheet = Image.new("RGB", (width, sum(tile.height + GAP for tile in drawn) + GAP), BACKGROUND)
    x, y, bottom = GAP, GAP, GAP
    for tile in drawn:
        if x > GAP and x + tile.width > width - GAP:
            x, y = GAP, bottom
        sheet.paste(tile, (x, y))
        x, bottom = x + tile.width + GAP, max(bottom, y + tile.height + GAP)
    return sheet.crop((0, 0, width, bottom))


def _tile(pixels: Pixels, inks: list[Image.Image]) -> Image.Image:
    height, width, _ = pixels.shape
    size = max(width, *(ink.width for ink in inks)), height + HEIGHT * len(inks)
    tile = Image.new("RGB", size, BACKGROUND)
    tile.paste(Image.fromarray(np.broadcast_to(pixels, (height, width, 3))))
    for number, ink in enumerate(inks):
        tile.paste("#102a56", (0, height + HEIGHT * number), ink)
    return tile
