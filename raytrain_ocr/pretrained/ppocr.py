"""Converts the ONNX file of a PP-OCR recogniser into a checkpoint, and checks the result."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from raytrain_ocr.checkpoint import WEIGHTS, Checkpoint, Progress
from raytrain_ocr.config import PpocrConfig, build_config
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.errors import InputError, first_line
from raytrain_ocr.location import Location
from raytrain_ocr.models.ppocr.model import Ppocr
from raytrain_ocr.models.ppocr.network import Graph
from raytrain_ocr.onnx_session import EXPORT_METADATA, open_session
from raytrain_ocr.pretrained.dictionary import find_tokens

if TYPE_CHECKING:
    from raytrain_ocr.pretrained.onnx_graph import Converted

GRAPH, SETTINGS = "inference.onnx", "inference.yml"  # The files of a repository on the hub.
HEIGHT = 48  # That of v3 to v6. Some of their files leave it open.
# PP-OCR is trained on lines that are padded to 320 pixels, and is less accurate with less padding.
WIDTHS = (320, 384, 448, 544, 640, 768, 928, 1120, 1344, 1600, 1920, 2560, 3200)
TOLERANCE = 2e-3  # The largest allowed difference from ONNX Runtime in a frame's probabilities.
SMALLEST_BIAS_SCALE = 0.1  # A bias of 0 must be able to move too.


def file_in(folder: Location) -> Location | None:
    """Returns the recogniser's ONNX file in the folder, or None if it holds no PP-OCR model."""
    names = sorted(child.name for child in folder.children())
    files = [name for name in names if name.lower().endswith(".onnx")]
    for candidates in ([GRAPH] * (GRAPH in files), files, [f for f in files if "rec" in f]):
        if len(candidates) == 1:
            return folder / candidates[0]
    if files:
        raise InputError(f"{folder} holds several ONNX files. Give one: {', '.join(files[:10])}.")
    if any(name.endswith((".pdiparams", ".pdparams")) for name in names):
        raise InputError(
            f"{folder} holds a model in Paddle's own format. Convert it with paddle2onnx, and put "
            f"the result into this folder as {GRAPH}."
        )
    return None


def load(file: Location, shown_as: Location | None = None) -> Checkpoint:
    """Returns the model as a checkpoint in memory. `shown_as` is its name in messages."""
    # This import is here because onnx is slow to import, and other models do not need it.
    from raytrain_ocr.pretrained.onnx_graph import UnsupportedGraph, convert, read_graph

    graph = read_graph(file)
    session = open_session(graph.SerializeToString(), file, optimize=False)
    metadata = session.get_modelmeta().custom_metadata_map
    if EXPORT_METADATA in metadata:
        raise InputError(f"{file} is an export. Give the checkpoint that it came from.")
    try:
        converted = convert(graph)
    except UnsupportedGraph as error:
        raise InputError(f"{file} {error}.") from None
    batch, _, side, width = session.get_inputs()[0].shape
    if isinstance(batch, int) or isinstance(width, int):
        raise InputError(f"{file} has a fixed batch size or width. Convert it with both left open.")

    tokens = find_tokens(file, metadata, classes=len(converted.classifier[1]))
    height = side if isinstance(side, int) else HEIGHT
    # Two widths show that the graph takes any width.
    probes = [_probe(height, width) for width in (64, 96)]
    try:
        expected = [session.run(None, {session.get_inputs()[0].name: _input(p)})[0] for p in probes]
        model = _build(converted, tokens, height, stride=96 // expected[1].shape[1])
        with torch.no_grad():
            actual = [model.infer(probe)[0].softmax(2).numpy() for probe in probes]
        difference = np.max([np.abs(a - e).max() for a, e in zip(actual, expected, strict=True)])
    except Exception as error:  # Such as an unknown attribute of an operator.
        raise InputError(f"{file} cannot be run as a PP-OCR model: {first_line(error)}") from None
    if not difference <= TOLERANCE:
        raise InputError(
            f"{file} is not supported: once converted, its outputs differ from ONNX Runtime's by "
            f"{difference:.2g}."
        )
    config = build_config({"model": model.config.model_dump()})
    tensors = {WEIGHTS: model.state_dict()}
    return Checkpoint.in_memory(shown_as or file, config, model.vocab, Progress(), tensors)


def _build(converted: "Converted", tokens: list[str], height: int, stride: int) -> Ppocr:
    weights, (rows, bias) = converted.weights, converted.classifier
    scales = [
        max(float(np.sqrt(np.mean(w**2))), SMALLEST_BIAS_SCALE if w.ndim == 1 else 1e-6)
        for w in weights
    ]
    graph = Graph(
        weights=[list(weight.shape) for weight in weights],
        scales=scales,
        operations=converted.operations,
        height=height,
        dim=rows.shape[1],
        stride=stride,
    )
    image: Any = {"sizes": [(height, w) for w in WIDTHS], "fit": "pad", "resample": "linear"}
    config = PpocrConfig(name="ppocr", image=image, definition=graph.model_dump_json())
    model = Ppocr(config, config.vocabulary(tokens)).eval()
    values = [*map(np.divide, weights, scales), rows, bias]
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, values), strict=True)))
    return model


def _probe(height: int, width: int) -> Images:
    """Returns two images of coarse noise, in which a recogniser sees many doubtful characters."""
    noise = np.random.default_rng(0).integers(0, 256, (2, height, width, 3), np.uint8)
    pixels = noise.repeat(4, 1).repeat(4, 2)[:, :height, :width]
    return Images(torch.tensor(pixels), torch.tensor([(height, width)] * 2))


def _input(images: Images) -> np.ndarray:
    """Returns what the ONNX graph takes: BGR from -1 to 1, (batch, 3, height, width)."""
    return (images.pixels.numpy()[..., ::-1].transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)
