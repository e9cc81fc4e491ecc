"""The experiment and cluster files that `init` hands to a new project."""

import json
import os
import re
from importlib.metadata import files
from pathlib import Path

from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.version import PACKAGE

FOLDERS = ("experiments", "cluster")


def write_starter(target: Path) -> dict[Path, bool]:
    """Each file, and whether it was written: one that exists is left as it is."""
    for folder in (target, *(target / name for name in FOLDERS)):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, where a folder is needed. Give another folder.")
    project, written = _project(), {}
    for source in (file for name in FOLDERS for file in sorted((project / name).glob("*"))):
        if source.is_file():
            file = target / source.relative_to(project)
            written[file] = not os.path.lexists(file)
            if written[file]:
                text = _mounting_installed(source.read_text("utf-8"), project)
                Location.of(file).write(text.encode())
    return written


def _project() -> Path:
    """The checkout, or where the wheel has put its copy of those files."""
    copies = [f for f in files("raytrain-ocr") or () if f.match("raytrain-ocr/pyproject.toml")]
    for project in (PACKAGE.parent, *(Path(str(f.locate())).resolve().parent for f in copies)):
        if (project / "cluster" / "gpu.yaml").exists():
            return project
    raise InputError("This installation lacks the starter files. Install it in a virtualenv.")


def _mounting_installed(text: str, project: Path) -> str:
    """`ray up` sends the project's code to the nodes, and the new folder holds none of it."""
    places = {"raytrain_ocr": PACKAGE} | {n: project / n for n in ("pyproject.toml", "README.md")}
    return re.sub(
        rf"(?m)(?<=: )({'|'.join(map(re.escape, places))})$",
        lambda found: json.dumps(str(places[found[0]]), ensure_ascii=False),
        text,
    )
