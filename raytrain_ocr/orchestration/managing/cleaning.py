"""Frees what no stored run needs: unused caches, and the checkpoints of pruned trials."""

import os
import re
from typing import Any

from raytrain_ocr.errors import InputError, first_line
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.managing.deletions import Confirm, Deletion, Plan, Removal
from raytrain_ocr.orchestration.managing.dependants import Dependants
from raytrain_ocr.orchestration.managing.folders import (
    CHECKPOINT_FILES,
    RunFolder,
    open_storage,
    read_if_present,
)
from raytrain_ocr.orchestration.managing.history import starts
from raytrain_ocr.orchestration.managing.listing import DAMAGE
from raytrain_ocr.orchestration.managing.stores import MlflowFailed, Stores, tracking_uris
from raytrain_ocr.orchestration.search.trials import stored_trials
from raytrain_ocr.orchestration.tracking import journal
from raytrain_ocr.orchestration.tracking.destination import ARTIFACTS, RUN_CHECKPOINTS
from raytrain_ocr.orchestration.tracking.store.records import RunRecords
from raytrain_ocr.runs import caches, identity
from raytrain_ocr.runs.caches import CLEANING, PACKS
from raytrain_ocr.runs.checkpoint import BASES, WINNER
from raytrain_ocr.runs.lease import RunInUse
from raytrain_ocr.runs.lock import is_in_use, locked_briefly

# The pack of a source, the pack of rows that were given in memory, or a converted base.
_CACHE_ENTRY = (
    rf"{re.escape(PACKS)}/(?:[0-9a-f]{{24}}|\w+-[0-9a-f]{{16}})|{re.escape(BASES)}/[0-9a-f]{{16}}"
)


def clean_storage(
    storage: str | os.PathLike[str] | None = None,
    *,
    confirm: Confirm | None = None,
    tracking_uri: str | None = None,
) -> Removal:
    """Frees space in a storage. Every run and search can still be resumed and used.

    It deletes the packs and converted bases that no stored run uses, and the checkpoints of pruned
    trials, with MLflow's copies in the storage. It leaves whatever a running command uses.

    Args:
        storage: A folder or an S3 prefix. The default is that of the config key `storage`.
        confirm: Called with what will go, if anything will. Nothing is deleted unless it returns
            True.
        tracking_uri: The runs' `tracking.uri` with its password, which a run does not store.

    Returns:
        What was deleted, and what stays. If `confirm` declined, `done` is False.
    """
    place = open_storage(storage)
    shown = _plan(place, tracking_uri)
    if not shown.deletions or (confirm and not confirm(shown.describe())):
        return shown.describe(done=not shown.deletions)
    try:
        # A command that starts now waits for this lock. One may have started since the first plan.
        with locked_briefly(place / CLEANING):
            plan = _plan(place, tracking_uri)
            plan.deletions = [each for each in plan.deletions if each in shown.deletions]
            for deletion in plan.deletions:
                deletion.run()
    except RunInUse:
        raise InputError(f"Another `runs clean` is running in {place}. Wait for it.") from None
    return plan.describe(done=True)


def _plan(storage: Location, tracking_uri: str | None) -> Plan:
    plan, dependants = Plan(storage), Dependants(storage)
    stores, runs = Stores(storage, tracking_uri, dependants), list(dependants.latest)
    in_use = storage.map(lambda run: is_in_use(run.folder), runs)
    running = [run for run, busy in zip(runs, in_use, strict=True) if busy]
    plan.notes += [f"{run.name} is running, so its files will stay." for run in running]
    searches = [run for run in runs if run.is_search and run not in running]
    if searches and (starting := dependants.starting()):
        plan.notes.append(f"All trials will stay, because {starting.name} may begin from one.")
        searches = []
    # The deletions of one group stay or go together.
    groups = [[cache] for cache in _unused_caches(plan, runs, running)]
    for search in searches:
        try:
            groups += _unused_trials(plan, search, stores)
        except MlflowFailed as error:
            plan.notes.append(f"{error}. The trials of {search.name} will stay.")
        except DAMAGE as error:
            plan.notes.append(f"{search.name} is damaged, and will stay ({first_line(error)}).")
    for group in groups:
        if needs := [need for deletion in group for need in dependants.on(deletion)]:
            plan.notes.append(f"{group[0].folder} will stay, because {needs[0].reason}.")
        else:
            plan.add(*group)
    return plan


def _unused_caches(plan: Plan, runs: list[RunFolder], running: list[RunFolder]) -> list[Deletion]:
    storage = plan.storage
    scratches = (top for top in storage.folders() if top.name.startswith(caches.SCRATCH))
    starting = [run.name for run in running if not caches.read_use(run.folder).complete]
    if starting := starting + ["`bench`" for top in scratches if is_in_use(top)]:
        plan.notes.append(f"All packs will stay, because {starting[0]} may still open any of them.")
        return []
    used = set().union(*storage.map(_entries_named_by, runs))
    return [
        Deletion(f"an unused {what}", folder, folder.files())
        for cache, what in ((PACKS, "pack"), (BASES, "base"))
        for folder in (storage / cache).folders()
        if re.fullmatch(_CACHE_ENTRY, entry := f"{cache}/{folder.name}") and entry not in used
    ]


def _entries_named_by(run: RunFolder) -> set[str]:
    """A config may name a pack itself. The journal has those of trials and of earlier releases."""
    names = (caches.FILE, identity.FILE, journal.FILE)
    text = b"".join(read_if_present(run.folder / name) for name in names)
    return {entry.decode() for entry in re.findall(_CACHE_ENTRY.encode(), text)}


def _unused_trials(plan: Plan, search: RunFolder, stores: Stores) -> list[list[Deletion]]:
    if not (names := _pruned_losers(search.folder)):
        return []
    history, groups = list(starts(search.folder)), []
    ids = {start.id for start in history}
    found = [stores.find(uri, search.folder, ids) for uri in tracking_uris(history)]
    artifacts = plan.storage.mirror / ARTIFACTS
    for name in names:
        trial, runs = search.folder / name, _runs_of(name, [each for each in found if each])
        if models := [title for titles in runs.values() for title in titles]:
            plan.notes.append(f"{trial} will stay, because it is registered as {models[0]}.")
            continue
        files = {k: v for k, v in trial.files().items() if re.fullmatch(CHECKPOINT_FILES, k)}
        group = [Deletion("a pruned trial's checkpoints", trial, files)]
        for run_id in runs:
            copy = artifacts / run_id / "artifacts" / RUN_CHECKPOINTS
            group.append(Deletion("MLflow's copy of them", copy, copy.files()))
        groups.append(group)
    return groups


def _runs_of(trial: str, found: list[RunRecords]) -> dict[str, list[str]]:
    """Returns the ids of a trial's MLflow runs, each with the registered models that it has."""
    return {
        run.info.run_id: records.registered({run.info.run_id})
        for records in found
        for run in records.runs
        if os.path.basename(run.data.tags.get("folder", "")) == trial
    }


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
