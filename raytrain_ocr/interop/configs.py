"""Turns a peer's config into ours, and accounts for each of its keys."""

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
from raytrain_ocr.interop.recipes import dictionary_of, translate_recipe

# What the peers use when they are given no dictionary.
_DEFAULT_ALPHABET = "0123456789abcdefghijklmnopqrstuvwxyz"


@dataclass(frozen=True)
class Imported:
    peer: PeerFile
    config: Config
    values: dict[str, Any]  # Only the keys that the peer's file decided.
    tokens: list[str] | None  # The peer's classes after the blank, if its dictionary is at hand.

    def as_yaml(self) -> str:
        remarks = [f"Imported from {os.path.basename(self.peer.path)}.", *self.peer.notes]
        lines = [line for remark in remarks for line in textwrap.wrap(remark, 96)]
        lists = {
            "Files not found": self.peer.absent,
            "Not carried over": self.peer.not_carried_over(),
        }
        for heading, items in lists.items():
            lines += [f"{heading}:", *(f"  {item}" for item in items)] if items else []
        comment = "".join(f"# {line}\n" for line in "\n".join(lines).splitlines())
        return comment + yaml.safe_dump(
            self.values, sort_keys=False, default_flow_style=None, allow_unicode=True, width=100
        )


def import_config(path: str, dictionary: str | None = None) -> Imported:
    peer, tokens = PeerFile(path), None
    try:
        if "max_seq_len" in peer.values:
            values = translate_pix2tex(peer)
        elif any(peer.keys(f"{at}.name") for at in BACKBONES):
            name = os.path.splitext(os.path.basename(path))[0].lstrip(".")[:80]
            values = {"name": name, "model": translate_model(peer)} | translate_recipe(peer)
            tokens = _carry_dictionary(peer, values["data"], dictionary)
            values["model"]["direction"] = _direction(peer, dictionary, tokens)
        elif models := peer.inside("Architecture.Models"):
            backbones = (peer.take(f"Architecture.Models.{m}.Backbone.name") for m in models)
            listed = ", ".join(map("{}: {}".format, models, backbones))
            raise peer.error(
                f"it is a distillation config ({listed}). Only a config of one network, SVTR or "
                "SVTRv2, can be imported."
            )
        else:
            raise peer.error(
                "it is no recognition config of PaddleOCR, OpenOCR, mindocr or pix2tex."
            )
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise peer.error(f"a value is not of the kind that its key takes ({error}).") from None

    given = {key: value for key, value in flatten(values).items() if value is not None}
    try:
        config = build_config({}, given)
    except InputError as error:
        raise peer.error(str(error).replace("The overrides: ", "as translated, ")) from None
    typed: dict[str, Any] = {}
    for key, value in flatten(config.public()).items():  # As numbers, where the file had text.
        if key in given:
            section = typed
            for part in key.split(".")[:-1]:
                section = section.setdefault(part, {})
            section[key.split(".")[-1]] = value
    return Imported(peer, config, typed, tokens)


def _direction(peer: PeerFile, given: str | None, tokens: list[str] | None) -> str | None:
    """PaddleOCR and OpenOCR reverse what they read if the dictionary's path says arabic."""
    named, _ = dictionary_of(peer)
    # The given path is not the one that the peer saw, so a folder's name alone must not decide.
    is_arabic = any(unicodedata.bidirectional(token[0]) == "AL" for token in tokens or [])
    if "arabic" not in (named or "") and not ("arabic" in (given or "") and is_arabic):
        return None
    peer.notes.append(
        "Its dictionary's path says arabic, so it reads from right to left. Here the labels must "
        "be in reading order, as they are typed, and not reversed beforehand."
    )
    return "rtl"


def _carry_dictionary(peer: PeerFile, data: dict[str, Any], given: str | None) -> list[str] | None:
    named, space = dictionary_of(peer)
    declared = peer.take("model.head.out_channels", "common.num_classes")
    file = data["dictionary"] = given or (named and peer.file(named))
    if not file:
        peer.notes.append(
            "It has no dictionary, and so wrote only digits and lower case. Here the alphabet "
            "comes from the labels, and their case is kept."
        )
        return list(_DEFAULT_ALPHABET)
    data["space"] = space
    if file in peer.absent:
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
            "from its first step. Mend num_classes or use_space_char."
        )
    return tokens
