"""Chooses the engine for a model. PyTorch is imported only if that engine needs it."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.engine import Engine, reader_config
from raytrain_ocr.inference.exported_engine import ExportedEngine, read_export
from raytrain_ocr.inference.gpus import wants_gpu
from raytrain_ocr.inference.graph_engine import GraphEngine
from raytrain_ocr.networks.ctc.converted import Converted
from raytrain_ocr.networks.opening import open_unchecked
from raytrain_ocr.runs.checkpoint import Checkpoint


class ExportFile(NamedTuple):
    content: bytes
    file: Location


def open_engine(place: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Engine:
    """Takes the arguments of `Reader`."""
    return start_engine(find_model(place), overrides)


def find_model(place: str | os.PathLike[str]) -> ExportFile | Checkpoint:
    """This step is separate, because a cluster's driver does it once for all of its workers."""
    if content := read_export(place):
        return ExportFile(content, Location.of(place))
    return open_unchecked(place)


def start_engine(model: ExportFile | Checkpoint, overrides: Iterable[str] = ()) -> Engine:
    if isinstance(model, ExportFile):
        return ExportedEngine(*model, overrides)
    if isinstance(model, Converted):
        overrides = list(overrides)
        if not wants_gpu(reader_config(model.config, overrides).cluster.device):
            return GraphEngine(model, overrides)
        model.checked_in_pytorch()
    from raytrain_ocr.inference.torch_engine import TorchEngine

    return TorchEngine(model, overrides)
