"""Takes the examples from the manual, and undoes what plugins have registered."""

import re
import sys

from raytrain_ocr.plugins import importing, registry
from raytrain_ocr.plugins import source_files as sources
from support import ROOT


def documented(words):
    """Returns the manual's one block of code that has these words."""
    pages = [ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]
    blocks = (re.findall(r"^```\w+\n(.*?)^```", page.read_text(), re.S | re.M) for page in pages)
    (found,) = {block for of_page in blocks for block in of_page if words in block}
    return found


def forget():
    """Makes this process one that has never imported a plugin."""
    tops = {m.split(".")[0] for m in [*sources._remembered, *registry.registering_modules()]}
    for name in [name for name in sys.modules if name.split(".")[0] in tops - {"__main__"}]:
        del sys.modules[name]
    for kind in registry.REGISTRIES:
        kind.restore({})
    sources._remembered.clear()
    importing._paths.clear()
