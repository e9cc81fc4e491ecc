"""Undoes what plugins have registered."""

import sys

from raytrain_ocr.plugins import importing, registry
from raytrain_ocr.plugins import source_files as sources


def forget():
    """Makes this process one that has never imported a plugin."""
    tops = {m.split(".")[0] for m in [*sources._remembered, *registry.registering_modules()]}
    for name in [name for name in sys.modules if name.split(".")[0] in tops - {"__main__"}]:
        del sys.modules[name]
    for kind in registry.REGISTRIES:
        kind.restore({})
    sources._remembered.clear()
    importing._paths.clear()
