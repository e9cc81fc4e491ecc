"""Clean black print on white, which a model learns in a minute."""

import random

from PIL import Image, ImageDraw

from raytrain_ocr.data.synth.fonts import Font


def draw(text: str, font: Font, chance: random.Random) -> Image.Image:
    face = font.at(chance.randint(20, 30))
    left, top, right, bottom = face.getbbox(text)
    # Detectors crop to the ink or to the line's height; the model should know both.
    if chance.random() < 0.5:
        _, line_top, _, line_bottom = face.getbbox("Ay")
        top, bottom = min(top, line_top), max(bottom, line_bottom)
    margins = [chance.randint(1, 7) for _ in range(4)]
    size = (int(right - left) + sum(margins[:2]), int(bottom - top) + sum(margins[2:]))
    image = Image.new("L", size, chance.randint(170, 255))
    corner = (margins[0] - left, margins[2] - top)
    ImageDraw.Draw(image).text(corner, text, fill=chance.randint(0, 90), font=face)
    return image
