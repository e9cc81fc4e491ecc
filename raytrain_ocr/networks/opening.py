"""Opens whatever a user may give as a model. A pretrained one becomes a checkpoint in memory."""

import os
import re

from raytrain_ocr.config import PretrainedConfig
from raytrain_ocr.config.registry import families, presets
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.hub import Repository
from raytrain_ocr.files.location import Location
from raytrain_ocr.networks.ctc.converted import Converted
from raytrain_ocr.runs.checkpoint import MANIFEST, WINNER, Checkpoint

_IN_OUR_FOLDERS = (MANIFEST, WINNER, "checkpoints", "search")


def open_model(place: str | os.PathLike[str]) -> Checkpoint:
    """Opens a model by its name, its repository on the hub, or its file or folder.

    Args:
        place: The short name of a published model; `hf://ORG/NAME`; a file or folder that a
            pretrained family can load; or anything that `Checkpoint.find` takes.

    Raises:
        InputError: The model cannot be fetched, or is of an unsupported kind.
    """
    model = open_unchecked(place)
    return model.checked_in_pytorch() if isinstance(model, Converted) else model


def open_unchecked(place: str | os.PathLike[str]) -> Checkpoint:
    """Works like `open_model`, but leaves it to the caller to check a `Converted`."""
    if repository := find_repository(os.fspath(place)):
        return _open_repository(repository)
    if found := _locate(Location.of(place)):
        return found[0].load(found[1])
    return Checkpoint.find(place)


def locate_pretrained(place: str | os.PathLike[str]) -> Repository | Location | None:
    """Returns the repository, file or folder of the pretrained model that `place` means, if any."""
    if repository := find_repository(os.fspath(place)):
        return repository
    found = _locate(Location.of(place))
    return found[1] if found else None


def find_repository(place: str) -> Repository | None:
    """Returns the repository with this address or short name. A path of that name goes first."""
    if repository := Repository.at(place):
        return repository
    if os.path.exists(place) or not re.fullmatch(r"[\w-]+", place):
        return None
    published = {_spelling(str(r)): r for family in _pretrained() for r in family.PUBLISHED}
    if repository := published.get(_spelling(place)):
        return repository
    for name in filter(_spelling(place).startswith, map(_spelling, presets())):
        if alike := [str(r) for spelled, r in published.items() if spelled.startswith(name)]:
            raise InputError(
                f"{place} is not a folder, and not one of {', '.join(alike)}. Give any other "
                "pretrained model as hf://ORG/NAME, or as its file or folder."
            )
    return None


def _spelling(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


def _pretrained() -> list[type[PretrainedConfig]]:
    return [family for family in families() if issubclass(family, PretrainedConfig)]


def _locate(place: Location) -> tuple[type[PretrainedConfig], Location] | None:
    if place.is_folder() and any((place / name).exists() for name in _IN_OUR_FOLDERS):
        return None
    return next(((f, found) for f in _pretrained() if (found := f.locate(place))), None)


def _open_repository(repository: Repository) -> Checkpoint:
    # What is in the cache decides first, so that a model that has been fetched needs no network.
    for get in (repository.cached, repository.fetch):
        for family in _pretrained():
            if model := family.load_repository(repository, get):
                return model
    if repository.short_name:
        raise repository.cannot_fetch("the hub does not have it")
    raise InputError(f"{repository} is not {', nor '.join(f.FILES for f in _pretrained())}.")
