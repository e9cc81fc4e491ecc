"""Layers a file and overrides over the defaults, and explains what is wrong with them."""

import copy
import difflib
import logging
import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from raytrain_ocr.config.models import ModelConfig
from raytrain_ocr.config.presets import PRESETS
from raytrain_ocr.config.schema import DEFAULT_MODEL, Config
from raytrain_ocr.config.yaml_text import MAX_DEPTH, Document
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location, read_text
from raytrain_ocr.uris import redact

log = logging.getLogger(__name__)

SPACE = "tune.space"
# `key=value` texts by which a cluster tells every config where its storage is.
DEFAULTS = "RAYTRAIN_OCR_DEFAULTS"
# The keys of `model` that describe the task and not the network, and so suit another model too.
_OF_THE_TASK = (
    *("tokenizer", "direction", "bidi", "normalize_labels", "image", "max_tokens", "beam"),
    *("ngram", "ngram_weight", "guidance", "ctc_weight", "label_smoothing", "drop_path", "dropout"),
)


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    overrides: Iterable[str] | Mapping[str, Any] = (),
) -> Config:
    """Reads a YAML file or a mapping, then applies `key=value` texts or values by dotted key."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    try:
        defaults = shlex.split(os.environ.get(DEFAULTS, ""))
    except ValueError as error:
        raise InputError(f"{DEFAULTS}: {error}. Quote its values as in a shell.") from None
    for key, value in _parse_overrides(defaults).items():
        _assign(values, key, value)
        origins[key] = DEFAULTS
    if isinstance(source, str | os.PathLike):
        document = Document.parse(read_text(Location.of(source)), os.fspath(source))
        if not isinstance(document.value, dict | None):
            raise InputError(f"{source} is not a config: expected keys such as `model:`, `data:`.")
        origins |= {".".join(key): f"{source}, line {n}" for key, n in document.lines.items()}
        source = document.value
    for key, value in (source or {}).items():
        _assign(values, key, value)

    if isinstance(overrides, Mapping):
        return _changed(values, overrides, origins, "The overrides")
    return _changed(values, _parse_overrides(overrides), origins, "The command line")


def build_config(values: Mapping[str, Any], changes: Mapping[str, Any] | None = None) -> Config:
    """From these values alone: the environment's defaults are only for a config that is new."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        _assign(nested, key, value)
    return _changed(nested, changes or {}, {}, "The overrides")


def with_overrides(config: Config, overrides: Iterable[str]) -> Config:
    return with_values(config, _parse_overrides(overrides))


def with_values(config: Config, changes: Mapping[str, Any]) -> Config:
    """A copy with some dotted keys changed."""
    return build_config(config.model_dump(), changes)


def changes_from_preset(model: ModelConfig) -> dict[str, Any]:
    """The `model` section at its shortest: its name, and what differs from that preset."""
    preset, section = flatten(PRESETS[model.name].model_dump(mode="json")), dict[str, Any]()
    for key, value in flatten(model.model_dump(mode="json")).items():
        if key not in preset or value != preset[key]:
            _assign(section, key, value)
    return section


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Values by dotted key. The search space stays one value."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and prefix + key != SPACE:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _changed(
    values: dict[str, Any], changes: Mapping[str, Any], origins: dict[str, str], origin: str
) -> Config:
    if "train.epochs" in changes:  # Or the file's steps would win over what was just typed.
        _assign(values, "train.steps", None)
    if (name := flatten(changes).get("model.name")) and "model" in values:
        values["model"] = _for_another_model(values["model"], name, origins)
    for key, value in changes.items():
        _assign(values, key, value)
        origins = {k: v for k, v in origins.items() if not f"{k}.".startswith(f"{key}.")}
        origins[key] = origin
    return _validate(values, origins)


def _for_another_model(section: Any, name: Any, origins: dict[str, str]) -> Any:
    """Naming another model gives that network, so the sizes that were set for the first one go."""
    first = section.get("name", DEFAULT_MODEL) if isinstance(section, dict) else name
    if first == name or str(name) not in PRESETS:
        return section
    if "name" not in section and section.keys() - type(PRESETS[first]).model_fields.keys():
        return section  # It was written for another family, whose name comes only now.
    own = changes_from_preset(_validate({"model": section}, origins).model)
    keys = type(PRESETS[name]).model_fields
    kept = {key: value for key, value in own.items() if key in _OF_THE_TASK and key in keys}
    if origins and (dropped := [f"model.{key}" for key in own if key not in (*kept, "name")]):
        log.info(f"{', '.join(dropped)} described {first}, and {name} has its own.")
    return kept


def _parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals and any("://" in str(value) for value in changes.values()):
            # It may be the rest of a password, and so is not shown.
            raise InputError("An argument is not key=value. Put a value with a space in quotes.")
        if not equals or not key:
            raise InputError(f"`{redact(override)}` is not key=value, such as optim.lr=0.001.")
        # A plain value is taken whole, since a path may hold `#` or `: `.
        structured = text[:1] in "[{'\"" or text in ("null", "~")
        changes[key.strip()] = Document.parse(text, key).value if structured else text
    return changes


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Sections merge. A source, the search space and each of its keys are replaced whole."""
    if key.count(".") > MAX_DEPTH:
        raise InputError(f"A key is nested deeper than the limit of {MAX_DEPTH} levels.")
    whole = key in ("data.train", "data.val") or f"{key}.".startswith(f"{SPACE}.")
    if isinstance(value, Mapping) and not whole and (value or "." not in key):
        for inner, item in value.items():
            _assign(values, f"{key}.{inner}", item)
        return
    if value is None and key in Config.model_fields and key not in ("name", "storage", "seed"):
        return  # A section whose keys are all commented out.
    path = key.split(".")
    if key.startswith(f"{SPACE}."):
        path = ["tune", "space", key.removeprefix(f"{SPACE}.")]
        searched, _, kind = path[2].rpartition(".")
        if kind in ("uniform", "loguniform", "choice", "grid"):
            path[2], value = searched, {kind: value}
    for name in path[:-1]:
        if not isinstance(values.get(name), dict):
            values[name] = {}
        values = values[name]
    if value is None and key.startswith(f"{SPACE}."):
        values.pop(path[-1], None)
    else:
        values[path[-1]] = copy.deepcopy(
            os.fspath(value) if hasattr(value, "__fspath__") else value
        )


def _validate(values: dict[str, Any], origins: dict[str, str]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as failure:
        errors = failure.errors()
    key = _key_of(errors[0])
    related = [k for k in origins if f"{key}.".startswith(f"{k}.")] or [
        k for k in origins if k.startswith(f"{key}.")
    ]
    place = f"{origins[max(related, key=len)]}: " if related else ""
    raise InputError(place + _explain(key, [e for e in errors if _key_of(e) == key], values))


def _key_of(error: ErrorDetails) -> str:
    """The dotted key, without list positions or the names of a union's members."""
    if error["type"] == "extra_forbidden":
        return ".".join(part for part in error["loc"] if isinstance(part, str))
    parts = [part for part in error["loc"] if isinstance(part, str)]
    return ".".join(part for part in parts if part != "bool" and not set(part) & set("[-"))


def _explain(key: str, errors: list[ErrorDetails], values: dict[str, Any]) -> str:
    if errors[0]["type"] == "extra_forbidden":
        return f"unknown key `{redact(key)}`. {_suggest(key, values)}"
    if errors[0]["type"] == "value_error":
        return f"{key}: {errors[0]['ctx']['error']}.".removeprefix(": ")
    if errors[0]["type"] == "model_type":
        return f"{key} is a section; write its keys inside it, as in `{key}: {{key: value}}`."
    wanted = " or ".join(dict.fromkeys(e["msg"].removeprefix("Input should be ") for e in errors))
    given = redact(repr(errors[0]["input"]))[:80]
    return f"{key} cannot be {given}. Expected: {wanted}."


def _suggest(key: str, values: dict[str, Any]) -> str:
    if key.startswith(f"{SPACE}."):
        return "A searched key is written like `optim.lr: {loguniform: [1e-4, 1e-2]}`."
    model = values.get("model") if isinstance(values.get("model"), dict) else {}
    name = {"name": model["name"]} if model and str(model.get("name")) in PRESETS else {}
    known = [*flatten(Config.model_validate({"model": name}).model_dump()), *Config.model_fields]
    last = key.replace("learning_rate", "lr").split(".")[-1]
    same_ending = [other for other in known if other.split(".")[-1] == last]
    close = difflib.get_close_matches(key, same_ending or known, 1, 0 if same_ending else 0.6)
    return f"Did you mean `{close[0]}`?" if close else "docs/config.md lists the keys."
