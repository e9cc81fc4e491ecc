"""A peer's config file. It records which keys were used, so that the others can be listed."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from raytrain_ocr.config.yaml_text import Document
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location, read_text


class Translation(NamedTuple):
    values: dict[str, Any]  # Our config, nested as in YAML.
    tokens: list[str] | None = None  # The peer's classes after the CTC blank, if they were read.


class PeerFile:
    """A peer's YAML config, flattened to dotted keys.

    Attributes:
        values: The value of each dotted key.
        notes: Remarks for the user about the translation.
        missing_files: The files that the config names but that were not found, as an ordered set.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        document = Document.parse(read_text(Location.of(path)), path).value
        if not isinstance(document, dict):
            raise InputError(f"{path} is not a config.")
        self.values = dict(_flatten(document, ""))
        self.notes: list[str] = []
        self.missing_files: dict[str, None] = {}
        self._taken: set[str] = set()

    def take(self, *keys: str, default: Any = None) -> Any:
        """Returns the value of the first of these keys that is set, and marks them all as used."""
        self._taken.update(keys)
        return next((self.values[k] for k in keys if self.values.get(k) is not None), default)

    def flag(self, *keys: str, default: bool) -> bool:
        return str(self.take(*keys, default=default)).lower() in ("true", "yes", "on", "1")

    def require(self, key: str, supported: str) -> None:
        """Raises InputError if the key is set to anything but `supported`."""
        if str(value := self.take(key, default=supported)).lower() != supported.lower():
            raise self.error(f"{key} is {value}, and only {supported} is supported.")

    def keys(self, prefix: str = "", suffix: str = "") -> list[str]:
        return [key for key in self.values if key.startswith(prefix) and key.endswith(suffix)]

    def children(self, section: str) -> list[str]:
        """Returns the names one level below a section, with or without options of their own."""
        names = (key.removeprefix(f"{section}.").split(".")[0] for key in self.keys(f"{section}."))
        return list(dict.fromkeys(names))

    def find_file(self, name: str, prefer_config_folder: bool = False) -> str:
        """Returns the path of a file in the working directory or in the config's folder.

        If it is in neither, `name` is added to `missing_files` and returned.
        """
        paths = [name, os.path.join(os.path.dirname(self.path), name)]
        for path in reversed(paths) if prefer_config_folder else paths:
            if os.path.exists(os.path.expanduser(path)):
                return path
        self.missing_files[name] = None
        return name

    def unused_keys(self) -> list[str]:
        return [key for key in self.values if key not in self._taken]

    @property
    def run_name(self) -> str:
        return os.path.splitext(os.path.basename(self.path))[0].lstrip(".")[:80]

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}: {problem}")


def _flatten(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            # The peers write transforms as a list of {name: options}.
            value = {name: options for item in value for name, options in item.items()}
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
