"""Finds the runs that began from the checkpoints of another."""

from contextlib import suppress
from functools import partial
from typing import Any

from raytrain_ocr.config import flatten
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration import identity
from raytrain_ocr.orchestration.lock import is_in_use
from raytrain_ocr.orchestration.managing.folders import RunFolder, map_over
from raytrain_ocr.orchestration.managing.listing import DAMAGE
from raytrain_ocr.orchestration.tracking.journal import relocate


def sources_of(storage: Location, runs: list[RunFolder]) -> dict[RunFolder, list[Location]]:
    """Returns the models that each run names: its base, its teacher, and the bases it searches."""
    return dict(zip(runs, map_over(storage, partial(_sources, storage), runs), strict=True))


def is_starting(run: RunFolder) -> bool:
    """Returns whether it is running and has no record yet, so that its base could be any model."""
    return not (run.folder / identity.FILE).exists() and is_in_use(run.folder)


def _sources(storage: Location, run: RunFolder) -> list[Location]:
    with suppress(*DAMAGE):
        record: Any = identity.read_record(run.folder)
        train, space = record["config"]["train"], record["config"]["tune"]["space"]
        names = [train.get("init_from"), train.get("teacher")]
        if run.is_search:
            lists = flatten(space.get("train.init_from", {})).values()
            names += [name for values in lists for name in values or ()]
        # The storage may have moved since the record was written.
        before = record.get("storage", str(storage))
        return [Location.of(relocate(name, before, str(storage))).real for name in names if name]
    return []
