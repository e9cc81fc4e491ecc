"""Copies the example experiment and cluster files to a new project, for `init`."""

import json
import os
import re
from importlib.metadata import files
from pathlib import Path
from typing import NamedTuple

from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.version import PACKAGE

FOLDERS = ("experiments", "cluster")


class Starter(NamedTuple):
    written: list[Path]
    kept: list[Path]  # They existed already.


def init(folder: str | os.PathLike[str] = ".") -> Starter:
    """Writes the example experiments, the notebook and the cluster files. It replaces nothing.

    Args:
        folder: Where `experiments` and `cluster` go.

    Returns:
        The files that were written, and those that were kept.
    """
    target = Path(folder)
    for needed in (target, *(target / name for name in FOLDERS)):
        if needed.exists() and not needed.is_dir():
            raise InputError(f"{needed} is a file, where a folder is needed. Give another folder.")
    project, starter = _find_starter_root(), Starter([], [])
    for source in (file for name in FOLDERS for file in sorted((project / name).glob("*"))):
        if source.is_file():
            file = target / source.relative_to(project)
            if os.path.lexists(file):
                starter.kept.append(file)
            else:
                text = _with_absolute_mounts(source.read_text("utf-8"), project)
                Location.of(file).write(text.encode())
                starter.written.append(file)
    return starter


def _find_starter_root() -> Path:
    """Returns the folder that has the starter files: the checkout, or the wheel's copy."""
    copies = [f for f in files("raytrain-ocr") or () if f.match("raytrain-ocr/pyproject.toml")]
    for project in (PACKAGE.parent, *(Path(str(f.locate())).resolve().parent for f in copies)):
        if (project / "cluster" / "gpu.yaml").exists():
            return project
    raise InputError("This installation lacks the starter files. Install it in a virtualenv.")


def _with_absolute_mounts(text: str, project: Path) -> str:
    """Points the file mounts of a cluster file at the installed package.

    `ray up` sends this package's code to the nodes, and the new folder does not contain it.
    """
    places = {"raytrain_ocr": PACKAGE} | {n: project / n for n in ("pyproject.toml", "README.md")}
    return re.sub(
        rf"(?m)(?<=: )({'|'.join(map(re.escape, places))})$",
        lambda found: json.dumps(str(places[found[0]]), ensure_ascii=False),
        text,
    )
