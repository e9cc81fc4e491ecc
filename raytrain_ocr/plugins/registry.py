"""What the package and its plugins have registered in this process."""

import re
import sys
from collections.abc import Callable, Collection
from typing import Any, Generic, NamedTuple, TypeVar

from raytrain_ocr.errors import InputError

T = TypeVar("T")

SCRIPT = "__main__"  # The module of a script or a notebook, which cannot be imported by name.


class Entry(NamedTuple, Generic[T]):
    module: str  # The one that has to be imported to register it.
    definition: str  # The name of the decorated class or function.
    value: T

    @property
    def plugin(self) -> str | None:
        """The module, unless it is part of this package."""
        return None if self.module.startswith("raytrain_ocr.") else self.module


class Registry(dict[str, Entry[T]]):
    """The entries of one kind, by name."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def register(self, given: Any, built_in: Collection[str], make: Callable[[Any], T]) -> Any:
        """Is the body of a decorator, which may be written with a name or without parentheses.

        Args:
            given: The decorator's first argument: a name, the decorated object, or None.
            built_in: The names that are taken already.
            make: Returns the entry's value for the decorated object, or raises ValueError.
        """
        # This is the module in which the decorator is written. The object may be a library's.
        module = sys._getframe(2).f_globals.get("__name__", SCRIPT)

        def decorate(target: Any) -> Any:
            definition = getattr(target, "__qualname__", type(target).__name__)
            name = given if isinstance(given, str) else definition.rpartition(".")[2].lower()
            try:
                self._check_name(name, built_in, module, definition)
                self[name] = Entry(module, definition, make(target))
            except ValueError as error:
                owner = "plugin" if Entry(module, definition, None).plugin else "module"
                raise InputError(
                    f"The {owner} {module} cannot register the {self.kind} {name!r}: {error}."
                ) from None
            return target

        return decorate(given) if callable(given) else decorate

    @property
    def of_plugins(self) -> dict[str, Entry[T]]:
        return {name: entry for name, entry in self.items() if entry.plugin}

    def restore(self, of_plugins: dict[str, Entry[T]]) -> None:
        for name in self.of_plugins:
            del self[name]
        self.update(of_plugins)

    def _check_name(
        self, name: str, built_in: Collection[str], module: str, definition: str
    ) -> None:
        if not re.fullmatch(r"[A-Za-z][\w-]*", name):
            raise ValueError("a name starts with a letter, and has only letters, digits, _ and -")
        other = self.get(name)
        # The same definition may come again, from a reload or from a notebook's cell.
        if other and (other.module, other.definition) == (module, definition):
            return
        if name in built_in or (other and not other.plugin):
            raise ValueError("that name is built in. Choose another")
        if other:
            raise ValueError(f"{other.module}.{other.definition} has that name. Rename one")


MODELS = Registry[Any]("model")
AUGMENTATIONS = Registry[Callable[..., Any]]("augmentation")
FORMATS = Registry[Any]("format")
REGISTRIES = (MODELS, AUGMENTATIONS, FORMATS)


def registering_modules() -> list[str]:
    entries = (entry for registry in REGISTRIES for entry in registry.of_plugins.values())
    return list(dict.fromkeys(entry.module for entry in entries))


def how_to_allow(module: str = "MODULE") -> str:
    """Returns the end of a message about a plugin that has not been imported."""
    return f"add --plugin {module}, list it under `plugins` in the config, or import it in Python"
