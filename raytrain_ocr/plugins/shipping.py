"""Takes the plugins of this process to a worker, whose node may not have their files.

They travel with each job and not in Ray's runtime environment. That is fixed when Ray starts, which
may be before a plugin is known.
"""

import pickle
import socket
import sys
import tempfile
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle

from raytrain_ocr.errors import InputError, first_line
from raytrain_ocr.plugins.importing import import_plugin
from raytrain_ocr.plugins.registry import REGISTRIES, SCRIPT, registering_modules
from raytrain_ocr.plugins.source_files import remember_sources, remembered_modules

# The token of this process, and those of the processes whose plugins it has installed.
_TOKEN = uuid.uuid4().hex
_installed = {_TOKEN}
_folders: list[tempfile.TemporaryDirectory[str]] = []  # They are deleted when the process exits.


@dataclass(frozen=True)
class Shipment:
    """It is plain data, so a process can receive it before it has any plugin."""

    sender: str
    modules: list[str]  # Those to import.
    files: dict[str, bytes] = field(repr=False)
    folders: list[str]  # Those of the plugins that are too large to send. A node may see them.
    # What a script, a notebook or a function has registered, since no import would repeat that.
    entries: bytes = field(repr=False)

    @classmethod
    def pack(cls) -> "Shipment":
        """Packs every plugin that this process has imported."""
        names = dict.fromkeys([*remembered_modules(), *registering_modules()])
        try:
            entries = cloudpickle.dumps([registry.of_plugins for registry in REGISTRIES])
        except Exception as error:
            raise InputError(
                f"The plugins cannot be sent to the workers ({first_line(error)}). Define them at "
                "the top level of a module of their own."
            ) from error
        found = {name: remember_sources(name) for name in names}
        modules = [name for name, sources in found.items() if sources.folder and name != SCRIPT]
        files = {path: content for each in found.values() for path, content in each.files.items()}
        folders = [each.folder for each in found.values() if each.folder and not each.files]
        return cls(_TOKEN, modules, files, folders, entries)

    def install(self) -> None:
        """Imports the plugins, once. A worker serves one job or one search, and then ends."""
        if self.sender in _installed:
            return
        if self.files:
            _folders.append(folder := tempfile.TemporaryDirectory(prefix="raytrain-ocr-plugins-"))
            write_files(self.files, Path(folder.name))
            sys.path.insert(0, folder.name)  # This node may also have an older copy.
        sys.path.extend(self.folders)
        try:
            for name in self.modules:
                import_plugin(name)
            sent = pickle.loads(self.entries)
        except (InputError, ImportError) as error:
            raise InputError(
                f"On the node {socket.gethostname()}: {error}. Install what is missing there."
            ) from None
        for registry, entries in zip(REGISTRIES, sent, strict=True):
            registry.update(entries)
        _installed.add(self.sender)


def write_files(files: dict[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
