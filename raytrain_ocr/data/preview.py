"""Draws a contact sheet: one picture with many images and their labels."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from raytrain_ocr.data.images import Pixels, UnreadableImage, decode
from raytrain_ocr.data.synth import fonts
from raytrain_ocr.outputs import FileKind

WIDTH, GAP, CAPTION = 1200, 12, 20  # In pixels.
BACKGROUND = (221, 230, 240)


def _is_contact_sheet(content: bytes) -> bool:
    try:
        pixels = decode(content, channels=3)
    except UnreadableImage:
        return False
    return pixels.shape[1] >= WIDTH and bool((pixels[:GAP] == BACKGROUND).all())


SHEET = FileKind("preview", (".png",), _is_contact_sheet)


def contact_sheet(tiles: Sequence[tuple[Pixels, str]]) -> Image.Image:
    """Lays out pairs of an image (height, width, channels) and its caption in rows."""
    (face,) = fonts.find([str(fonts.BUNDLED / "DejaVuSans.ttf")])
    font, glyphs = face.at(13), face.characters
    width = max(WIDTH, *(pixels.shape[1] + 2 * GAP for pixels, _ in tiles))
    sheet = Image.new(
        "RGB", (width, sum(p.shape[0] + CAPTION + GAP for p, _ in tiles) + GAP), BACKGROUND
    )
    x, y, bottom = GAP, GAP, GAP
    for pixels, label in tiles:
        # A character that the font lacks is shown as an escape, not as an empty box.
        caption = "".join(c if c in glyphs else ascii(c)[1:-1] for c in label[:100])
        height, image_width, _ = pixels.shape
        tile_width = max(image_width, int(font.getlength(caption)))
        if x > GAP and x + tile_width > width - GAP:
            x, y = GAP, bottom
        sheet.paste(Image.fromarray(np.broadcast_to(pixels, (height, image_width, 3))), (x, y))
        ImageDraw.Draw(sheet).text((x, y + height + 2), caption, "#102a56", font)
        x, bottom = x + tile_width + GAP, max(bottom, y + height + CAPTION + GAP)
    return sheet.crop((0, 0, width, bottom))
