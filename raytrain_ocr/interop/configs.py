"""Translates a peer's config into ours, and lists the keys that were not used."""

import os
import textwrap
from dataclasses import dataclass
from typing import Any

import yaml

from raytrain_ocr.config import Config, build_config, flatten
from raytrain_ocr.config.family import Family
from raytrain_ocr.config.registry import families
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Place
from raytrain_ocr.interop.peer_file import PeerFile, Translation

# A peer's detectors have the same backbones as its recognisers.
_OTHER_TASKS = {"det": "detection", "cls": "classification"}


@dataclass(frozen=True)
class ImportedConfig:
    """The result of `import_config`.

    Attributes:
        peer: The peer's file, with the notes about its translation.
        family: The family that has translated it.
        config: The complete config.
        values: Only the settings that came from the peer's file, nested as in YAML.
        tokens: The peer's classes after the CTC blank, or None if its dictionary was not read.
    """

    peer: PeerFile
    family: type[Family]
    config: Config
    values: dict[str, Any]
    tokens: list[str] | None

    def as_yaml(self) -> str:
        """Returns `values` as YAML, after a comment with the notes and the unused keys."""
        remarks = [f"Imported from {os.path.basename(self.peer.path)}.", *self.peer.notes]
        lines = [line for remark in remarks for line in textwrap.wrap(remark, 96)]
        lists = {
            "Files not found": self.peer.missing_files,
            "Not carried over": self.peer.unused_keys(),
        }
        for heading, items in lists.items():
            lines += [f"{heading}:", *(f"  {item}" for item in items)] if items else []
        comment = "".join(f"# {line}\n" for line in "\n".join(lines).splitlines())
        return comment + yaml.safe_dump(
            self.values, sort_keys=False, default_flow_style=None, allow_unicode=True, width=100
        )


def import_config(path: Place, dictionary: Place | None = None) -> ImportedConfig:
    """Translates a PaddleOCR, OpenOCR, mindocr or pix2tex config.

    Args:
        path: The peer's YAML file.
        dictionary: A character dictionary to use instead of the one that the file names.

    Returns:
        Our config, with what is known about the translation.

    Raises:
        InputError: The file is not such a config, or describes a network that we do not have.
    """
    peer = PeerFile(os.fspath(path))
    try:
        family, (values, tokens) = _translate(peer, os.fspath(dictionary) if dictionary else None)
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise peer.error(f"a value has the wrong type ({error}).") from None

    given = {key: value for key, value in flatten(values).items() if value is not None}
    try:
        config = build_config({}, given)
    except InputError as error:
        raise peer.error(str(error).replace("The overrides: ", "as translated, ")) from None
    typed: dict[str, Any] = {}
    # The values are taken from the validated config, because the peer's file gives numbers as text.
    for key, value in flatten(config.public()).items():
        if key in given:
            section = typed
            for part in key.split(".")[:-1]:
                section = section.setdefault(part, {})
            section[key.split(".")[-1]] = value
    return ImportedConfig(peer, family, config, typed, tokens)


def import_weights(
    config_file: Place, weights: Place, out: Place, dictionary: Place | None = None
) -> list[str]:
    """Converts a peer's weights to a checkpoint.

    Args:
        config_file: The peer's YAML config.
        weights: OpenOCR's .pth file, or PaddleOCR's .pdparams file.
        out: The folder to create.
        dictionary: A character dictionary to use instead of the one that the config names.

    Returns:
        The names of the peer's tensors that were not used.
    """
    imported = import_config(config_file, dictionary)
    return imported.family.import_weights(imported, os.fspath(weights), os.fspath(out))


def _translate(peer: PeerFile, dictionary: str | None) -> tuple[type[Family], Translation]:
    if task := _OTHER_TASKS.get(peer.values.get("Architecture.model_type", "rec")):
        raise peer.error(f"it is a {task} config. Only text recognition can be imported.")
    for family in families():
        if translation := family.from_peer(peer, dictionary):
            return family, translation
    raise peer.error("it is not a recognition config of PaddleOCR, OpenOCR, mindocr or pix2tex.")
