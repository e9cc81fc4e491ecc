"""Maps MLflow run ids to run folders. The index is plain files, so prediction needs no MLflow."""

import os
import re
from collections.abc import Collection
from contextlib import suppress

from raytrain_ocr.config import load_config
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

INDEX = ".run-ids"
ATTEMPT = "~"  # The key of a run's second attempt is KEY~2, and so on.
_THIS_MACHINE = "~/.raytrain_ocr"


def register_run_id(run_id: str, run: Location, storage: Location, key: str) -> None:
    """Records that `run_id` is the MLflow run of the attempt `key` in the folder `run`.

    The entry in the storage is a relative path, so it survives a move. The entry in the home
    folder lets the id be used from any working directory.
    """
    for entry in (run / INDEX).children():
        # An earlier attempt's id must not lead to these weights. Empty means the first attempt.
        if (entry.read().decode() or key.partition(ATTEMPT)[0]) != key:
            entry.delete()
    (run / INDEX / run_id).write(key.encode())
    (storage / INDEX / run_id).write(os.fsencode(os.path.relpath(run.uri, storage.uri)))
    with suppress(OSError):  # A container may have no writable home folder.
        (Location.of(_THIS_MACHINE) / INDEX / run_id).write(os.fsencode(run.uri))


def indexed_folder(home: Location, run_id: str) -> Location | None:
    """Returns the folder that the index in `home` has for a run id, if it has one."""
    try:
        return home / os.fsdecode((home / INDEX / run_id).read())
    except (FileNotFoundError, NotADirectoryError):
        return None


def forget_run_ids(run_ids: Collection[str], run: Location, storage: Location) -> None:
    """Deletes the entries of a run or search that is being removed."""
    for home in (storage, Location.of(_THIS_MACHINE)):
        with suppress(OSError):
            # An entry may lead to a copy of the run, and a linked index is another storage's.
            ours = [id for id in run_ids if (f := indexed_folder(home, id)) and f.is_within(run)]
            if (home / INDEX).is_within(home):
                (home / INDEX).delete_files(ours)


def was_registered_here(run: Location) -> bool:
    """Returns whether this user on this machine has sent the run or search to MLflow."""
    index = Location.of(_THIS_MACHINE) / INDEX
    return any((index / run_id).exists() for run_id in (run / INDEX).names())


def resolve_run_folder(place: str | os.PathLike[str]) -> Location:
    """Returns the folder for `place`, which is a path, an MLflow run id or STORAGE/ID.

    Raises:
        InputError: `place` is a run id that no index has.
    """
    folder = Location.of(place)
    run_id = folder.name
    if not re.fullmatch(r"[0-9a-f]{32}", run_id) or folder.exists():
        return folder
    storage = Location.of(load_config().storage)
    for home in (folder.parent, Location.of(_THIS_MACHINE), storage):
        # The folder may be deleted, or hold another run now.
        if (run := indexed_folder(home, run_id)) and (run / INDEX / run_id).exists():
            return run
    raise InputError(
        f"No folder of the MLflow run {run_id} was found. If its storage is not {storage}, "
        f"write STORAGE/{run_id}. Otherwise give the path in the run's best_checkpoint tag, or "
        "download a checkpoint from its artifacts."
    )
