"""Opens whatever a user may give as a model. A pretrained one becomes a checkpoint in memory."""

import os

from raytrain_ocr.checkpoint import MANIFEST, Checkpoint
from raytrain_ocr.location import Location
from raytrain_ocr.pretrained import hub, ppocr, trocr


def open_model(place: str | os.PathLike[str]) -> Checkpoint:
    """Opens a model by its name, its repository on the hub, or its file or folder.

    Args:
        place: `ppocrv6-small` or another key of `hub.NAMED`; `hf://ORG/NAME`; the ONNX file of a
            PP-OCR recogniser, or its folder; the folder of a TrOCR; or anything that
            `Checkpoint.find` takes.

    Raises:
        InputError: The model cannot be fetched, or is of an unsupported kind.
    """
    if repository := hub.Repository.named(os.fspath(place)):
        return _open_repository(repository)
    found = Location.of(place)
    if not found.is_folder():
        return ppocr.load(found) if found.name.lower().endswith(".onnx") else Checkpoint.find(place)
    if not any((found / name).exists() for name in (MANIFEST, "checkpoints", "search")):
        if file := ppocr.file_in(found):
            return ppocr.load(file)
        if trocr.is_config(found / trocr.CONFIG) and not found.remote:
            return trocr.load(found.uri, found)
    return Checkpoint.find(place)


def _open_repository(repository: hub.Repository) -> Checkpoint:
    # What is in the cache decides first, so that a model that has been fetched needs no network.
    for get in (repository.cached, repository.fetch):
        if (file := get(ppocr.GRAPH)) and repository.fetch(ppocr.SETTINGS):
            repository.verify(file)
            return ppocr.load(file, repository.location)
        if (config := get(trocr.CONFIG)) and trocr.is_config(config):
            return trocr.load(repository.name, repository.location, repository.revision)
    raise repository.unusable()
