"""Removes one run or search, from its folder and from MLflow.

A marker is written first and deleted last. While it exists, the run is neither resumed nor sent to
MLflow. It is empty until MLflow's records are gone. So if the command is killed, the same command
finishes the work.
"""

import json
import os
import re
import textwrap
from collections.abc import Collection
from contextlib import suppress

from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.files.format_version import check_format
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.managing.deletions import Confirm, Deletion, Item, Plan, Removal
from raytrain_ocr.orchestration.managing.dependants import Dependants
from raytrain_ocr.orchestration.managing.folders import (
    RunFolder,
    holds_trials,
    is_inside,
    open_storage,
    read_if_present,
    runs_in,
)
from raytrain_ocr.orchestration.managing.history import latest_start, starts
from raytrain_ocr.orchestration.managing.stores import MlflowFailed, Stores, tracking_uris
from raytrain_ocr.orchestration.tracking.destination import ARTIFACTS, DATABASE, is_link
from raytrain_ocr.orchestration.tracking.store.database import connect
from raytrain_ocr.orchestration.tracking.store.records import RunRecords
from raytrain_ocr.runs import identity
from raytrain_ocr.runs.lease import HOLDER, LEASE, RunInUse
from raytrain_ocr.runs.lock import LOCK, delete_lock, is_in_use, locked
from raytrain_ocr.runs.run_ids import INDEX, forget_run_ids


def remove_run(
    name: str,
    storage: str | os.PathLike[str] | None = None,
    *,
    confirm: Confirm | None = None,
    tracking_uri: str | None = None,
    keep_mlflow: bool = False,
) -> Removal:
    """Removes a run or a search from its folder and from MLflow. A user's own files stay.

    Args:
        name: Its name, as `list_runs` gives it.
        storage: A folder or an S3 prefix. The default is that of the config key `storage`.
        confirm: Called with what will go. Nothing is changed unless it returns True.
        tracking_uri: The run's `tracking.uri` with its password, which a run does not store.
        keep_mlflow: If True, MLflow is not changed, and no server is contacted.

    Returns:
        What was deleted, and what stays. If `confirm` declined, `done` is False.

    Raises:
        InputError: There is no such run, it is running, or something else needs it.
        RunError: MLflow cannot be read.
    """
    place = open_storage(storage)
    run = _find(name, place)
    if is_in_use(run.folder):
        raise _running(run)
    # The lock is not held while the user is asked, so the plan is made again afterwards.
    record = read_if_present(run.folder / identity.FILE)
    shown = _RunRemoval(run, place, tracking_uri, keep_mlflow)
    if confirm and not confirm(shown.describe()):
        return shown.describe()
    try:
        with locked(run.folder):
            removal = _RunRemoval(run, place, tracking_uri, keep_mlflow)
            is_same = record == read_if_present(run.folder / identity.FILE)
            if not is_same or removal.plan.deletions != shown.plan.deletions:
                raise InputError(f"{run.name} has changed since it was shown. Repeat the command.")
            removal.carry_out()
            delete_lock(run.folder)
    except RunInUse:
        raise _running(run) from None
    except MlflowFailed as error:
        raise RunError(
            f"{error}. {run.name} is half removed. Repeat the command, with --keep-mlflow if "
            "MLflow will not recover."
        ) from None
    if run.is_search and set(run.top.files()) == {identity.REMOVED}:
        run.top.delete_files([identity.REMOVED])
    for folder in (run.folder, run.top):
        for each in {folder, folder.mirror}:
            if not each.files():
                each.delete_empty_folders()
    return removal.describe(done=True)


def _find(name: str, storage: Location) -> RunFolder:
    """Only what the listing shows can be found, so no name leads outside the storage."""
    top, _, rest = name.rstrip("/").partition("/")
    exists = not top.startswith(".") and storage / top in storage.folders()
    for run in runs_in(storage / top) if exists else ():
        if (run.is_search and rest == identity.SEARCH) or (not rest and run.name == top):
            if not is_inside(storage, run.folder):
                raise InputError(
                    f"{run.folder} is a link to {run.folder.real}. Delete the link yourself, or "
                    "remove the run from the storage that holds it."
                )
            return run
    raise InputError(
        f"There is no run or search named {name!r} in {storage}. Give a name that `runs` lists."
    )


def _running(run: RunFolder) -> InputError:
    return InputError(f"{run.name} is running. Stop it, or wait for it to end.")


class _RunRemoval:
    """Finds what would go with a run, or refuses. Only `carry_out` changes anything."""

    def __init__(
        self, run: RunFolder, storage: Location, tracking_uri: str | None, keep_mlflow: bool
    ) -> None:
        self._run, self._storage, self.plan = run, storage, Plan(storage)
        self._history = list(starts(run.folder))
        self._our_ids = {start.id for start in self._history}
        self._check_it_is_ours(files := run.files())
        ours = {name: stat for name, stat in files.items() if run.wrote(name)}
        self.plan.add(Deletion(f"the {run.kind}'s files", run.folder, ours))
        self._theirs = sorted(files.keys() - ours.keys() - {identity.REMOVED})
        if self._theirs:
            names = textwrap.shorten(", ".join(self._theirs), 200, placeholder=" ...")
            self.plan.notes.append(f"The files that it did not write will stay: {names}.")

        self._dependants = Dependants(storage)
        self._stores = Stores(storage, tracking_uri, self._dependants)
        self._run_ids = {name.rpartition("/")[2] for name in ours if f"{INDEX}/" in name}
        self._records: dict[str | None, RunRecords] = {}  # What MLflow is to mark as deleted.
        if keep_mlflow or read_if_present(run.folder / identity.REMOVING):
            # A model that is registered by its path would still lose its files.
            for uri in tracking_uris(self._history):
                with suppress(MlflowFailed):
                    if not uri or uri.startswith("sqlite:"):
                        self._stores.find(uri, run.folder, set())
        else:
            self._plan_for_mlflow()
        self._check_dependants()

    def describe(self, done: bool = False) -> Removal:
        removal = self.plan.describe(done)
        for uri, found in self._records.items():
            what = f"{len(found.runs)} MLflow run(s) and {len(found.models)} logged model(s)"
            removal.items.append(Item(what, self._stores.name(uri), 0))
        return removal

    def carry_out(self) -> None:
        run, (own, *artifacts) = self._run, self.plan.deletions
        folder, mirror, marker = run.folder, run.folder.mirror, run.folder / identity.REMOVING
        marker.write(read_if_present(marker))
        for uri, found in self._records.items():
            with self._stores.asking(uri):
                found.store.find(self._our_ids).delete()  # Two URIs may name one database.
                if not uri:
                    # In a copied database, `mlflow gc` would follow the addresses to the original.
                    connect(None, self._storage)
        for deletion in artifacts:
            deletion.run()
        marker.write(b"Only the folder is left.")
        forget_run_ids(self._run_ids, folder, self._storage)
        folder.delete_files(own.files.keys() - {LOCK, LEASE, identity.REMOVING})
        if folder.remote:  # A journal that stayed here would join the next run of this name.
            mirror.delete_files(run._replace(folder=mirror).files().keys() - {LOCK, HOLDER})
        for child in {*folder.folders(), *mirror.folders()}:
            if child.name != identity.SEARCH:  # It may be running.
                child.delete_empty_folders()
        # The search keeps the name NAME/search, so that repeating this command cannot remove it.
        if self._theirs or (folder / identity.SEARCH).files():
            (folder / identity.REMOVED).write(b"")
        else:
            folder.delete_files([identity.REMOVED])
        folder.delete_files([identity.REMOVING])

    def _check_it_is_ours(self, files: Collection[str]) -> None:
        """A newer release may write other files, and a search has other files than a run."""
        folder = self._run.folder
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(read_if_present(folder / identity.FILE))
            check_format(record, identity.FORMAT_VERSION, folder)
        is_run = any(name.startswith("checkpoints/") for name in files)
        is_misplaced = is_run if self._run.is_search else holds_trials(folder)
        if is_misplaced or not (self._our_ids or identity.REMOVING in files):
            raise InputError(
                f"Nothing in {folder} shows that it is a {self._run.kind} of raytrain-ocr in this "
                "storage. Check --storage. If you do not need the folder, delete it yourself."
            )

    def _check_dependants(self) -> None:
        run, needs = self._run, map(self._dependants.on, self.plan.deletions)
        if (other := self._dependants.starting()) and other != run:
            raise InputError(f"{other.name} is starting, and may begin from {run.name}. Try later.")
        for need in (need for each in needs for need in each if need.run != run):
            if not (need.run and need.is_past()):
                raise InputError(f"{need.place} is needed: {need.reason}. Remove that first.")
            note = f"{need.run.name} began from it, and has its own weights by now."
            self.plan.notes += [] if note in self.plan.notes else [note]

    def _plan_for_mlflow(self) -> None:
        """MLflow's records and artifacts go only if no other folder can have a share in them."""
        run, is_shared = self._run, False
        for uri in tracking_uris(self._history):
            try:
                found = self._stores.find(uri, run.folder, self._our_ids)
            except MlflowFailed as error:
                raise RunError(
                    f"{error}, so nothing was deleted. If it needs a password, give "
                    "--tracking-uri. To remove only the folder, give --keep-mlflow."
                ) from None
            if not found or not found.runs:
                continue
            self._run_ids |= (ids := {each.info.run_id for each in found.runs})
            is_linked = not uri and is_link(self._storage.local / DATABASE)
            twins = self._twins(found, anywhere=bool(uri) or is_linked)
            if (models := found.registered(ids)) and not any(twins.values()):
                self._check_dependants()  # If the model's files are here, no option helps.
                raise InputError(
                    f"{run.name} is the source of a registered model: {', '.join(models)}. Delete "
                    "that in MLflow first. To remove only the folder, give --keep-mlflow."
                )
            if is_linked or twins:
                why = f"{next(iter(twins))} has them too" if twins else f"{DATABASE} is a link"
                self.plan.notes.append(f"Its MLflow runs will stay, because {why}.")
                is_shared = True
            else:
                self._records[uri] = found
        if self._records and not is_shared:
            self._plan_for_artifacts()

    def _twins(self, found: RunRecords, anywhere: bool) -> dict[Location, bool]:
        """Returns each other folder that has this run's id, and whether this is a copy of it.

        Args:
            anywhere: Whether a folder in another storage could use the same database.
        """
        inside = f"/{identity.SEARCH}" if self._run.is_search else ""
        names = {start.config.get("name") for start in self._history}
        past = {(self._storage / (name + inside)).real for name in names if name}
        others = {other.folder.real for other in self._dependants.latest}
        if anywhere:
            past |= {Location(start.folder).real for start in self._history if start.folder}
            tags = (each.data.tags.get("folder") for each in found.runs)
            others |= {Location(folder).real for folder in tags if folder}
        folders = sorted((past | others) - {self._run.folder.real}, key=str)
        return {each: each in past for each in folders if latest_start(each).id in self._our_ids}

    def _plan_for_artifacts(self) -> None:
        """They are found by their ids, since MLflow's addresses may lead to another storage."""
        root = self._storage.local / ARTIFACTS
        folders = [root / run_id for run_id in self._run_ids]
        for file in root.glob("models/*/artifacts/MLmodel"):
            found = re.search(rb"^run_id: '?(\w+)", file.read_bytes(), re.M)
            if found and found[1].decode() in self._run_ids:
                folders.append(file.parent.parent)
        for folder in map(Location.of, sorted(folders)):
            self.plan.add(Deletion("MLflow's artifacts", folder, folder.files()))
