"""Opens whatever a user may give as a model. A pretrained one becomes a checkpoint in memory."""

import os

from raytrain_ocr.checkpoint import MANIFEST, WINNER, Checkpoint
from raytrain_ocr.location import Location
from raytrain_ocr.pretrained import ppocr, trocr
from raytrain_ocr.pretrained.hub import Repository

_IN_OUR_FOLDERS = (MANIFEST, WINNER, "checkpoints", "search")


def open_model(place: str | os.PathLike[str]) -> Checkpoint:
    """Opens a model by its name, its repository on the hub, or its file or folder.

    Args:
        place: `ppocrv6-small` or another key of `hub.NAMED`; `hf://ORG/NAME`; the ONNX file of a
            PP-OCR recogniser, or its folder; the folder of a TrOCR; or anything that
            `Checkpoint.find` takes.

    Raises:
        InputError: The model cannot be fetched, or is of an unsupported kind.
    """
    model = open_unchecked(place)
    return model.checked_in_pytorch() if isinstance(model, ppocr.PretrainedPpocr) else model


def open_unchecked(place: str | os.PathLike[str]) -> Checkpoint:
    """Works like `open_model`, but leaves it to the caller to check a `PretrainedPpocr`."""
    found = locate_pretrained(place)
    if found is None:
        return Checkpoint.find(place)
    if isinstance(found, Repository):
        return _open_repository(found)
    return trocr.load(found.uri, found) if found.is_folder() else ppocr.load(found)


def locate_pretrained(place: str | os.PathLike[str]) -> Repository | Location | None:
    """Returns the repository, the ONNX file or the TrOCR folder that `place` means, if any."""
    if repository := Repository.named(os.fspath(place)):
        return repository
    found = Location.of(place)
    if not found.is_folder():
        return found if found.name.lower().endswith(".onnx") else None
    if any((found / name).exists() for name in _IN_OUR_FOLDERS):
        return None
    is_trocr = not found.remote and trocr.is_config(found / trocr.CONFIG)
    return found if is_trocr else ppocr.file_in(found)


def _open_repository(repository: Repository) -> Checkpoint:
    # What is in the cache decides first, so that a model that has been fetched needs no network.
    for get in (repository.cached, repository.fetch):
        if (file := get(ppocr.GRAPH)) and repository.fetch(ppocr.SETTINGS):
            repository.verify(file)
            return ppocr.load(file, repository.location)
        if (config := get(trocr.CONFIG)) and trocr.is_config(config):
            return trocr.load(repository.name, repository.location, repository.revision)
    raise repository.unusable()
