"""Quantises an exported graph to 8 bits with ONNX Runtime, and measures what that costs."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

from raytrain_ocr.config import CtcConfig, ImageConfig, RecognizerConfig
from raytrain_ocr.data.images import decode
from raytrain_ocr.data.loading.canvas import assign_buckets, place
from raytrain_ocr.errors import RunError
from raytrain_ocr.exporting.measuring import Candidate, measure
from raytrain_ocr.exporting.validation_lines import LabelledLine
from raytrain_ocr.text.vocab import Vocabulary

log = logging.getLogger(__name__)

MOST_RANGE_LINES, FEWEST_RANGE_LINES = 48, 8
FEW_LINES = 100
LEAST_SPEEDUP = 1.05  # A smaller gain cannot be told from noise.
# With `reduce_range`, weights have 7 bits. Otherwise their products overflow on an x86 CPU without
# VNNI, and a file that scored well here would fail there.
_WEIGHTS: dict[str, Any] = {
    "weight_type": quantization.QuantType.QInt8,
    "per_channel": True,
    "reduce_range": True,
}


def quantize(
    network: bytes,
    package: Callable[[bytes], Candidate],
    config: RecognizerConfig,
    vocab: Vocabulary,
    lines: list[LabelledLine],
    max_loss: float,
) -> tuple[Candidate, dict[str, Any]]:
    """Returns the fastest quantised file that is accurate enough, and a report on it.

    Args:
        network: The export, in this package's own format.
        package: Converts such bytes to the format that was asked for.
        config: The model's section of the config.
        vocab: Its dictionary.
        lines: The validation data.
        max_loss: By how much the accuracy may fall, and the CER may rise.

    Raises:
        RunError: If every method loses more.
    """
    networks = {"dynamic": _dynamic(network)}
    if isinstance(config, CtcConfig):  # Ranges cannot be collected inside a decoder's Loop.
        aside = min(len(lines) // 4, MOST_RANGE_LINES)
        ranges, lines = (
            (lines[:aside], lines[aside:]) if aside >= FEWEST_RANGE_LINES else (lines, lines)
        )
        networks = {"static": _static(network, ranges, config.image)} | networks
    if len(lines) < FEW_LINES:
        log.warning(f"{len(lines)} lines show only roughly what int8 costs. Give more with --data.")

    log.info(f"Scoring {len(lines):,} lines before and after quantisation.")
    rejected: list[dict[str, Any]] = []
    for method, quantized in networks.items():
        original, candidate = package(network), package(quantized)
        measure([original, candidate], lines, vocab)
        before, after = original.scores(), candidate.scores()
        speedup = after["lines_per_cpu_second"] / before["lines_per_cpu_second"]
        trial = {"method": method, "before": before, "after": after, "speedup": speedup}
        loss = max(before["accuracy"] - after["accuracy"], after["cer"] - before["cer"])
        if round(loss, 9) <= max_loss:
            if speedup < LEAST_SPEEDUP:
                log.warning("On this machine, int8 is not clearly faster.")
            return candidate, trial | {"rejected": rejected}
        log.warning(
            f"With {method} int8, the accuracy goes from {before['accuracy']:.2%} to "
            f"{after['accuracy']:.2%} and the CER from {before['cer']:.2%} to {after['cer']:.2%}, "
            f"at {speedup:.2f} times the speed. That loses more than --max-loss {max_loss:g}."
        )
        rejected.append(trial)
    raise RunError(
        "int8 loses too much, so nothing was written. Leave out --int8, or raise --max-loss."
    )


def _dynamic(network: bytes) -> bytes:
    """Quantises the linear layers. The range of each input is found when it is used.

    Convolutions are left out, because they are two to four times slower this way.
    """
    model, options = onnx.load_from_string(network), {"EnableSubgraph": True}
    with _scratch_file() as file:
        quantization.quantize_dynamic(model, file, ["MatMul"], extra_options=options, **_WEIGHTS)
        return file.read_bytes()


def _static(network: bytes, lines: list[LabelledLine], image: ImageConfig) -> bytes:
    """Quantises the convolutions and the linear layers, for the ranges that these lines reach."""
    model = onnx.load_from_string(network)
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    # Depthwise convolutions and the first one have few inputs. They gain little, and lose much.
    layers = [
        node.name
        for node in model.graph.node
        if node.op_type in ("Conv", "MatMul")
        and (shape := shapes.get(node.input[1]))
        and (node.op_type == "MatMul" or shape[1] > 3)
    ]
    options = {
        "CalibMovingAverage": True,  # One unusual line must not make every step coarse.
        "OpTypesToExcludeOutputQuantization": ["MatMul"],  # This includes the logits.
    }
    with _scratch_file() as file:
        quantization.quantize_static(
            model,
            file,
            _Inputs(lines, image),
            nodes_to_quantize=layers,
            op_types_to_quantize=["Conv", "MatMul"],
            activation_type=quantization.QuantType.QUInt8,
            extra_options=options,
            **_WEIGHTS,
        )
        return file.read_bytes()


class _Inputs(quantization.CalibrationDataReader):
    def __init__(self, lines: list[LabelledLine], image: ImageConfig) -> None:
        self._lines, self._image = iter(lines), image

    def get_next(self) -> dict[str, np.ndarray] | None:
        if not (line := next(self._lines, None)):
            return None
        image, pixels = self._image, decode(line.image, self._image.channels)
        (bucket,) = assign_buckets(pixels.shape[:1], pixels.shape[1:2], image)
        canvas, extent = place(pixels, image.sizes[bucket], image)
        return {"pixels": canvas[None], "extents": np.array([extent], np.int64)}


@contextmanager
def _scratch_file() -> Iterator[Path]:
    """Yields a path for the quantiser, and silences its advice, which is for programmers."""
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            yield Path(folder, "model.onnx")
    finally:
        logging.disable(logging.NOTSET)
