"""Finds the runs that began from the checkpoints of another."""

from contextlib import suppress
from typing import Any

from raytrain_ocr.config import flatten
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration import identity
from raytrain_ocr.orchestration.managing.folders import RunFolder, map_over
from raytrain_ocr.orchestration.managing.listing import DAMAGE


def sources_of(storage: Location, runs: list[RunFolder]) -> dict[RunFolder, list[Location]]:
    """Returns the models that each run names: its base, its teacher, and the bases it searches."""
    return dict(zip(runs, map_over(storage, _sources, runs), strict=True))


def _sources(run: RunFolder) -> list[Location]:
    with suppress(*DAMAGE):
        record: Any = identity.read_record(run.folder)
        train, space = record["config"]["train"], record["config"]["tune"]["space"]
        names = [train.get("init_from"), train.get("teacher")]
        if run.is_search:
            lists = flatten(space.get("train.init_from", {})).values()
            names += [name for values in lists for name in values or ()]
        return [Location.of(name).real for name in names if name]
    return []
