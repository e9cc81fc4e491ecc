"""Templates of HTML pages. Each page is one file, with no external resources."""

import base64
import hashlib
import io
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import NDArray
from PIL import Image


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
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # Keys keep their order.
    return environment.get_template(template).render(values)


def read_script(name: str) -> Script:
    source = (files(__name__) / name).read_text(encoding="utf-8")
    digest = hashlib.sha256(source.encode()).digest()
    return Script(source, "sha256-" + base64.b64encode(digest).decode())


def thumbnail(pixels: NDArray[np.uint8], size: tuple[int, int], quality: int = 85) -> str:
    """Returns a copy of an RGB image that fits into (width, height), as a data URL."""
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail(size)
    image.save(file, "JPEG", quality=quality, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
