"""Opens the base of a run, `train.init_from`, and completes the config with its network."""

import hashlib
from contextlib import suppress
from typing import Any

from raytrain_ocr.config import (
    Config,
    InheritedConfig,
    PretrainedConfig,
    RecognizerConfig,
    build_config,
    with_values,
)
from raytrain_ocr.config.registry import is_pretrained, model_section, require_plugin
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.networks.opening import locate_pretrained, open_model
from raytrain_ocr.runs.checkpoint import BASES, LANGUAGE, MANIFEST, Checkpoint


def with_base(config: Config) -> Config:
    """Returns the config with the network of its base, and a path to it that workers can open.

    A pretrained model is converted into a checkpoint in the storage. So workers need no network.
    """
    if not (source := config.train.init_from):
        return config
    base = open_model(source)
    config = inherit_model(config, base.config.model.model_dump())
    require_plugin(base.config.model)
    if not base.contents:  # It is stored already.
        return with_values(config, {"train.init_from": str(base.folder), "train.converted": None})
    content = (base.checksums, base.vocab.tokens, base.config.model.model_dump())
    digest = hashlib.sha256(repr(content).encode()).hexdigest()[:16]
    folder = Location.of(config.storage) / BASES / digest
    if not (folder / MANIFEST).exists():
        base.write(folder, base.progress)
    places = {"train.init_from": str(locate_pretrained(source)), "train.converted": str(folder)}
    return with_values(config, places)


def inherit_model(config: Config, section: dict[str, Any]) -> Config:
    """Returns the config with the base's `model` section, unless it names a network of its own."""
    own, name = config.model, section["name"]
    if own.name not in ("auto", name) and any(map(is_pretrained, (own.name, name))):
        raise InputError(
            f"The config has model.name={own.name}, but train.init_from is a {name} model. To take "
            "the network from it, set model.name=auto, or use experiments/finetune.yaml."
        )
    if isinstance(own, PretrainedConfig):
        return with_values(config, {"model.definition": section["definition"]})
    if not isinstance(own, InheritedConfig):
        return config
    if "definition" in own.changes:
        raise InputError("model.definition cannot be set. It comes from train.init_from.")

    inherited = model_section(section).for_fine_tuning(config.data.keep_dictionary)
    changes = {f"model.{key}": value for key, value in own.changes.items()}
    return build_config(config.model_dump() | {"model": inherited}, changes)


def with_decoding_of(base: Checkpoint, model: RecognizerConfig, lexicon: list[str]) -> Checkpoint:
    """Returns the base with a run's lexicon, and without n-grams if that run is to have none."""
    language = LanguageModel.from_checkpoint(base).fit(model, [], [], base.vocab)
    with suppress(InputError):  # The words may be in a script that the base does not have.
        language = language.fit(model, [], lexicon, base.vocab)
    return base.with_files({LANGUAGE: language.arrays()})
