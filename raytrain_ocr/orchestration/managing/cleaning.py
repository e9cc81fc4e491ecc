"""Frees what no stored run needs: unused caches, pruned trials' checkpoints and duplicates."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from raytrain_ocr.checkpoint import BASES, MANIFEST, WINNER
from raytrain_ocr.data.storage.packing import delete_pack
from raytrain_ocr.errors import InputError, first_line
from raytrain_ocr.location import FileStat, Location
from raytrain_ocr.orchestration import caches, identity
from raytrain_ocr.orchestration.caches import CLEANING, PACKS
from raytrain_ocr.orchestration.lease import RunInUse
from raytrain_ocr.orchestration.lock import is_in_use, locked_briefly
from raytrain_ocr.orchestration.managing.deletions import Confirm, Deletion, Plan, Removal, by_path
from raytrain_ocr.orchestration.managing.dependants import is_starting, sources_of
from raytrain_ocr.orchestration.managing.duplicates import plan_for_duplicates
from raytrain_ocr.orchestration.managing.folders import (
    CHECKPOINT_FILES,
    RunFolder,
    map_over,
    open_storage,
    run_folders,
)
from raytrain_ocr.orchestration.managing.listing import DAMAGE
from raytrain_ocr.orchestration.managing.stores import (
    MlflowFailed,
    Stores,
    Tracking,
    read_if_present,
)
from raytrain_ocr.orchestration.search.trials import stored_trials
from raytrain_ocr.orchestration.tracking import journal
from raytrain_ocr.orchestration.tracking.mlflow_client import RUN_CHECKPOINTS

_CACHE_ENTRY = rf"{re.escape(PACKS)}/[0-9a-f]{{24}}|{re.escape(BASES)}/[0-9a-f]{{16}}"


def clean_storage(
    storage: str | os.PathLike[str] | None = None,
    *,
    confirm: Confirm | None = None,
    tracking_uri: str | None = None,
) -> Removal:
    """Frees space in a storage. Every run and search can still be resumed and used.

    It deletes the packs and converted bases that no stored run uses, and the checkpoints of pruned
    trials, with MLflow's copies. It replaces duplicate checkpoint files with hard links. It leaves
    whatever a running command uses.

    Args:
        storage: A folder or an S3 prefix. The default is that of the config key `storage`.
        confirm: Called with what will go, if anything will. Nothing is deleted unless it returns
            True.
        tracking_uri: The runs' `tracking.uri` with its password, which a run does not store.
    """
    place = open_storage(storage)
    shown = _plan(place, Stores(place, tracking_uri))
    if not shown.deletions or (confirm and not confirm(shown.describe())):
        return shown.describe(done=not shown.deletions)
    try:
        # A command that starts now waits for this lock. One may have started since the first plan.
        with locked_briefly(place / CLEANING):
            plan = _plan(place, Stores(place, tracking_uri)).only(shown)
            for deletion in plan.deletions:
                deletion.run()
    except RunInUse:
        raise InputError(f"Another `runs clean` is running in {place}. Wait for it.") from None
    return plan.describe(done=True)


def _plan(storage: Location, stores: Stores) -> Plan:
    plan, runs = Plan(), run_folders(storage)
    in_use = map_over(storage, lambda run: is_in_use(run.folder), runs)
    running = [run for run, busy in zip(runs, in_use, strict=True) if busy]
    idle = [run for run in runs if run not in running and not run.is_linked()]
    plan.notes += [f"{run.name} is running, so its files will stay." for run in running]
    _plan_for_caches(plan, storage, runs, running)
    searches = [run for run in idle if run.is_search]
    if searches and (starting := next(filter(is_starting, running), None)):
        plan.notes.append(f"All trials will stay, because {starting.name} may begin from one.")
    elif searches:
        sources = [source for each in sources_of(storage, runs).values() for source in each]
        for search in searches:
            try:
                _plan_for_trials(plan, search, sources, stores)
            except DAMAGE as error:
                plan.notes.append(f"{search.name} is damaged, and will stay ({first_line(error)}).")
    plan_for_duplicates(plan, storage, idle)
    return plan


def _plan_for_caches(
    plan: Plan, storage: Location, runs: list[RunFolder], running: list[RunFolder]
) -> None:
    scratches = (top for top in storage.folders() if top.name.startswith(caches.SCRATCH))
    starting = [run.name for run in running if not caches.read_use(run.folder).complete]
    if starting := starting + ["`bench`" for top in scratches if is_in_use(top)]:
        plan.notes.append(f"All packs will stay, because {starting[0]} may still open any of them.")
        return
    used = set().union(*map_over(storage, _entries_named_by, runs))
    for cache, what, delete in ((PACKS, "pack", delete_pack), (BASES, "base", _delete_base)):
        if (storage / cache).local.is_symlink():
            plan.notes.append(f"{storage / cache} is a link, so other storages may be using it.")
            continue
        for folder in (storage / cache).folders():
            entry = f"{cache}/{folder.name}"
            if entry in used or not re.fullmatch(_CACHE_ENTRY, entry) or folder.local.is_symlink():
                continue
            files = by_path(folder, folder.files())
            run = partial(_delete_with_mirror, delete, folder)
            plan.deletions.append(Deletion(f"an unused {what}", str(folder), files, run))


def _entries_named_by(run: RunFolder) -> set[str]:
    """A config may name a pack itself. The journal has those of trials and of earlier releases."""
    names = (caches.FILE, identity.FILE, journal.FILE)
    text = b"".join(read_if_present(run.folder / name) for name in names)
    return {entry.decode() for entry in re.findall(_CACHE_ENTRY.encode(), text)}


def _delete_base(folder: Location) -> None:
    (folder / MANIFEST).delete()  # Without it, what a killed command leaves is converted again.
    folder.delete()


def _delete_with_mirror(delete: Callable[[Location], None], folder: Location) -> None:
    delete(folder)
    Location.of(folder.local).delete()


def _plan_for_trials(
    plan: Plan, search: RunFolder, sources: Sequence[Location], stores: Stores
) -> None:
    names = set()
    for name in _pruned_losers(search.folder):
        if any(source.is_within(search.folder / name) for source in sources):
            plan.notes.append(f"{search.folder / name} will stay, because a run began from it.")
        else:
            names.add(name)
    if not names:
        return
    copies = _plan_for_copies(plan, search, names, stores)
    pattern = rf"(?P<trial>trial-\d+)/{CHECKPOINT_FILES}"
    files = {
        name: stat
        for name, stat in search.files().items()
        if (found := re.fullmatch(pattern, name)) and found["trial"] in names
    }
    if cleaned := {name.partition("/")[0] for name in files}:

        def delete() -> None:
            search.folder.delete_files(files)
            for name in cleaned:
                (search.folder / name / "checkpoints").delete_empty_folders()

        what = f"the checkpoints of {len(cleaned)} pruned trial(s)"
        plan.deletions.append(
            Deletion(what, str(search.folder), by_path(search.folder, files), delete)
        )
    plan.deletions += copies


def _pruned_losers(search: Location) -> list[str]:
    """Returns the pruned trials that cannot become the best one.

    A pruned trial may have the best score. Only trials that have ended are compared with it,
    because an unfinished one may still diverge.
    """
    record: Any = identity.read_record(search)
    metric = record["config"]["train"]["metric"]
    ended = [trial for trial in stored_trials(search) if trial.has_ended]
    best = min(ended, key=lambda trial: trial.error(metric), default=None)
    winner = read_if_present(search / WINNER).decode().strip()
    pruned = (trial for trial in ended if trial.outcome.status == "pruned")
    return [trial.name for trial in pruned if trial is not best and trial.name != winner]


def _plan_for_copies(
    plan: Plan, search: RunFolder, names: set[str], stores: Stores
) -> list[Deletion]:
    """Returns the deletions of MLflow's copies. Trials that are registered leave `names`."""
    tracking, deletions = Tracking(search.folder), []
    for uri in tracking.uris:
        try:
            if not (records := stores.connect(uri, search.folder)):
                continue
            addresses, files = [], dict[str, FileStat]()
            with stores.asking(uri):
                runs = tracking.runs_in(records)
                for run in [] if tracking.original_of(runs, records) else runs:
                    tags, address = run.data.tags, run.info.artifact_uri
                    name = os.path.basename(tags.get("folder", ""))
                    if name not in names or tags.get("status") != "pruned":
                        continue
                    if models := records.registered([run.info.run_id], search.folder / name):
                        plan.notes.append(f"{search.folder / name} will stay for {models[0]}.")
                        names.remove(name)
                    elif found := records.artifacts(address, RUN_CHECKPOINTS):
                        addresses.append(address)
                        files |= found
        except MlflowFailed as error:
            if uri == tracking.uris[0]:  # Only it can tell which trials are registered.
                plan.notes.append(f"{error}. The trials of {search.name} will stay.")
                names.clear()
                return []
            plan.notes.append(f"{error}. Its copies of the checkpoints of {search.name} will stay.")
            continue
        if addresses:
            what = f"MLflow's copies for {len(addresses)} pruned trial(s) of {search.name}"
            delete = partial(stores.asking(uri)(records.delete_checkpoints), addresses)
            deletions.append(Deletion(what, stores.name(uri), files, delete))
    return deletions
