"""Templates of HTML pages. Each page is one file, with no external resources."""

import base64
import hashlib
import io
import unicodedata
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from numpy.typing import NDArray
from PIL import Image

# These have no glyph, although Unicode counts them as marks or letters.
_BLANK = {0x34F, 0x115F, 0x1160, *range(0x180B, 0x1810), 0x3164, *range(0xFE00, 0xFE10), 0xFFA0}


class Script(NamedTuple):
    """A script to inline, and the hash by which a Content Security Policy allows only that one."""

    source: str
    hash: str


def render(template: str, **values: Any) -> str:
    """Returns the filled template. Values are escaped, so a label such as `<script>` stays text."""
    environment = Environment(
        loader=PackageLoader(__name__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": "{:.1%}".format, "thousands": "{:,}".format}
    environment.filters["visible"] = _visible
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # Keys keep their order.
    return environment.get_template(template).render(values)


def _visible(text: str) -> Markup:
    """Shows the code point of each character that has no glyph, or that looks like a space."""
    return Markup().join(
        Markup('<bdi class="code-point">U+{:04X}</bdi>').format(ord(c))
        if ord(c) in _BLANK or (c != " " and unicodedata.category(c)[0] in "CZ")
        else c
        for c in text
    )


def read_script(name: str) -> Script:
    source = (files(__name__) / name).read_text(encoding="utf-8")
    digest = hashlib.sha256(source.encode()).digest()
    return Script(source, "sha256-" + base64.b64encode(digest).decode())


def shrink(pixels: NDArray[np.uint8], size: tuple[int, int]) -> Image.Image:
    """Fits an image into (width, height). Pillow's `thumbnail` can leave a long line no row."""
    image = Image.fromarray(pixels)
    scale = min(1, size[0] / image.width, size[1] / image.height)
    width, height = (max(round(side * scale), 1) for side in image.size)
    return image.resize((width, height), reducing_gap=2)


def thumbnail(pixels: NDArray[np.uint8], size: tuple[int, int], quality: int = 85) -> str:
    """Returns a copy of an RGB image that fits into (width, height), as a data URL."""
    file = io.BytesIO()
    shrink(pixels, size).save(file, "JPEG", quality=quality, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
