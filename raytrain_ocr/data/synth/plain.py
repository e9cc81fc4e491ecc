"""The `plain` style: clean dark print on a light background, which a model learns in a minute."""

import random

from PIL import Image, ImageDraw

from raytrain_ocr.data.synth.fonts import Font
from raytrain_ocr.data.synth.typesetting import is_shaped
from raytrain_ocr.text.unicode import Direction


def draw(text: str, font: Font, direction: Direction, rng: random.Random) -> Image.Image:
    """Returns a grey image of the text, with a random size and random margins."""
    shaping = direction if is_shaped(text, direction) else None
    face = font.at(rng.randint(20, 30), shaped=bool(shaping))
    left, top, right, bottom = face.getbbox(text, direction=shaping)
    # Text detectors crop either tightly or to the line's height, so the model should see both.
    if rng.random() < 0.5:
        _, line_top, _, line_bottom = face.getbbox("Ay")
        top, bottom = min(top, line_top), max(bottom, line_bottom)
    margins = [rng.randint(1, 7) for _ in range(4)]
    size = (int(right - left) + sum(margins[:2]), int(bottom - top) + sum(margins[2:]))
    image = Image.new("L", size, rng.randint(170, 255))
    corner = (margins[0] - left, margins[2] - top)
    ImageDraw.Draw(image).text(corner, text, fill=rng.randint(0, 90), font=face, direction=shaping)
    return image
