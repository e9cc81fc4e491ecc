"""Removes one run or search, from its folder and from MLflow.

A marker is written first and deleted last. While it exists, the run is neither resumed nor sent to
MLflow. It is empty until MLflow's records are gone. So if the command is killed, the same command
finishes the work.
"""

import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from raytrain_ocr.checkpoint import MANIFEST, saved_steps
from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.format_version import check_format
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration import identity
from raytrain_ocr.orchestration.lease import HOLDER, LEASE, RunInUse
from raytrain_ocr.orchestration.lock import LOCK, delete_lock, is_in_use, locked
from raytrain_ocr.orchestration.managing.deletions import Confirm, Deletion, Plan, Removal, by_path
from raytrain_ocr.orchestration.managing.dependants import is_starting, sources_of
from raytrain_ocr.orchestration.managing.folders import (
    IN_THE_SEARCH,
    RunFolder,
    open_storage,
    run_folders,
    runs_in,
)
from raytrain_ocr.orchestration.managing.stores import (
    MlflowFailed,
    Stores,
    Tracking,
    read_if_present,
)
from raytrain_ocr.orchestration.tracking.mlflow_client import ARTIFACTS
from raytrain_ocr.run_ids import INDEX, forget_run_ids, indexed_folder

_FILES_NAMED = 3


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
        confirm: Called with what will go. Nothing is deleted unless it returns True.
        tracking_uri: The run's `tracking.uri` with its password, which a run does not store.
        keep_mlflow: If True, MLflow is neither contacted nor changed.

    Raises:
        InputError: There is no such run, it is running, or a registered model or a running run
            needs it.
        RunError: MLflow cannot be reached.
    """
    place = open_storage(storage)
    run = _find(name, place)
    if is_in_use(run.folder):
        raise _running(run)

    def make_plan() -> Plan:
        return _plan(run, place, None if keep_mlflow else Stores(place, tracking_uri))

    # The lock is not held while the user is asked, so the plan is made again afterwards.
    shown, record = make_plan().describe(), read_if_present(run.folder / identity.FILE)
    if confirm and not confirm(shown):
        return shown
    try:
        with locked(run.folder):
            if record != read_if_present(run.folder / identity.FILE):
                raise InputError(f"{run.name} has changed since it was shown. Repeat the command.")
            plan = make_plan()
            if not (marker := run.folder / identity.REMOVING).exists():
                marker.write(b"")
            for deletion in reversed(plan.deletions):  # MLflow's records are found by the folder's.
                deletion.run()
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
        for each in {folder, Location.of(folder.local)}:
            if not each.files():
                each.delete_empty_folders()
    return plan.describe(done=True)


def _find(name: str, storage: Location) -> RunFolder:
    """Only what the listing shows can be found, so no name leads outside the storage."""
    top, _, rest = name.rstrip("/").partition("/")
    exists = not top.startswith(".") and storage / top in storage.folders()
    for run in runs_in(storage / top) if exists else ():
        if (run.is_search and rest == identity.SEARCH) or (not rest and run.name == top):
            if run.is_linked():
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


def _plan(run: RunFolder, storage: Location, stores: Stores | None) -> Plan:
    files, tracking = run.files(), Tracking(run.folder)
    _check_it_is_ours(run, files, tracking)
    ours = {name: stat for name, stat in files.items() if run.wrote(name)}
    plan = Plan(notes=_notes_on_other_runs(run, storage))
    if theirs := sorted(files.keys() - ours.keys() - {identity.REMOVED}):
        examples = ", ".join(theirs[:_FILES_NAMED]) + (", ..." if theirs[_FILES_NAMED:] else "")
        plan.notes.append(f"{len(theirs):,} file(s) that it did not write will stay: {examples}.")

    ids = _indexed_ids(run, storage, ours)
    if stores and not (identity.REMOVING in files and files[identity.REMOVING].size):
        _plan_for_mlflow(plan, run, tracking, stores, ids)
    # The search keeps the name NAME/search, so that repeating this command cannot remove it.
    keep_folder = bool(theirs) or (not run.is_search and len(runs_in(run.top)) > 1)
    delete = partial(_delete_folder, run, storage, ours, ids, keep_folder)
    what = f"the {run.kind}'s files"
    plan.deletions.insert(0, Deletion(what, str(run.folder), by_path(run.folder, ours), delete))
    return plan


def _check_it_is_ours(run: RunFolder, files: Collection[str], tracking: Tracking) -> None:
    """Other programs also write a `run.json`, and a newer release may write other files."""
    with suppress(ValueError, KeyError, TypeError):
        record = json.loads(read_if_present(run.folder / identity.FILE))
        check_format(record, identity.FORMAT_VERSION, run.folder)
    has_checkpoint = any(name.endswith(f"/{MANIFEST}") and run.wrote(name) for name in files)
    if not (tracking.ids or has_checkpoint or identity.REMOVING in files):
        raise InputError(
            f"Nothing in {run.folder} shows that it is a run of raytrain-ocr. If you do not need "
            "it, delete it yourself."
        )


def _notes_on_other_runs(run: RunFolder, storage: Location) -> list[str]:
    """Says what becomes of the runs that belong with this one, or refuses if one needs it now."""
    others = [other for other in run_folders(storage) if other.folder != run.folder]
    top, search, notes = run.top, run.top / identity.SEARCH, []
    for other, sources in sources_of(storage, others).items():
        if is_starting(other):
            raise InputError(f"{other.name} is starting, and may begin from {run.name}. Try later.")
        if other.folder in (top, search):
            notes.append(f"The {other.kind} in the same folder will stay, named {other.name}.")
        elif other.name == f"{top.name}-teacher":
            notes.append(f"Its teacher, the run {other.name}, will stay.")
        inside = (source for source in sources if source.is_within(run.folder))
        if not any(run.is_search or not source.is_within(search) for source in inside):
            continue
        if is_in_use(other.folder):
            raise InputError(f"{other.name} is running, and began from {run.name}. Wait for it.")
        if other.is_search or not any(saved_steps(other.folder)):
            notes.append(f"{other.name} began from it, and cannot be resumed without it.")
        else:
            notes.append(f"{other.name} began from it, and has its own weights by now.")
    return notes


def _plan_for_mlflow(
    plan: Plan, run: RunFolder, tracking: Tracking, stores: Stores, run_ids: set[str]
) -> None:
    """Adds what MLflow holds to `plan`, and the ids of its runs to `run_ids`."""
    all_answered = True
    for uri in tracking.uris:
        try:
            if not (records := stores.connect(uri, run.folder)):
                continue
            with stores.asking(uri):
                runs = tracking.runs_in(records)
                if original := tracking.original_of(runs, records):
                    plan.notes.append(f"It is a copy of {original}, whose MLflow runs will stay.")
                    continue
                models = records.models(runs)
                ids = {each.info.run_id for each in runs} | {each.model_id for each in models}
                registered = records.registered(ids, run.folder) if runs else []
                addresses = [each.info.artifact_uri for each in runs]
                addresses += [each.artifact_location for each in models]
                files = {k: v for each in addresses for k, v in records.artifacts(each).items()}
        except MlflowFailed as error:
            if uri != tracking.uris[0]:  # The run may have left this address because it was wrong.
                plan.notes.append(f"{error}. Any earlier records that it has will stay.")
                all_answered = False
                continue
            raise RunError(
                f"{error}, so nothing was deleted. If it needs a password, give --tracking-uri. To "
                "remove only the folder, give --keep-mlflow."
            ) from None
        if registered:
            raise InputError(
                f"{run.name} is the source of a registered model: {', '.join(registered)}. Delete "
                "that in MLflow first. To remove only the folder, give --keep-mlflow."
            )
        if runs:
            what = f"{len(runs)} MLflow run(s) and {len(models)} logged model(s)"
            delete = partial(stores.asking(uri)(records.delete), runs, models)
            plan.deletions.append(Deletion(what, stores.name(uri), files, delete))
            run_ids |= {each.info.run_id for each in runs}
    if all_answered:
        _plan_for_lost_artifacts(plan, stores.storage, run_ids)


def _plan_for_lost_artifacts(plan: Plan, storage: Location, ids: Collection[str]) -> None:
    """Adds the artifacts that a deleted or rebuilt database has left in the storage."""
    root = storage.local / ARTIFACTS
    folders = [root / run_id for run_id in ids]
    for file in root.glob("models/*/artifacts/MLmodel") if ids else ():
        if (found := re.search(rb"^run_id: '?(\w+)", file.read_bytes(), re.M)) and (
            found[1].decode() in ids
        ):
            folders.append(file.parent.parent)
    planned = {path for deletion in plan.deletions for path in deletion.files}
    for folder in map(Location.of, folders):
        files = by_path(folder, folder.files())
        if files and planned.isdisjoint(files):
            what = "artifacts that MLflow no longer knows"
            plan.deletions.append(Deletion(what, str(folder), files, folder.delete))


def _indexed_ids(run: RunFolder, storage: Location, files: Collection[str]) -> set[str]:
    """Returns the MLflow run ids of the run. Those that it was copied with are left out."""
    ids = {name.rpartition("/")[2] for name in files if f"{INDEX}/" in name}
    return {
        run_id
        for run_id in ids
        if (folder := indexed_folder(storage, run_id)) and folder.is_within(run.folder)
    }


def _delete_folder(
    run: RunFolder, storage: Location, files: Collection[str], ids: set[str], keep_folder: bool
) -> None:
    folder = run.folder
    (folder / identity.REMOVING).write(b"Only the folder is left.")
    forget_run_ids(ids, folder, storage)
    folder.delete_files(set(files) - {LOCK, LEASE, identity.REMOVING})
    mirror = Location.of(folder.local)
    if folder.remote:  # A journal that stayed in the mirror would join the next run of this name.
        names = mirror.files().keys() - {LOCK, HOLDER}
        mirror.delete_files(name for name in names if not name.startswith(IN_THE_SEARCH))
    for child in {*folder.folders(), *mirror.folders()}:
        # A search in the same folder may be running.
        if child.name != identity.SEARCH or any(name.startswith(IN_THE_SEARCH) for name in files):
            child.delete_empty_folders()
    if keep_folder:
        (folder / identity.REMOVED).write(b"")
    else:
        folder.delete_files([identity.REMOVED])
    folder.delete_files([identity.REMOVING])
