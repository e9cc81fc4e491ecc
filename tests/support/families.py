"""A small config of every family. A new folder in `models/` is found without an edit here."""

import sys
from contextlib import contextmanager

import pytest

from raytrain_ocr import models
from raytrain_ocr.config import registry
from raytrain_ocr.plugins.importing import import_plugins
from raytrain_ocr.training.base_model import with_base
from support import FAMILIES, small_config, tiny_pretrained
from support.plugins import documented, forget

_TINY_BASES = {"ppocr": tiny_pretrained.write_ppocr, "transformers": tiny_pretrained.write_trocr}


def first_presets():
    """Returns the first `model.name` of each family, by its folder or its plugin."""
    entries = reversed(registry.models().items())
    return {entry.plugin or entry.module.split(".")[2]: name for name, entry in entries}


def config_maker(family, scratch):
    """Returns a function like `small_config`, without its argument `model`.

    A family that is not in FAMILIES is tested with its first preset. A new pretrained one needs a
    base: `write(folder)`, in the module `support.tiny_FAMILY`, writes one and returns its path.
    """
    name, start = first_presets()[family], {}
    if registry.is_pretrained(name):
        write = _TINY_BASES.get(family) or pytest.importorskip(f"support.tiny_{family}").write
        start = {"train__init_from": write(scratch)}

    def make(storage, lines, **changes):
        model = FAMILIES.get(family, {"name": name})
        return with_base(small_config(storage, lines, model, **start, **changes))

    return make


@contextmanager
def example_plugin(folder):
    """Imports the manual's family `slots` as a plugin."""
    (folder / "slots.py").write_text(documented("class SlotsConfig"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        import_plugins([str(folder / "slots.py")])
        try:
            yield
        finally:
            forget()


@contextmanager
def example_folder(folder):
    """Has the manual's family `strips` found as if it were a folder in `models/`."""
    (package := folder / "strips").mkdir()
    (package / "__init__.py").touch()
    (package / "family.py").write_text(documented("class StripsConfig"))
    (package / "model.py").write_text(documented("class Strips("))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(models, "__path__", [*models.__path__, str(folder)])
        registry.models.cache_clear()
        try:
            yield
        finally:
            del registry.models()["strips"]
            for name in [name for name in sys.modules if "raytrain_ocr.models.strips" in name]:
                del sys.modules[name]
