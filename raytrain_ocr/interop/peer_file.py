"""A peer's config that remembers which keys were read, so that the rest can be listed."""

import os
from collections.abc import Iterator
from typing import Any

from raytrain_ocr.config.yaml_text import Document
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location, read_text


class PeerFile:
    def __init__(self, path: str) -> None:
        self.path = path
        document = Document.parse(read_text(Location.of(path)), path).value
        if not isinstance(document, dict):
            raise InputError(f"{path} is not a config.")
        self.values = dict(_leaves(document, ""))
        self.notes: list[str] = []
        self.absent: dict[str, None] = {}
        self._taken: set[str] = set()

    def take(self, *keys: str, default: Any = None) -> Any:
        """The value of the first of these dotted keys that has one. All count as carried over."""
        self._taken.update(keys)
        return next((self.values[k] for k in keys if self.values.get(k) is not None), default)

    def flag(self, *keys: str, default: bool) -> bool:
        return str(self.take(*keys, default=default)).lower() in ("true", "yes", "on", "1")

    def require(self, key: str, supported: str) -> None:
        """For a key whose other values would make another network."""
        if str(value := self.take(key, default=supported)).lower() != supported.lower():
            raise self.error(f"{key} is {value}, and only {supported} is supported.")

    def keys(self, prefix: str = "", suffix: str = "") -> list[str]:
        return [key for key in self.values if key.startswith(prefix) and key.endswith(suffix)]

    def inside(self, section: str) -> list[str]:
        """The names one level below a section, whether or not they have options of their own."""
        names = (key.removeprefix(f"{section}.").split(".")[0] for key in self.keys(f"{section}."))
        return list(dict.fromkeys(names))

    def file(self, name: str, beside: bool = False) -> str:
        """Its path from here or from the config's folder, which `beside` tries first.

        An absent one is noted.
        """
        paths = [name, os.path.join(os.path.dirname(self.path), name)]
        for path in reversed(paths) if beside else paths:
            if os.path.exists(os.path.expanduser(path)):
                return path
        self.absent[name] = None
        return name

    def not_carried_over(self) -> list[str]:
        return [key for key in self.values if key not in self._taken]

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}: {problem}")


def _leaves(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = {
                name: options for item in value for name, options in item.items()
            }  # Transforms.
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
