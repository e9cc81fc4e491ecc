"""Merges a file and overrides over the defaults, and explains any error in them."""

import copy
import difflib
import json
import logging
import os
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from raytrain_ocr.config.family import CtcConfig, RecognizerConfig
from raytrain_ocr.config.registry import DEFAULT_MODEL, preset_of
from raytrain_ocr.config.removed import drop_removed_keys
from raytrain_ocr.config.schema import Config, Plugins
from raytrain_ocr.config.yaml_text import MAX_DEPTH, Document
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location, read_text
from raytrain_ocr.files.uris import redact
from raytrain_ocr.plugins.importing import import_plugins

log = logging.getLogger(__name__)

SPACE = "tune.space"
# This environment variable holds `key=value` defaults. A cluster sets it to name its storage.
DEFAULTS = "RAYTRAIN_OCR_DEFAULTS"
_RUN_RECORD = "run.json"  # A config beside this file is one that a run or a search has stored.


ConfigLike = Config | str | os.PathLike[str] | Mapping[str, Any]
Overrides = Iterable[str] | Mapping[str, Any]


def load_config(source: ConfigLike | None = None, overrides: Overrides = ()) -> Config:
    """Loads and validates a config, after importing the modules that its `plugins` names.

    Later values win: the defaults, the environment variable RAYTRAIN_OCR_DEFAULTS, `source`, and
    then `overrides`.

    Args:
        source: The path or S3 URI of a YAML file, a mapping with the same keys, a config to
            change, or None for the defaults.
        overrides: Strings such as `"optim.lr=1e-3"`, or a mapping from dotted keys to values.

    Returns:
        An immutable config, in which the model's preset has been filled in.

    Raises:
        InputError: If a key is unknown or a value is invalid. The message says where it was set.
    """
    if isinstance(source, Config):
        return with_overrides(source, overrides) if overrides else source
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}  # Where each dotted key was set, for error messages.
    try:
        defaults = shlex.split(os.environ.get(DEFAULTS, ""))
    except ValueError as error:
        raise InputError(f"{DEFAULTS}: {error}. Quote its values as in a shell.") from None
    for key, value in parse_overrides(defaults).items():
        _assign(values, key, value)
        origins[key] = DEFAULTS
    beside = None
    if isinstance(source, str | os.PathLike):
        file = Location.of(source)
        beside = None if file.remote else file.parent.local
        document = Document.parse(read_text(file), os.fspath(source))
        if not isinstance(document.value, dict | None):
            raise InputError(f"{source} is not a config: expected keys such as `model:`, `data:`.")
        origins |= {".".join(key): f"{source}, line {n}" for key, n in document.lines.items()}
        source = document.value or {}
        if (file.parent / _RUN_RECORD).exists():
            for message in drop_removed_keys(source).values():
                log.warning(f"{file}: {message}")
    for key, value in (source or {}).items():
        _assign(values, key, value)

    origin = "The overrides" if isinstance(overrides, Mapping) else "The command line"
    changes = overrides if isinstance(overrides, Mapping) else parse_overrides(overrides)
    _import_plugins(values | dict(changes), beside)
    return _apply_changes(values, changes, origins, origin, is_new=True)


def build_config(values: Mapping[str, Any], changes: Mapping[str, Any] | None = None) -> Config:
    """Builds a config from `values` and dotted `changes` alone.

    RAYTRAIN_OCR_DEFAULTS is not read, because it applies only to new configs and not to stored
    ones. For the same reason, no plugin is imported.
    """
    nested: dict[str, Any] = {}
    for key, value in values.items():
        _assign(nested, key, value)
    return _apply_changes(nested, changes or {}, {}, "The overrides")


def with_overrides(config: Config, overrides: Overrides) -> Config:
    """Returns a copy of `config` with `key=value` strings applied.

    A user wrote them, so the plugins that they name are imported. Those of `config` are not.
    """
    changes = parse_overrides(overrides)
    _import_plugins(changes)
    return with_values(config, changes)


def with_values(config: Config, changes: Mapping[str, Any]) -> Config:
    """Returns a copy of `config` with the values of some dotted keys changed."""
    # A `tracking.uri` that nobody has set stays unset, so that a stored run can keep its own.
    tracking = config.tracking.model_dump(exclude_unset=True)
    return build_config(config.model_dump() | {"tracking": tracking}, changes)


def changes_from_preset(model: RecognizerConfig) -> dict[str, Any]:
    """Returns the shortest form of the `model` section: its name and the keys that were changed."""
    named = preset_of(model.name)
    preset = flatten(named.model_dump(mode="json")) | {"name": None} if named else {}
    section: dict[str, Any] = {}
    for key, value in flatten(model.model_dump(mode="json")).items():
        if key != "definition" and (key not in preset or value != preset[key]):
            _assign(section, key, value)
    return section


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested values keyed by dotted key. The search space stays a single value."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and prefix + key != SPACE:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _import_plugins(values: Mapping[str, Any], beside: Path | None = None) -> None:
    if values.get("plugins"):
        with suppress(ValidationError):  # It is reported with the rest of the config.
            import_plugins(TypeAdapter(Plugins).validate_python(values["plugins"]), beside)


def _apply_changes(
    values: dict[str, Any],
    changes: Mapping[str, Any],
    origins: dict[str, str],
    origin: str,
    is_new: bool = False,
) -> Config:
    if "train.epochs" in changes:  # Otherwise the file's `train.steps` would take priority.
        _assign(values, "train.steps", None)
    if (name := flatten(changes).get("model.name")) and "model" in values:
        values["model"] = _switch_model(values["model"], name, origins)
    for key, value in changes.items():
        _assign(values, key, value)
        origins = {k: v for k, v in origins.items() if not f"{k}.".startswith(f"{key}.")}
        origins[key] = origin
    return _validate(values, origins, is_new)


def _switch_model(section: Any, name: Any, origins: dict[str, str]) -> Any:
    """Returns what remains of the `model` section when an override names another preset.

    The task's keys are kept. The sizes that were set for the previous network are dropped.
    """
    previous = section.get("name", DEFAULT_MODEL) if isinstance(section, dict) else name
    if name == "auto" and isinstance(section, dict) and preset_of(section.get("name")):
        return {}  # Its keys were chosen for that network, and the base may be of any family.
    old, new = preset_of(previous), preset_of(name)
    if previous == name or not old or not new:
        return section
    drop_removed_keys({"model": section})
    if "name" not in section and section.keys() - dict(old).keys():
        return section  # The section was written for the family that the override names.
    customised = changes_from_preset(_validate({"model": section}, origins).model)
    del customised["name"]
    task = {*CtcConfig.model_fields, *old.TASK_KEYS, *new.TASK_KEYS} & dict(new).keys()
    if origins and (dropped := [f"model.{key}" for key in customised if key not in task]):
        log.info(f"{', '.join(dropped)} described {previous}, and {name} has its own.")
    return {key: value for key, value in customised.items() if key in task}


def as_strings(overrides: Overrides) -> list[str]:
    """Returns `key=value` strings, for any form that Python's callers may use."""
    if isinstance(overrides, Mapping):
        return [
            f"{k}={json.dumps(v, default=os.fspath, ensure_ascii=False)}"
            for k, v in overrides.items()
        ]
    strings = [overrides] if isinstance(overrides, str) else list(overrides)
    if not all(isinstance(each, str) for each in strings):
        raise InputError("The overrides must be key=value strings, or a dict of such keys.")
    return strings


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for override in as_strings(overrides):
        key, equals, text = override.partition("=")
        if not equals and any("://" in str(value) for value in changes.values()):
            # The argument is not shown, because it may be the rest of a password.
            raise InputError("An argument is not key=value. Put a value with a space in quotes.")
        if not equals or not key:
            raise InputError(f"`{redact(override)}` is not key=value, such as optim.lr=0.001.")
        # A plain value is not parsed as YAML, because a path may hold `#` or `: `.
        structured = text[:1] in "[{'\"" or text in ("null", "~")
        changes[key.strip()] = Document.parse(text, key).value if structured else text
    return changes


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key in the nested `values`.

    Sections are merged. A data source, the search space and each searched key are replaced whole.
    """
    if key.count(".") > MAX_DEPTH:
        raise InputError(f"A key is nested deeper than the limit of {MAX_DEPTH} levels.")
    is_source = key in ("data.train", "data.val", "data.unlabelled")
    whole = is_source or f"{key}.".startswith(f"{SPACE}.")
    if isinstance(value, Mapping) and not whole and (value or "." not in key):
        for inner, item in value.items():
            _assign(values, f"{key}.{inner}", item)
        return
    if value is None and key in Config.model_fields and key not in ("name", "storage", "seed"):
        return  # YAML gives None for a section whose keys are all commented out.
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
        is_path = isinstance(value, os.PathLike)
        values[path[-1]] = os.fspath(value) if is_path else copy.deepcopy(value)


def _validate(values: dict[str, Any], origins: dict[str, str], is_new: bool = False) -> Config:
    """Returns the config, or raises InputError for the first invalid key, with its origin."""
    for key, message in drop_removed_keys(values).items():
        raise InputError(_place(key, origins) + message)
    try:
        return Config.model_validate(values, context={"is_new": is_new})
    except ValidationError as failure:
        errors = failure.errors()
    key = _error_key(errors[0])
    about_it = [error for error in errors if _error_key(error) == key]
    raise InputError(_place(key, origins) + _explain(key, about_it, values))


def _place(key: str, origins: dict[str, str]) -> str:
    """Returns the start of a message, which says where the key or a part of it was set."""
    related = [k for k in origins if f"{key}.".startswith(f"{k}.")]
    related = related or [k for k in origins if k.startswith(f"{key}.")]
    return f"{origins[max(related, key=len)]}: " if related else ""


def _error_key(error: ErrorDetails) -> str:
    """Returns the error's dotted key, without list indices or the names of union members."""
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
    """Returns a hint for an unknown key, usually the most similar known key."""
    if key.startswith(f"{SPACE}."):
        return "A searched key is written like `optim.lr: {loguniform: [1e-4, 1e-2]}`."
    model = values["model"] if isinstance(values.get("model"), dict) else {}
    name = {"name": model["name"]} if preset_of(model.get("name")) else {}
    if "definition" in model:
        name = {key: model[key] for key in ("name", "definition")}
    known = [*flatten(Config.model_validate({"model": name}).model_dump()), *Config.model_fields]
    last = key.replace("learning_rate", "lr").split(".")[-1]
    same_ending = [other for other in known if other.split(".")[-1] == last]
    close = difflib.get_close_matches(key, same_ending or known, 1, 0 if same_ending else 0.6)
    return f"Did you mean `{close[0]}`?" if close else "docs/config.md lists the keys."
