"""Imports the plugins that a user has named."""

import importlib
import logging
import os
import sys
import traceback
from collections.abc import Iterable
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from raytrain_ocr.errors import InputError, first_line
from raytrain_ocr.plugins.registry import REGISTRIES, registering_modules
from raytrain_ocr.plugins.source_files import remember_sources

log = logging.getLogger(__name__)

# The absolute path of each plugin that may not be found again by the name that it was given.
_paths: dict[str, str] = {}


def import_plugins(plugins: Iterable[str], beside: Path | None = None) -> None:
    """Imports each plugin, which is the name of a module or the path of a file or package.

    A name is looked for in the folder `beside`, in the working directory, and then among the
    installed modules.
    """
    for given in plugins:
        importlib.invalidate_caches()
        name, folder = _locate(given, [*filter(None, [beside]), Path.cwd()])
        import_plugin(name, folder)
        _paths[given] = given
        if folder and (folder != Path.cwd() or given != name):
            is_package = hasattr(sys.modules[name], "__path__")
            _paths[given] = str(folder.joinpath(*name.split("."))) + ("" if is_package else ".py")
        for module in (name, *registering_modules()):
            remember_sources(module)
        if not any(m.split(".")[0] == name.split(".")[0] for m in registering_modules()):
            log.warning(f"The plugin {given} itself registers no model, augmentation or format.")


def imported_plugins() -> list[str]:
    """Returns each plugin that this process was given, as it was named."""
    return list(_paths)


def findable(plugin: str) -> str:
    """Returns the plugin as a config in another folder has to name it."""
    return _paths.get(plugin, plugin)


def import_plugin(name: str, folder: Path | None = None) -> None:
    """Imports a module, from `folder` if it is given. If that fails, it has registered nothing."""
    before = [registry.of_plugins for registry in REGISTRIES]
    loaded = set(sys.modules)
    try:
        if folder:
            _add_to_path(name.partition(".")[0], folder)
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        # The modules that did register must do so again at the next attempt.
        for module in set(registering_modules()) - loaded:
            sys.modules.pop(module, None)
        for registry, entries in zip(REGISTRIES, before, strict=True):
            registry.restore(entries)
        if isinstance(error, InputError):
            raise
        raise InputError(f"The plugin {name} cannot be imported: {blame(name, error)}") from error


def _locate(given: str, folders: list[Path]) -> tuple[str, Path | None]:
    """Returns the module's name, and the folder to import it from unless it is installed."""
    name = given
    if given.endswith(".py") or os.sep in given:
        paths = (folder / os.path.expanduser(given) for folder in folders)
        if not (path := next((Path(os.path.abspath(p)) for p in paths if p.exists()), None)):
            raise InputError(f"The plugin {given} does not exist.")
        path = path.parent if path.name == "__init__.py" else path
        name, root = path.name.removesuffix(".py"), path.parent
        while (root / "__init__.py").is_file():  # A module in a package may import its neighbours.
            name, root = f"{root.name}.{name}", root.parent
        folders = [root]
        if not all(part.isidentifier() for part in name.split(".")):
            raise InputError(f"The plugin {given} needs a name that Python can import. Rename it.")
    elif not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"A plugin is a module's name or a .py file, and {given!r} is neither.")
    for folder in folders:
        place = folder.joinpath(*name.split("."))
        if place.with_suffix(".py").is_file() or (place / "__init__.py").is_file():
            return name, folder
    top = name.partition(".")[0]
    # Any folder counts as a package for Python, also the one that holds a run of this name.
    if name not in sys.modules and not ((spec := find_spec(top)) and (spec.origin or top != name)):
        places = " or ".join(map(str, dict.fromkeys(folders)))
        raise InputError(
            f"The plugin {given} is not installed, and is not in {places}. Give its file's path."
        )
    return name, None


def _add_to_path(top: str, folder: Path) -> None:
    """Puts the folder at the end of `sys.path`, and checks that Python finds the module there.

    So the plugin can import its neighbours, but a file such as random.py cannot replace a library.
    """
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    own, found = PathFinder.find_spec(top, [str(folder)]), find_spec(top)
    assert own and found
    if own.origin and os.path.realpath(own.origin) != os.path.realpath(found.origin or ""):
        raise InputError(
            f"The plugin {own.origin} has the same name as the module {found.origin}. Rename it, "
            "or remove one of them."
        )


def blame(module: str, error: BaseException) -> str:
    """Returns an error as one line, with the last line of the plugin that led to it."""
    top = module.partition(".")[0]
    places = [
        f"{os.path.basename(frame.f_code.co_filename)}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] == top
    ]
    return f"{type(error).__name__}: {first_line(error)}" + "".join(f" ({p})" for p in places[-1:])
