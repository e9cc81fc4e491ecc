"""Converts the ONNX file of a PP-OCR recogniser into a checkpoint, without PyTorch."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import safetensors.numpy

from raytrain_ocr.checkpoint import WEIGHTS, Arrays, Checkpoint, Progress
from raytrain_ocr.config import build_config
from raytrain_ocr.config.ppocr_graph import CLASSIFIER, ENCODER_WEIGHT, Graph
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location
from raytrain_ocr.onnx_session import EXPORT_METADATA, open_session
from raytrain_ocr.pretrained.dictionary import find_tokens
from raytrain_ocr.pretrained.refusal import UnsupportedGraph, running
from raytrain_ocr.pretrained.scripts import RIGHT_TO_LEFT, main_script

if TYPE_CHECKING:
    from raytrain_ocr.pretrained.onnx_graph import Converted

GRAPH, SETTINGS = "inference.onnx", "inference.yml"  # The files of a repository on the hub.
PADDLE2ONNX = "paddle2onnx (in a separate virtual environment, because it downgrades onnx)"
HEIGHT = 48  # That of v3 to v6. Some of their files leave it open.
# PaddleOCR pads a line to 320 pixels, and a longer line not at all.
WIDTHS = (*range(320, 640, 16), *range(640, 1280, 32), *range(1280, 3201, 64))
# PP-OCRv6 is as accurate with less padding, which is faster. PP-OCRv5 is not.
V6_WIDTHS = (*range(160, 320, 8), *WIDTHS)
# Training needs few buckets, because each has batches and a CUDA graph of its own.
TRAINING_WIDTHS = (320, 384, 448, 544, 640, 768, 928, 1120, 1344, 1600, 1920, 2560, 3200)
V6_TRAINING_WIDTHS = (160, 240, *TRAINING_WIDTHS)
TOLERANCE = 2e-3  # The largest allowed difference from ONNX Runtime in a frame's probabilities.
SMALLEST_BIAS_SCALE = 0.1  # A bias of 0 must be able to move too.


class Probe(NamedTuple):
    pixels: np.ndarray  # (batch, height, width, 3)
    probabilities: np.ndarray  # What the user's file gives for them, (batch, frames, classes).


@dataclass(frozen=True)
class PretrainedPpocr(Checkpoint):
    """A checkpoint in memory. Whatever runs it must first pass `check`."""

    probes: tuple[Probe, ...] = field(default=(), repr=False, compare=False)

    def check(self, predict: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> None:
        """Raises InputError unless `predict(pixels, extents)` gives the file's probabilities."""
        for pixels, expected in self.probes:
            extents = np.array([pixels.shape[1:3]] * len(pixels), np.int64)
            with running(self.folder):
                difference = np.abs(predict(pixels, extents) - expected).max()
            if not difference <= TOLERANCE:
                raise InputError(
                    f"{self.folder} is not supported: once converted, its outputs differ from ONNX "
                    f"Runtime's by {difference:.2g}."
                )

    def checked_in_pytorch(self) -> Self:
        import torch

        from raytrain_ocr.data.loading.batch import Images
        from raytrain_ocr.models import load_model

        with running(self.folder):
            model = load_model(self, self.config.model)

        @torch.no_grad()
        def predict(pixels: np.ndarray, extents: np.ndarray) -> np.ndarray:
            (logits,) = model.infer(Images(torch.tensor(pixels), torch.tensor(extents)))
            return logits.softmax(2).numpy()

        self.check(predict)
        return self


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
            f"{folder} holds a model in Paddle's own format. Convert it with {PADDLE2ONNX}, and "
            f"put the result into this folder as {GRAPH}."
        )
    return None


def load(file: Location, shown_as: Location | None = None) -> PretrainedPpocr:
    """Converts the file. `shown_as` is its name in messages."""
    # This import is here because onnx is slow to import, and other models do not need it.
    from raytrain_ocr.pretrained.onnx_graph import convert, read_graph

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


def for_training(image: dict[str, Any]) -> dict[str, Any]:
    """Returns a base's `model.image`. If it has the buckets of `load`, fewer replace them."""
    heights, widths = zip(*image["sizes"], strict=True)
    fewer = {WIDTHS: TRAINING_WIDTHS, V6_WIDTHS: V6_TRAINING_WIDTHS}.get(widths)
    return image | {"sizes": [(heights[0], width) for width in fewer]} if fewer else image


def _scaled(converted: "Converted", height: int, stride: int) -> tuple[str, Arrays]:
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
