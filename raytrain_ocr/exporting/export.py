"""Exports a checkpoint as one ONNX file, after checking that both give the same results."""

import base64
import json
import logging
import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NotRequired, TypedDict, cast

import onnx
import safetensors.numpy

from raytrain_ocr.config import Config, CtcConfig
from raytrain_ocr.config.loading import Overrides, as_strings
from raytrain_ocr.data.memory import Data
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.decoding.calibration import MIN_LINES, Calibration
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.errors import InputError, missing_package
from raytrain_ocr.exporting.checking import check_network
from raytrain_ocr.exporting.measuring import Candidate, measure, own_format
from raytrain_ocr.exporting.paddleocr.companions import companions
from raytrain_ocr.exporting.validation_lines import given_lines, own_lines
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import FileKind, check_file
from raytrain_ocr.inference.exported_engine import (
    FORMAT_VERSION,
    SUFFIX,
    ExportedEngine,
    read_export,
)
from raytrain_ocr.inference.torch_engine import TorchEngine
from raytrain_ocr.networks.ctc.recognizer import CtcRecognizer
from raytrain_ocr.networks.opening import open_model
from raytrain_ocr.networks.recognizer import Recognizer
from raytrain_ocr.runs.checkpoint import Checkpoint
from raytrain_ocr.runtime.onnx_session import EXPORT_METADATA

log = logging.getLogger(__name__)

FORMATS = ("raytrain", "paddleocr")
MAX_LOSS = 0.01
EXPORT = FileKind("export", (SUFFIX,), lambda content: EXPORT_METADATA.encode() in content)


class Export(TypedDict):
    """The result of `export`."""

    file: str
    format: str
    checkpoint: str
    bytes: int
    checked_shapes: list[list[int]]  # The batches on which the graph was compared.
    largest_difference: float
    calibration: NotRequired[str]  # fitted, kept, outdated or none. PaddleOCR's format has none.
    validation: NotRequired[dict[str, float]]  # The scores on `data`.
    int8: NotRequired[dict[str, Any]]  # The method, and the scores before and after it.
    dictionary: NotRequired[str]  # These two files go beside one in PaddleOCR's format.
    settings: NotRequired[str]


def export(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    overrides: Overrides = (),
    replace: bool = False,
    *,
    format: str = "raytrain",
    int8: bool = False,
    data: Data | None = None,
    max_loss: float = MAX_LOSS,
    fingerprints: bool = True,
) -> Export:
    """Writes a checkpoint as an ONNX file, with its dictionary, preprocessing and language model.

    Args:
        checkpoint: A checkpoint's folder, a run's folder or a pretrained model.
        out: The file to write. Its name must end in `.onnx`.
        overrides: `key=value` strings, as for `Reader`.
        replace: Whether an earlier export at `out` may be replaced.
        format: `raytrain` for `Reader`, or `paddleocr` for RapidOCR and PaddleOCR.
        int8: Whether to quantise the network.
        data: Labelled lines, in files or in memory, on which the file is scored and calibrated.
            With `int8`, the default is the run's validation data.
        max_loss: By how much `int8` may lower the accuracy or raise the CER.
        fingerprints: Whether the file holds hashes of the training images, so that `eval` can
            warn of them. PaddleOCR's format never does.

    Returns:
        What was written, and what was measured of it.

    Raises:
        InputError: If `out` may not be written, or the checkpoint cannot be exported.
        RunError: If the graph differs from the checkpoint, or `int8` loses too much. Nothing is
            written then.
    """
    if format not in FORMATS:
        raise InputError(f"There is no format {format}. Use {' or '.join(FORMATS)}.")
    if not 0 <= max_loss <= 1:
        raise InputError(f"--max-loss cannot be {max_loss:g}. For one point, give 0.01.")
    file, for_paddleocr = Location.of(out), format == "paddleocr"
    check_file(file, EXPORT)
    if file.exists() and not replace:
        raise InputError(f"{file} exists already. Give a new name, or --replace.")
    if not find_spec("onnxscript"):
        raise InputError(f"Exporting {missing_package('onnxscript')}")
    # These imports are here because they need the optional onnx extra.
    from raytrain_ocr.exporting.int8 import quantize
    from raytrain_ocr.exporting.paddleocr.packaging import PaddleocrPackager

    if read_export(checkpoint):
        raise InputError(
            f"{checkpoint} is exported already. Give the checkpoint that it came from."
        )
    saved, overrides = open_model(checkpoint), [*as_strings(overrides), "cluster.device=cpu"]
    engine = TorchEngine(saved, overrides)
    model, language = _exportable(engine, for_paddleocr), _language_of(engine)
    beside = companions(file, model.vocab) if for_paddleocr else {}
    if data is not None:
        lines = given_lines(data, engine.config, engine.seen)
    else:
        lines = own_lines(saved, overrides) if int8 else []

    log.info(f"Tracing {model.config.name}.")
    seen = engine.seen if fingerprints else SeenImages()
    network = to_onnx(model, language, engine.calibration, seen)
    report = check_network(model, ExportedEngine(network, file))
    package: Callable[[bytes], Candidate] = partial(own_format, file=file)
    if for_paddleocr:
        package = PaddleocrPackager(engine, language, file)
        package.check(network)

    if int8:
        chosen, report["int8"] = quantize(
            network, package, model.config, model.vocab, lines, max_loss
        )
    else:
        measure([chosen := package(network)], lines, model.vocab)
    if lines:
        report["validation"] = chosen.scores()
    content = chosen.content
    if not for_paddleocr:
        content, report["calibration"] = _calibrate(chosen, saved, engine.config)

    # The graph comes last, so that the same command can finish what a killed one has begun.
    for key, (companion, text) in beside.items():
        companion.write(text)
        report[key] = str(companion)
    file.write(content)
    written = {"file": str(file), "format": format, "checkpoint": engine.name}
    return cast(Export, written | {"bytes": len(content)} | report)


def to_onnx(
    model: Recognizer, language: LanguageModel, calibration: Calibration, seen: SeenImages
) -> bytes:
    """Traces the model, and returns the bytes of the ONNX file."""
    graph, config = model.onnx_graph(), model.config
    # A plugin's own settings are left out, so that the file opens whatever becomes of the plugin.
    shared = {*CtcConfig.model_fields, "plugin"} if config.plugin else None
    metadata = {
        "format_version": FORMAT_VERSION,
        "tokens": model.vocab.tokens,
        "model": config.model_dump(mode="json", include=shared),
        "language": base64.b64encode(safetensors.numpy.save(language.arrays())).decode(),
        "calibration": calibration.weights,
        "trained_on": seen.as_text(),
    }
    graph.metadata_props.add(key=EXPORT_METADATA, value=json.dumps(metadata))
    return bytes(graph.SerializeToString())


def _exportable(engine: TorchEngine, for_paddleocr: bool) -> Recognizer:
    model, name = engine.model, engine.name
    if for_paddleocr and not isinstance(model, CtcRecognizer):
        raise InputError(
            f"{name} is a {model.config.name} model, and PaddleOCR's format holds only models that "
            "use CTC. Leave out --format."
        )
    if not all(weight.isfinite().all() for weight in model.state_dict().values()):
        raise InputError(f"{name} has weights that are not finite. Export an earlier one.")
    return model


def _language_of(engine: TorchEngine) -> LanguageModel:
    """Returns the language model with the overrides applied, and without private text."""
    own = engine.language
    if (language := own.for_export(engine.vocab)) is not own:
        log.warning(
            f"{engine.name} is from an earlier release, whose n-grams hold numbers and codes from "
            "the labels. The export leaves those out, so a few lines may be predicted differently."
        )
    return language


def _calibrate(chosen: Candidate, saved: Checkpoint, config: Config) -> tuple[bytes, str]:
    """Fits the calibration anew if enough lines were scored. Returns the file and its state."""
    if weights := chosen.fit_calibration().weights:
        graph = onnx.load_from_string(chosen.content)
        entry = next(entry for entry in graph.metadata_props if entry.key == EXPORT_METADATA)
        entry.value = json.dumps(json.loads(entry.value) | {"calibration": weights})
        return graph.SerializeToString(), "fitted"
    fix = f"Give at least {MIN_LINES} labelled lines with --data."
    if not Calibration.from_checkpoint(saved).weights:
        log.warning(f"The confidence of this export is not calibrated. {fix}")
        return chosen.content, "none"
    if config.model != saved.config.model or config.data.corpus or config.data.lexicon:
        log.warning(f"The confidence was calibrated without these overrides. {fix}")
        return chosen.content, "outdated"
    return chosen.content, "kept"
