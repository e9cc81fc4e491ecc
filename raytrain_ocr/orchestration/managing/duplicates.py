"""Finds checkpoint files that one disk holds twice, after a copy or from an earlier release."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from raytrain_ocr.checkpoint import BASES, MANIFEST, TENSOR_FILES, WEIGHTS
from raytrain_ocr.hard_links import is_duplicate, link
from raytrain_ocr.location import Location
from raytrain_ocr.orchestration.managing.deletions import Deletion, Plan, by_path
from raytrain_ocr.orchestration.managing.folders import RunFolder
from raytrain_ocr.orchestration.managing.listing import DAMAGE
from raytrain_ocr.orchestration.tracking.mlflow_client import (
    ARTIFACTS,
    MODEL_CHECKPOINT,
    RUN_CHECKPOINTS,
)

log = logging.getLogger(__name__)


def plan_for_duplicates(plan: Plan, storage: Location, runs: list[RunFolder]) -> None:
    """Adds a step that replaces each duplicate with a hard link. `runs` must not be running."""
    going = {path for deletion in plan.deletions for path in deletion.files}
    originals: dict[object, Path] = {}
    pairs, files = [], {}
    for folder in _checkpoints(storage, runs):
        stats = by_path(Location.of(folder), Location.of(folder).files())
        with suppress(*DAMAGE):
            checksums = json.loads((folder / MANIFEST).read_bytes())["checksums"]
            for file in (folder / name for name in TENSOR_FILES if name in checksums):
                if str(file) in going or str(file) not in stats or file.is_symlink():
                    continue
                # Different checkpoints share nothing, so that one damaged file cannot harm both.
                key = (checksums[WEIGHTS], file.name, checksums[file.name], file.stat().st_dev)
                if is_duplicate(original := originals.setdefault(key, file), file):
                    pairs.append((original, file))
                    files[str(file)] = stats[str(file)]
    if pairs:
        what = "duplicates of checkpoints, which become hard links"
        plan.deletions.append(Deletion(what, str(storage.local), files, partial(_link_all, pairs)))


def _checkpoints(storage: Location, runs: list[RunFolder]) -> Iterator[Path]:
    yield from sorted((storage.local / BASES).glob("*"))
    for run in runs:
        trial = "trial-*/" if run.is_search else ""
        yield from sorted(run.folder.local.glob(f"{trial}checkpoints/step-*"))
    yield from sorted((storage.local / ARTIFACTS).glob(f"*/artifacts/{RUN_CHECKPOINTS}/step-*"))
    yield from sorted((storage.local / ARTIFACTS).glob(f"models/*/artifacts/{MODEL_CHECKPOINT}"))


def _link_all(pairs: list[tuple[Path, Path]]) -> None:
    if failed := [copy for original, copy in pairs if not link(original, copy)]:
        log.warning(f"{len(failed):,} duplicate(s) could not be linked, such as {failed[0]}.")
