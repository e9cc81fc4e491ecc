"""Finds the folders of a storage's runs and searches, and tells their files from a user's own."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from raytrain_ocr.config import load_config
from raytrain_ocr.data import shards
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import PARTIAL, FileStat, Location
from raytrain_ocr.orchestration.search import trials
from raytrain_ocr.orchestration.tracking import journal
from raytrain_ocr.orchestration.tracking.journal_copy import TAIL
from raytrain_ocr.runs import caches, checkpoint, identity
from raytrain_ocr.runs.lease import HOLDER, LEASE
from raytrain_ocr.runs.lock import LOCK, REPLAY_LOCK, is_in_use
from raytrain_ocr.runs.run_ids import INDEX

IN_THE_SEARCH = f"{identity.SEARCH}/"


def _any_of(*names: str) -> str:
    return f"({'|'.join(map(re.escape, names))})"


# These patterns match relative paths. They match a folder's own name too, since it may be a link.
_PARTIAL = rf"{re.escape(PARTIAL)}\w+(/.+)?"
_IN_A_CHECKPOINT = _any_of(checkpoint.MANIFEST, *checkpoint.TENSOR_FILES)
CHECKPOINT_FILES = rf"checkpoints(/{_PARTIAL}|/step-\d+(/{_IN_A_CHECKPOINT}|/{_PARTIAL})?)?"
_IN_A_RUN_OR_TRIAL = (
    rf"{CHECKPOINT_FILES}|{_PARTIAL}|{re.escape(INDEX)}/.+|predictions\.png"
    rf"|{re.escape(checkpoint.RECORDS)}|ray/.+|\.probe-\w+/.+"
)
_RECORDS = _any_of(
    *(identity.FILE, identity.REMOVING, "config.yaml", journal.FILE, journal.BOOKMARK),
    *(journal.FILE + TAIL, caches.FILE, LOCK, REPLAY_LOCK, LEASE, HOLDER),
)
_LABELS = rf"{identity.TEACHER_LABELS}(/({shards.FILES}|made-from\.txt|{_PARTIAL}))?"
_EVALUATIONS = rf"{journal.EVALUATIONS}(/([0-9a-f]{{16}}\.json|{_PARTIAL}))?"
_IN_A_RUN = rf"{_RECORDS}|{_LABELS}|{_EVALUATIONS}|{_IN_A_RUN_OR_TRIAL}"
_IN_A_SEARCH = (
    rf"{_IN_A_RUN}|{_any_of(trials.BEST_CONFIG, trials.SUMMARY, checkpoint.WINNER)}"
    rf"|trial-\d+(/({_any_of(trials.FILE, trials.PREDICTIONS)}|{_IN_A_RUN_OR_TRIAL}))?"
)


class RunFolder(NamedTuple):
    """The folder of a run or a search."""

    name: str  # A search is NAME/search if NAME holds a run too, or has held one.
    folder: Location
    is_search: bool

    @property
    def kind(self) -> str:
        return "search" if self.is_search else "run"

    @property
    def top(self) -> Location:
        """The folder that is named after it, in the storage."""
        return self.folder.parent if self.is_search else self.folder

    def files(self) -> dict[str, FileStat]:
        """Returns all its files. The folder of a search inside a run's folder is left out."""
        return {k: v for k, v in self.folder.files().items() if not k.startswith(IN_THE_SEARCH)}

    def wrote(self, name: str) -> bool:
        """Returns whether the file at this relative path is the run's, and not a user's."""
        return bool(re.fullmatch(_IN_A_SEARCH if self.is_search else _IN_A_RUN, name))


def open_storage(storage: str | os.PathLike[str] | None) -> Location:
    """Returns the given storage, or the default one. It need not exist."""
    folder = Location.of(storage or load_config().storage)
    if folder.exists() and not folder.is_folder():
        raise InputError(f"The storage {folder} is a file, and not a folder of runs.")
    is_run = (folder / identity.FILE).exists() and (folder / journal.FILE).exists()
    if is_run or holds_trials(folder / identity.SEARCH):
        raise InputError(f"{folder} is the folder of one run. Give the storage that holds it.")
    return folder


def run_folders(storage: Location) -> list[RunFolder]:
    """Returns the storage's runs and searches, also those that are starting or are damaged."""
    tops = [top for top in storage.folders() if not top.name.startswith(".")]
    return [run for found in storage.map(runs_in, tops) for run in found]


def runs_in(top: Location) -> list[RunFolder]:
    """Returns the run and the search in one folder of a storage, or whichever it has."""
    try:
        names = set(top.names())
        found = [RunFolder(top.name, top, is_search=False)] if _is_run(top, names) else []
        search, is_shared = top / identity.SEARCH, found or identity.REMOVED in names
        if search.name in names and _is_run(search, set(search.names())):
            name = f"{top.name}/{search.name}" if is_shared else top.name
            found.append(RunFolder(name, search, is_search=True))
    except PermissionError:  # For example `lost+found`.
        return []
    return found


def is_inside(storage: Location, place: Location) -> bool:
    """Returns whether `place` is in the storage or its mirror, with no link on the way to it."""
    root, path = storage.local, place.local
    return root in path.parents and path.resolve() == root.resolve() / path.relative_to(root)


def holds_trials(folder: Location) -> bool:
    return any(re.fullmatch(r"trial-\d+", name) for name in folder.names())


def read_if_present(file: Location) -> bytes:
    with suppress(FileNotFoundError):
        return file.read()
    return b""


def _is_run(folder: Location, names: set[str]) -> bool:
    if names & {identity.FILE, identity.REMOVING} or {journal.FILE, "config.yaml"} <= names:
        return True
    return bool(names & {LOCK, LEASE}) and is_in_use(folder)
