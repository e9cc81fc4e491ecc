"""Finds what needs the files of a storage: the configs of runs, links, and registered models."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import NamedTuple
from urllib.parse import unquote

from raytrain_ocr.config.loading import SPACE
from raytrain_ocr.files.location import S3, Location
from raytrain_ocr.orchestration.managing.deletions import Deletion
from raytrain_ocr.orchestration.managing.folders import RunFolder, run_folders
from raytrain_ocr.orchestration.managing.history import latest_start
from raytrain_ocr.runs import identity
from raytrain_ocr.runs.checkpoint import saved_steps
from raytrain_ocr.runs.lock import is_in_use
from raytrain_ocr.runs.run_ids import indexed_folder

_MODEL_KEYS = ("train.init_from", "train.teacher")


class Need(NamedTuple):
    """A place that something names."""

    place: Location
    reason: str
    run: RunFolder | None = None  # The run that names it.
    is_base: bool = False  # Such a model is read only until the run has weights of its own.

    def is_past(self) -> bool:
        if not (self.run and self.is_base) or self.run.is_search or is_in_use(self.run.folder):
            return False
        return any(saved_steps(self.run.folder))


class Dependants:
    """The runs of a storage, and every place that they need.

    Attributes:
        latest: The newest start of each run and search.
    """

    def __init__(self, storage: Location) -> None:
        self._storage, runs = storage, run_folders(storage)
        starts = storage.map(lambda run: latest_start(run.folder), runs)
        self.latest = dict(zip(runs, starts, strict=True))
        # A folder that was renamed is still known by the name in its config.
        self._tops = {start.config.get("name"): run.top.name for run, start in self.latest.items()}
        self._tops |= {top.name: top.name for top in storage.folders()}
        self._needs: list[Need] = []
        for run, start in self.latest.items():
            for key, value in (start.config | start.config.get(SPACE, {})).items():
                if (is_model := key in _MODEL_KEYS) or key.startswith("data."):
                    for text in _texts(value):
                        reason = f"{run.name} has it in {key}"
                        places = self._places(text, is_model)
                        self._needs += [Need(place, reason, run, is_model) for place in places]
            for name in () if storage.remote else run.files():
                self._add_link(run.folder / name, run)
        for child in () if storage.remote else storage.children():
            self._add_link(child, None)

    def add(self, model: str, reason: str, run: RunFolder | None = None) -> None:
        """Adds a need for the model at this address."""
        self._needs += [Need(place, reason, run) for place in self._places(model, is_model=True)]

    def on(self, deletion: Deletion) -> list[Need]:
        """Returns the needs that lead to any file of the deletion."""
        folder = deletion.folder.real
        # The folder that holds a search may stand for that search.
        root = f"{folder.parent if folder.name == identity.SEARCH else folder}/"
        files = [f"{folder}/{name}/" for name in deletion.files]
        return [
            need
            for need in self._needs
            if (place := f"{need.place}/").startswith(root)
            # A path may also lead through a file, if that is a link.
            and any(file.startswith(place) or place.startswith(file) for file in files)
        ]

    def starting(self) -> RunFolder | None:
        """Returns a run that is running and has no record yet, so that it could need any file."""
        new = (run for run in self.latest if not (run.folder / identity.FILE).exists())
        return next((run for run in new if is_in_use(run.folder)), None)

    def _add_link(self, file: Location, run: RunFolder | None) -> None:
        if os.path.islink(file.uri):
            target = os.path.join(file.parent.real.uri, os.readlink(file.uri))
            self.add(target, f"{file} is a link to it", run)

    def _places(self, address: str, is_model: bool) -> set[Location]:
        """Returns every place that an address may mean.

        The storage may have been moved or copied since it was written, and a relative path began in
        an unknown working directory. So any end of the path counts, if it fits the storage.
        """
        if address.startswith("file:"):
            address = unquote(re.sub(r"^file:(//[^/]*)?", "", address))
        path = os.path.normpath(address)
        places = [Location(address.rstrip("/")) if address.startswith(S3) else Location.of(path)]
        parts, storage = PurePath(path).parts, self._storage.real
        # A run is often named after its data, so a name alone can only mean a model.
        for index, part in enumerate(parts if is_model else parts[:-1]):
            if part in self._tops:
                places.append(storage / "/".join([self._tops[part], *parts[index + 1 :]]))
        if re.fullmatch(r"[0-9a-f]{32}", run_id := os.path.basename(path)):
            places += filter(None, [indexed_folder(storage, run_id)])
        return {*places, *(place.real for place in places)}


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Iterable):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)
