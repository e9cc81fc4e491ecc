"""Which folder an MLflow run id stands for, noted in files so that reading needs no MLflow."""

import os
import re
from contextlib import suppress

from raytrain_ocr.config import load_config
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

INDEX = ".run-ids"
ATTEMPT = "~"  # In the key of a run, before the number of any attempt but the first.
_THIS_MACHINE = "~/.raytrain_ocr"


def register_run_id(run_id: str, run: Location, storage: Location, key: str) -> None:
    """The storage's note survives a move, and the machine's serves every working directory."""
    for note in (run / INDEX).children():
        # An empty note is of a first attempt. An earlier attempt's id must not find these weights.
        if (note.read().decode() or key.partition(ATTEMPT)[0]) != key:
            note.delete()
    (run / INDEX / run_id).write(key.encode())
    (storage / INDEX / run_id).write(os.fsencode(os.path.relpath(run.uri, storage.uri)))
    with suppress(OSError):  # A container may have no home to write in.
        (Location.of(_THIS_MACHINE) / INDEX / run_id).write(os.fsencode(run.uri))


def resolve_run_folder(place: str | os.PathLike[str]) -> Location:
    """`place` is a path, a run id, or STORAGE/ID."""
    folder = Location.of(place)
    run_id = folder.name
    if not re.fullmatch(r"[0-9a-f]{32}", run_id) or folder.exists():
        return folder
    storage = Location.of(load_config().storage)
    for home in (folder.parent, Location.of(_THIS_MACHINE), storage):
        if (home / INDEX / run_id).exists():
            run = home / os.fsdecode((home / INDEX / run_id).read())
            if (run / INDEX / run_id).exists():  # Or the folder has gone, or holds another run.
                return run
    raise InputError(
        f"No folder of the MLflow run {run_id} is known here. If its storage is not {storage}, "
        f"write STORAGE/{run_id}. Otherwise give the path in the run's best_checkpoint tag, or "
        "download a checkpoint from its artifacts."
    )
