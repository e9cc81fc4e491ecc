"""Chooses the engine for a model. PyTorch is imported only if that engine needs it."""

import os
from collections.abc import Iterable

from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.inference.onnx.exported import ExportedEngine, read_export
from raytrain_ocr.location import Location


def open_engine(place: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Engine:
    """Takes the arguments of `Reader`."""
    if content := read_export(place):
        return ExportedEngine(content, Location.of(place), overrides)
    from raytrain_ocr.inference.torch_engine import TorchEngine
    from raytrain_ocr.pretrained import open_model

    return TorchEngine(open_model(place), overrides)
