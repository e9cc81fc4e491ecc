"""Converts the ONNX file of a PP-OCR recogniser into a checkpoint, without PyTorch."""

import zlib
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from raytrain_ocr.config import build_config
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.interop.paddle_files import GRAPH
from raytrain_ocr.models.ppocr.definition import CLASSIFIER, ENCODER_WEIGHT, Graph
from raytrain_ocr.models.ppocr.dictionary import find_tokens
from raytrain_ocr.models.ppocr.family import V6_WIDTHS, WIDTHS, PpocrConfig
from raytrain_ocr.models.ppocr.scripts import RIGHT_TO_LEFT, main_script
from raytrain_ocr.networks.ctc.converted import Converted, Probe
from raytrain_ocr.networks.refusal import UnsupportedGraph, running
from raytrain_ocr.runs.checkpoint import WEIGHTS, Arrays, Progress
from raytrain_ocr.runtime.onnx_session import EXPORT_METADATA, open_session

if TYPE_CHECKING:
    from raytrain_ocr.models.ppocr.conversion import Conversion

PADDLE2ONNX = "paddle2onnx (in a separate virtual environment, because it downgrades onnx)"
HEIGHT = 48  # That of v3 to v6. Some of their files leave it open.
SMALLEST_BIAS_SCALE = 0.1  # A bias of 0 must be able to move too.


class PretrainedPpocr(Converted):
    def probabilities_graph(self) -> bytes:
        from raytrain_ocr.models.ppocr.graph import ppocr_graph

        assert isinstance(self.config.model, PpocrConfig)
        graph = ppocr_graph(self.config.model.definition, self.arrays(WEIGHTS), "probabilities")
        return bytes(graph.SerializeToString())


def file_in(folder: Location) -> Location | None:
    """Returns the recogniser's ONNX file in the folder, or None if it holds no PP-OCR model."""
    names = sorted(child.name for child in folder.children())
    if any(name.endswith((".safetensors", ".bin")) for name in names):
        return None  # Any ONNX file beside such weights is their export.
    files = [name for name in names if name.lower().endswith(".onnx")]
    for candidates in ([GRAPH] * (GRAPH in files), files, [f for f in files if "rec" in f]):
        if len(candidates) == 1:
            return folder / candidates[0]
    if files:
        raise InputError(f"{folder} holds several ONNX files. Give one: {', '.join(files[:10])}.")
    if any(name.endswith((".pdiparams", ".pdparams")) for name in names):
        raise InputError(
            f"{folder} holds a model in Paddle's own format. Convert it with {PADDLE2ONNX}, and "
            f"put the result into this folder as {GRAPH}."
        )
    return None


def load(file: Location, shown_as: Location | None = None) -> PretrainedPpocr:
    """Converts the file. `shown_as` is its name in messages."""
    # This import is here because onnx is slow to import, and other models do not need it.
    from raytrain_ocr.models.ppocr.conversion import convert, read_graph

    graph = read_graph(file)
    session = open_session(graph.SerializeToString(), file, optimize=False)
    with running(file):
        metadata = session.get_modelmeta().custom_metadata_map
        if EXPORT_METADATA in metadata:
            raise UnsupportedGraph("is an export. Give the checkpoint that it came from")
        converted = convert(graph)
        batch, _, side, width = session.get_inputs()[0].shape
        if isinstance(batch, int) or isinstance(width, int):
            raise UnsupportedGraph(
                "has a fixed batch size or width. Convert it with both left open"
            )
        height = side if isinstance(side, int) else HEIGHT
        # Two widths show that the graph takes any width.
        probes = tuple(_probe(session, height, width) for width in (64, 96))
        definition, state = _scaled(converted, height, 96 // probes[1].probabilities.shape[1])
    tokens = find_tokens(file, metadata, classes=len(converted.classifier[1]))
    # The generations before v6 have no GELU.
    is_v6 = any(operation.operator == "Gelu" for operation in converted.operations)
    sizes = [(height, width) for width in (V6_WIDTHS if is_v6 else WIDTHS)]
    image = {"sizes": sizes, "fit": "pad", "resample": "linear"}
    model = {"name": "ppocr", "image": image, "definition": definition}
    if main_script(tokens) in RIGHT_TO_LEFT:
        model |= {"direction": "rtl", "bidi": "by_line"}
    config = build_config({"model": model})
    vocab, weights = config.model.vocabulary(tokens), safetensors.numpy.save(state)
    files = {WEIGHTS: zlib.crc32(weights)}, {WEIGHTS: weights}
    return PretrainedPpocr(shown_as or file, config, vocab, Progress(), *files, probes)


def _scaled(converted: "Conversion", height: int, stride: int) -> tuple[str, Arrays]:
    """Returns `model.definition`, and the weights as a checkpoint holds them."""
    weights = converted.weights
    scales = [
        max(float(np.sqrt(np.mean(w**2))), SMALLEST_BIAS_SCALE if w.ndim == 1 else 1e-6)
        for w in weights
    ]
    graph = Graph(
        weights=[list(weight.shape) for weight in weights],
        scales=scales,
        operations=converted.operations,
        height=height,
        dim=converted.classifier[0].shape[1],
        stride=stride,
    )
    names = [*map(ENCODER_WEIGHT.format, range(len(weights))), *CLASSIFIER]
    arrays = [*map(np.divide, weights, scales), *converted.classifier]
    state = {n: np.ascontiguousarray(a, np.float32) for n, a in zip(names, arrays, strict=True)}
    return graph.model_dump_json(), state


def _probe(session: Any, height: int, width: int) -> Probe:
    """Runs two images of coarse noise, in which a recogniser sees many doubtful characters."""
    noise = np.random.default_rng(0).integers(0, 256, (2, height, width, 3), np.uint8)
    pixels = noise.repeat(4, 1).repeat(4, 2)[:, :height, :width].copy()
    bgr = (pixels[..., ::-1].transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)
    return Probe(pixels, session.run(None, {session.get_inputs()[0].name: bgr})[0])
