"""Collects the files that another machine needs to import a plugin."""

import ast
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from raytrain_ocr.plugins.registry import SCRIPT

MAX_BYTES = 8 * 2**20  # Each job and each trial carries them.


class Sources(NamedTuple):
    folder: str | None  # Where this process imported them from.
    files: dict[str, bytes]  # By their path in that folder. There are none above MAX_BYTES.


# A module's spec changes when it is reloaded. Until then, the code that runs is what was read.
_remembered: dict[str, tuple[object, Sources]] = {}


def remember_sources(name: str) -> Sources:
    """Returns an imported module's files. An edit during a run does not reach its workers."""
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    if name not in _remembered or _remembered[name][0] is not spec:
        _remembered[name] = spec, _collect(name, module)
    return _remembered[name][1]


def remembered_modules() -> list[str]:
    return [name for name in _remembered if name in sys.modules]


def _collect(name: str, module: ModuleType | None) -> Sources:
    """Returns the module's file or whole package, and the neighbours that it imports."""
    file = Path(getattr(module, "__file__", None) or "")
    if not file.is_file():  # It is a notebook, for example.
        return Sources(None, {})
    folder = file.absolute().parents[name.count(".") + (file.name == "__init__.py")]
    # In site-packages, the neighbours are libraries, which each node has installed.
    has_neighbours = not any(folder.glob("*.dist-info"))
    pending = _imports(file.read_bytes(), "") if name == SCRIPT else [name]
    files: dict[str, bytes] = {}
    seen, size = set[Path](), 0
    while pending:
        wanted = pending.pop()
        if not (has_neighbours or wanted == name):
            continue
        if not (unit := _file_or_package(folder, wanted)) or unit in seen:
            continue
        seen.add(unit)
        for path in _files_of(unit):
            if (size := size + path.stat().st_size) > MAX_BYTES:
                return Sources(str(folder), {})
            relative = path.relative_to(folder)
            files[str(relative)] = content = path.read_bytes()
            if path.suffix == ".py":
                pending += _imports(content, ".".join(relative.parent.parts))
    return Sources(str(folder), files)


def _file_or_package(folder: Path, name: str) -> Path | None:
    """Returns the outermost package that has this module, or its file, if it is in `folder`."""
    top, path = name.partition(".")[0], folder
    for part in name.split(".") if top != "raytrain_ocr" else ():
        path /= part
        if (path / "__init__.py").is_file() or (file := path.with_suffix(".py")).is_file():
            # A library of the same name may come first in `sys.path`.
            spec = find_spec(top) if top != SCRIPT else None
            if not spec or (spec.origin and not Path(spec.origin).is_relative_to(folder)):
                return None
            return path if (path / "__init__.py").is_file() else file
    return None


def _files_of(unit: Path) -> Iterator[Path]:
    if unit.is_file():
        yield unit
    for parent, folders, names in os.walk(unit):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def _imports(code: bytes, package: str) -> list[str]:
    """Returns the names that the code imports, also inside its functions."""
    names: list[str] = []
    with suppress(SyntaxError, ValueError, ImportError):  # A package may hold files that never run.
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{parent}.{alias.name}" for alias in node.names]
    return names
