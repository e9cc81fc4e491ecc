"""Opens the base of a run, `train.init_from`, and completes the config with its network."""

import re
import zlib
from typing import Any

from raytrain_ocr.checkpoint import MANIFEST
from raytrain_ocr.config import Config, InheritedConfig, PretrainedConfig, build_config, with_values
from raytrain_ocr.config.presets import PRETRAINED
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location
from raytrain_ocr.pretrained import open_model

BASES = ".bases"  # The folder in the storage that holds the converted pretrained models.


def with_base(config: Config) -> Config:
    """Returns the config with the network of its base, and a path to it that workers can open.

    A pretrained model is converted into a checkpoint in the storage. So workers need no network.
    """
    if not config.train.init_from:
        return config
    base = open_model(config.train.init_from)
    config, folder = inherit_model(config, base.config.model.model_dump()), base.folder
    if base.contents:  # It exists only in memory.
        name = re.sub(r"[^\w.-]", "_", folder.name)[:60]
        digest = zlib.crc32(
            repr((base.checksums, base.vocab.tokens, base.config.model_dump())).encode()
        )
        folder = Location.of(config.storage) / BASES / f"{name}-{digest:08x}"
        if not (folder / MANIFEST).exists():
            base.write(folder, base.progress)
    return with_values(config, {"train.init_from": str(folder)})


def inherit_model(config: Config, section: dict[str, Any]) -> Config:
    """Returns the config with the base's `model` section, unless it names a network of its own."""
    own, name = config.model, section["name"]
    if own.name not in ("auto", name) and {own.name, name} & PRETRAINED.keys():
        raise InputError(
            f"The config has model.name={own.name}, but train.init_from is a {name} model. To take "
            "the network from it, set model.name=auto, or use experiments/finetune.yaml."
        )
    if isinstance(own, PretrainedConfig):
        return with_values(config, {"model.definition": section["definition"]})
    if not isinstance(own, InheritedConfig):
        return config
    # The new data may need a direction or a rotation that the base's data did not.
    image = section["image"] | {"rotate_tall": section["image"]["rotate_tall"] or "auto"}
    section = section | {
        "image": image,
        "direction": "rtl" if section["direction"] == "rtl" else "auto",
    }
    if "rehearsal" in section and not config.data.keep_dictionary:
        section["rehearsal"] = 0  # There are no other characters to remember.
    changes = {f"model.{key}": value for key, value in own.changes.items()}
    return build_config(config.model_dump() | {"model": section}, changes)
