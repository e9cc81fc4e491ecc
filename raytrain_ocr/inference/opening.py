"""Opens any model for prediction. PyTorch is imported only if the model's engine needs it."""

import os

from raytrain_ocr.config.loading import Overrides, as_strings, parse_overrides
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.errors import InputError
from raytrain_ocr.inference.engine import Engine, reader_config
from raytrain_ocr.inference.exported_engine import ExportedEngine, ExportFile, read_export
from raytrain_ocr.inference.gpus import wants_gpu
from raytrain_ocr.inference.onnx_engine import ConvertedEngine
from raytrain_ocr.networks.ctc.converted import Converted
from raytrain_ocr.networks.opening import open_unchecked
from raytrain_ocr.runs.checkpoint import Checkpoint
from raytrain_ocr.runtime.logged_warnings import collect_warnings

StoredModel = ExportFile | Checkpoint


def find_model(place: str | os.PathLike[str]) -> StoredModel:
    """Returns the model's files. A cluster's driver does this once for all of its workers."""
    return read_export(place) or open_unchecked(place)


def open_engine(
    model: str | os.PathLike[str] | StoredModel,
    overrides: Overrides = (),
    language: LanguageModel | None = None,
) -> Engine:
    """Takes the arguments of `Reader`. With a `language`, no corpus or lexicon is read."""
    overrides = as_strings(overrides)
    with collect_warnings() as warnings:
        engine = _start(model if isinstance(model, StoredModel) else find_model(model), overrides)
        engine.language = language or engine.language
        engine.decoder = engine.build_decoder(engine.language)
    if "model.ngram_weight" in parse_overrides(overrides) and not engine.language.ngrams:
        raise InputError(f"{engine.name} has no n-grams, so leave out model.ngram_weight.")
    engine.overrides, engine.warnings = overrides, warnings
    return engine


def _start(model: StoredModel, overrides: list[str]) -> Engine:
    if isinstance(model, ExportFile):
        return ExportedEngine(*model, overrides)
    if isinstance(model, Converted):
        if not wants_gpu(reader_config(model.config, overrides).cluster.device):
            return ConvertedEngine(model, overrides)
        model.checked_in_pytorch()
    from raytrain_ocr.inference.torch_engine import TorchEngine

    return TorchEngine(model, overrides)
