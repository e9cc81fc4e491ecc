"""Exports a checkpoint as one ONNX file, after checking that both give the same results."""

import base64
import json
import logging
import math
import os
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import safetensors.numpy
import torch
import torch.nn.functional as F

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.decoding.calibration import Calibration
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.errors import InputError, RunError, missing_package
from raytrain_ocr.inference.onnx.exported import (
    FORMAT_VERSION,
    SUFFIX,
    ExportedEngine,
    read_export,
)
from raytrain_ocr.inference.reader import Reader
from raytrain_ocr.inference.torch_engine import TorchEngine
from raytrain_ocr.location import Location
from raytrain_ocr.models.ctc.recognizer import CtcRecognizer
from raytrain_ocr.models.trocr import Trocr
from raytrain_ocr.models.vit.model import Vit
from raytrain_ocr.onnx_session import EXPORT_METADATA
from raytrain_ocr.outputs import FileKind, check_file
from raytrain_ocr.pretrained import open_model
from raytrain_ocr.vocab import BLANK

log = logging.getLogger(__name__)

# The largest allowed difference: in a frame's probabilities, or in a ViT's mean log-probability.
TOLERANCE = 2e-3
CHECKED_SIZES = 6
EXPORT = FileKind("export", (SUFFIX,), lambda content: EXPORT_METADATA.encode() in content)


def export(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    replace: bool = False,
) -> dict[str, Any]:
    """Writes a checkpoint as an ONNX file, with its dictionary, preprocessing and language model.

    Args:
        checkpoint: A checkpoint's folder or a run's folder.
        out: The file to write. Its name must end in `.onnx`.
        overrides: `key=value` strings, as for `Reader`.
        replace: Whether an earlier export at `out` may be replaced.

    Returns:
        The `file`, its size in `bytes`, the `checkpoint`, the `checked_shapes` on which the two
        were compared, and the `largest_difference` between them.

    Raises:
        InputError: If `out` may not be written, or the checkpoint cannot be exported.
        RunError: If the graph differs from the checkpoint. Nothing is written then.
    """
    file = Location.of(out)
    check_file(file, EXPORT)
    if file.exists() and not replace:
        raise InputError(f"{file} exists already. Give a new name, or --replace.")
    if not find_spec("onnxscript"):
        raise InputError(f"Exporting {missing_package('onnxscript')}")
    if read_export(checkpoint):
        raise InputError(
            f"{checkpoint} is exported already. Give the checkpoint that it came from."
        )
    engine = TorchEngine(open_model(checkpoint), [*overrides, "cluster.device=cpu"])
    reader, model = Reader(engine), engine.model
    if isinstance(model, Trocr):
        raise InputError(f"{checkpoint} is a TrOCR, which cannot be exported. Use its checkpoint.")
    assert isinstance(model, CtcRecognizer | Vit)
    if not all(weight.isfinite().all() for weight in model.state_dict().values()):
        raise InputError(f"{checkpoint} has weights that are not finite. Export an earlier one.")

    if (language := reader.language.for_export(model.vocab)) is not reader.language:
        log.warning(
            f"{checkpoint} is from an earlier release, whose n-grams hold numbers and codes from "
            "the labels. The export leaves those out, so a few lines may be predicted differently."
        )

    log.info(f"Tracing {model.config.name}.")
    content = to_onnx(model, language, reader.engine.calibration)
    exported, probes = ExportedEngine(content, file), list(_probe_images(model.image))
    largest = float(np.max([difference(model, exported, images) for images in probes]))
    if not largest <= TOLERANCE:
        raise RunError(
            f"The exported model differs from the checkpoint by {largest:.2g}, and {TOLERANCE} "
            f"is allowed, so {file} was not written."
        )
    file.write(content)
    return {
        "file": str(file),
        "checkpoint": reader.checkpoint,
        "bytes": len(content),
        "checked_shapes": [list(images.pixels.shape[:3]) for images in probes],
        "largest_difference": largest,
    }


def to_onnx(model: CtcRecognizer | Vit, language: LanguageModel, calibration: Calibration) -> bytes:
    """Traces the model, and returns the bytes of the ONNX file."""
    # These imports are here because they need the optional onnx extra.
    from raytrain_ocr.inference.onnx.graph_ctc import ctc_graph
    from raytrain_ocr.inference.onnx.graph_vit import vit_graph

    graph = vit_graph(model) if isinstance(model, Vit) else ctc_graph(model)
    metadata = {
        "format_version": FORMAT_VERSION,
        "tokens": model.vocab.tokens,
        "model": model.config.model_dump(mode="json"),
        "language": base64.b64encode(safetensors.numpy.save(language.arrays())).decode(),
        "calibration": calibration.weights,
    }
    graph.metadata_props.add(key=EXPORT_METADATA, value=json.dumps(metadata))
    return bytes(graph.SerializeToString())


@torch.no_grad()
def difference(model: CtcRecognizer | Vit, exported: ExportedEngine, images: Images) -> float:
    """Returns the largest difference between the model and its export on these images.

    It compares numbers and not texts, because rounding can change a text wherever two tokens tie.
    """
    features = model.encode(images)
    outputs = [torch.from_numpy(o) for o in exported.infer(*as_arrays(images))]
    if isinstance(model, CtcRecognizer):
        expected, (actual,) = model.classifier(features[0]), outputs
        if expected.shape != actual.shape:
            return math.inf
        return (expected.softmax(2) - actual.softmax(2)).abs().max().item()
    tokens, actual, _ = outputs
    before = F.pad(tokens, (1, 0), value=BLANK)[:, :-1]
    losses = F.cross_entropy(model.decoder(before, *features).mT, tokens, reduction="none")
    in_text = (before == BLANK).cumsum(1) == 1  # True up to and including the end token.
    return (((losses * in_text).sum(1) + actual).abs() / in_text.sum(1)).max().item()


def as_arrays(images: Images) -> tuple[np.ndarray, np.ndarray]:
    return images.pixels.numpy(), images.extents.numpy()


def _probe_images(image: ImageConfig) -> Iterator[Images]:
    """Yields batches of coarse noise, from the smallest canvas to the largest.

    The batches alternate between one image, and three images of which two have padding.
    """
    sizes, rng = sorted(image.sizes, key=math.prod), np.random.default_rng(0)
    for number, index in enumerate(np.linspace(0, len(sizes) - 1, CHECKED_SIZES).round()):
        (height, width), batch = sizes[int(index)], 3 if number % 2 else 1
        noise = rng.integers(0, 256, (batch, height, width, image.channels), np.uint8)
        pixels = noise.repeat(3, 1).repeat(3, 2)[:, :height, :width].copy()
        extents = [(height, width), (height, width // 2), (height // 2, width - 1)][:batch]
        yield Images(torch.from_numpy(pixels), torch.tensor(extents))
