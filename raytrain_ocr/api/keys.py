"""Loads a command's config, and refuses a `KEY=VALUE` that the command would ignore.

A config file may hold any key, so that one file serves every command.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from raytrain_ocr.config import Config, load_config
from raytrain_ocr.config.loading import flatten, parse_overrides
from raytrain_ocr.config.schema import FINE_TUNING, SYNTHETIC
from raytrain_ocr.errors import InputError


class Keys(NamedTuple):
    """Keys or whole sections. Of two that match a key, the longer decides."""

    used: tuple[str, ...] = ("",)
    ignored: tuple[str, ...] = ()


_FILES = ("plugins", "data.root", "data.format", "data.columns", "data.encoding")
_LABELLED = (*_FILES, "data.corrections")
_TEXT = ("model.name", "model.tokenizer", "model.direction", "model.bidi", "model.normalize_labels")
_DICTIONARY = ("data.dictionary", "data.dictionary_encoding", "data.space")
_SYNTHETIC = (*_TEXT, *_DICTIONARY, "data.corpus", "data.synthetic_style", "data.synthetic_fonts")
_MODEL = (*_LABELLED, *_DICTIONARY, "data.keep_dictionary", "model", "train.init_from")
_DECODING = ("model.beam", "model.ngram", "model.ngram_weight")
_TEACHING = ("data.unlabelled", "train.teacher", "train.adapt_teacher", "train.teacher_confidence")
_VALIDATING = ("train.metric", "train.validate_every", "train.patience", "train.checkpoint_minutes")

# The commands that open a trained model are not here. `reader_config` checks their keys.
_KEYS = {
    "train": Keys(ignored=("tune",)),
    "tune": Keys(),
    "bench": Keys(ignored=("tune", "tracking", *_TEACHING, *_VALIDATING)),
    "doctor": Keys(ignored=("tune", "tracking", "data.train", "data.val", *_TEACHING)),
    "data check": Keys((*_MODEL, "data.val", "data.max_unreadable"), _DECODING),
    "data preview": Keys((*_MODEL, "seed", "data.augment", "data.augment_strength"), _DECODING),
    "data suspects": Keys(
        ignored=("tune", "data.train", "data.val", "data.max_unreadable", "train.validate_every")
    ),
    "data pack": Keys(_LABELLED),
    "data synth": Keys((*_FILES, *_SYNTHETIC, "seed", "data.train", "data.val", "data.hold_out")),
}


def load_for(command: str, file: str | None, overrides: Sequence[str], data: str = "") -> Config:
    """Works like `load_config`. `data` is the source that the command was given, if any."""
    keys = keys_in(overrides)
    fine_tunes = command == "data suspects" and not file and "model.name" not in keys
    config = load_config(FINE_TUNING if fine_tunes else file, overrides)
    used, ignored = _KEYS[command]
    if SYNTHETIC in (data, *(val.path for val in config.data.val or ())):
        used += (*_SYNTHETIC, "data.synthetic_samples")
    for key in keys:
        if _longest_match(key, used) <= _longest_match(key, ignored):
            raise InputError(f"`{command}` does not use {key}. Leave it out.")
    return config


def keys_in(overrides: Iterable[str]) -> list[str]:
    """Returns the dotted keys that the overrides set, also in a form such as `data={root: x}`."""
    return list(flatten(parse_overrides(overrides)))


def _longest_match(key: str, sections: tuple[str, ...]) -> int:
    matching = (len(name) for name in sections if not name or f"{key}.".startswith(f"{name}."))
    return max(matching, default=-1)
