"""Translates a peer's config into ours, and lists the keys that were not used."""

import os
import textwrap
import unicodedata
from dataclasses import dataclass
from typing import Any

import yaml

from raytrain_ocr.config import Config, DataConfig, build_config, flatten
from raytrain_ocr.data.text_files import read_dictionary
from raytrain_ocr.errors import InputError
from raytrain_ocr.interop.networks import BACKBONES, translate_model
from raytrain_ocr.interop.peer_file import PeerFile
from raytrain_ocr.interop.pix2tex import translate_pix2tex
from raytrain_ocr.interop.ppocr import find_ppocr, translate_ppocr
from raytrain_ocr.interop.recipes import find_dictionary, translate_recipe

# The peers use this alphabet if the config has no dictionary.
_DEFAULT_ALPHABET = "0123456789abcdefghijklmnopqrstuvwxyz"
# PP-OCR's detectors have the same backbones as its recognisers.
_OTHER_TASKS = {"det": "detection", "cls": "classification"}


@dataclass(frozen=True)
class ImportedConfig:
    """The result of `import_config`.

    Attributes:
        peer: The peer's file, with the notes about its translation.
        config: The complete config.
        values: Only the settings that came from the peer's file, nested as in YAML.
        tokens: The peer's classes after the CTC blank, or None if its dictionary was not read.
    """

    peer: PeerFile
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


def import_config(path: str, dictionary: str | None = None) -> ImportedConfig:
    """Translates a PaddleOCR, OpenOCR, mindocr or pix2tex config.

    Args:
        path: The peer's YAML file.
        dictionary: A character dictionary to use instead of the one that the file names.

    Returns:
        Our config, with what is known about the translation.

    Raises:
        InputError: The file is not such a config, or describes a network that we do not have.
    """
    peer, tokens = PeerFile(path), None
    name = os.path.splitext(os.path.basename(path))[0].lstrip(".")[:80]
    try:
        if "max_seq_len" in peer.values:
            values = translate_pix2tex(peer)
        elif task := _OTHER_TASKS.get(peer.values.get("Architecture.model_type", "rec")):
            raise peer.error(f"it is a {task} config. Only text recognition can be imported.")
        elif network := find_ppocr(peer):
            values = {"name": name} | translate_ppocr(peer, network, dictionary)
            values["model"] = {"direction": _translate_direction(peer, dictionary, tokens)}
        elif any(peer.keys(f"{at}.name") for at in BACKBONES):
            values = {"name": name, "model": translate_model(peer)} | translate_recipe(peer)
            tokens = _translate_dictionary(peer, values["data"], dictionary)
            values["model"]["direction"] = _translate_direction(peer, dictionary, tokens)
        elif models := peer.children("Architecture.Models"):
            backbones = (peer.take(f"Architecture.Models.{m}.Backbone.name") for m in models)
            listed = ", ".join(map("{}: {}".format, models, backbones))
            raise peer.error(
                f"it is a distillation config ({listed}). Its student must be PP-OCRv3 to v6. "
                "SVTR and SVTRv2 can be imported only from a config of one network."
            )
        else:
            raise peer.error(
                "it is not a recognition config of PaddleOCR, OpenOCR, mindocr or pix2tex."
            )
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
    return ImportedConfig(peer, config, typed, tokens)


def _translate_direction(peer: PeerFile, given: str | None, tokens: list[str] | None) -> str | None:
    """Returns "rtl" if the peer reverses its predictions, and otherwise None.

    PaddleOCR and OpenOCR reverse them if the dictionary's path contains "arabic".
    """
    named, _ = find_dictionary(peer)
    # The peer never saw the path of --dictionary, so it counts only if its tokens are Arabic.
    is_arabic = any(unicodedata.bidirectional(token[0]) == "AL" for token in tokens or [])
    if "arabic" not in (named or "") and not ("arabic" in (given or "") and is_arabic):
        return None
    peer.notes.append(
        "Its dictionary's path contains arabic, so its text runs from right to left. Here the "
        "labels must be in reading order, as they are typed, and not reversed beforehand."
    )
    return "rtl"


def _translate_dictionary(
    peer: PeerFile, data: dict[str, Any], given: str | None
) -> list[str] | None:
    """Sets `dictionary` and `space` in `data`. Returns the tokens, or None without the file."""
    named, space = find_dictionary(peer)
    declared = peer.take("model.head.out_channels", "common.num_classes")
    file = data["dictionary"] = given or (named and peer.find_file(named))
    if not file:
        peer.notes.append(
            "It has no dictionary, so it predicted only digits and lower case. Here the alphabet "
            "comes from the labels, and their case is kept."
        )
        return list(_DEFAULT_ALPHABET)
    data["space"] = space
    if file in peer.missing_files:
        if declared:
            peer.notes.append(
                f"Give --dictionary to check the {int(declared):,} classes it declares."
            )
        return None
    entries = read_dictionary(DataConfig(dictionary=file)) or []
    # The peers add a space even to a dictionary that has one.
    tokens = [*entries, " "] if space else entries
    if declared and int(declared) != len(tokens) + 1:
        raise peer.error(
            f"its {int(declared):,} classes contradict its dictionary: {len(entries):,} entries"
            f"{', a space' * space} and the blank make {len(tokens) + 1:,}. Such a model gives NaN "
            "from its first step. Fix num_classes or use_space_char."
        )
    return tokens
