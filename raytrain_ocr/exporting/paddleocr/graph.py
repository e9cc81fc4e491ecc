"""Wraps the graph of a CTC model so that it has the input and the output of a PP-OCR recogniser.

A Loop takes one line at a time, since each has its own canvas. It finds the line's characters, and
the frames of the output that lie where they do.
"""

import json

import numpy as np
import onnx
from onnx.compose import add_prefix
from onnxscript import GraphBuilder, OpBuilder, ir

from raytrain_ocr.config import CtcConfig
from raytrain_ocr.decoding.language_model import Ngrams
from raytrain_ocr.exporting.paddleocr import HEIGHT, STRIDE, rescoring
from raytrain_ocr.exporting.paddleocr.dictionary import Dictionary
from raytrain_ocr.exporting.paddleocr.operators import (
    Value,
    as_float,
    as_int,
    constant,
    indices,
    length,
    previous,
    starts_token,
)
from raytrain_ocr.exporting.paddleocr.preprocessing import place, stretch
from raytrain_ocr.inference.exported_engine import FORMAT_VERSION
from raytrain_ocr.runtime.onnx_session import EXPORT_METADATA
from raytrain_ocr.text.vocab import BLANK, Vocabulary

FLOAT, INT, BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL
IR_VERSION = 8  # Ports of RapidOCR come with ONNX Runtime 1.15, which refuses a newer one.


def paddleocr_graph(
    network: onnx.ModelProto, config: CtcConfig, vocab: Vocabulary, ngrams: Ngrams | None
) -> onnx.ModelProto:
    """Returns the graph from `x`, (batch, 3, HEIGHT, width), to (batch, frames, classes).

    Args:
        network: The result of a CTC model's `onnx_graph`.
        config: Gives the preprocessing and the weight of the n-grams.
        vocab: The model's tokens.
        ngrams: Those to apply, if any.
    """
    dictionary = Dictionary.of(vocab)
    ngrams = ngrams if ngrams and len(ngrams.grams) else None  # A table may not be empty.
    classes = dictionary.classes
    x = ir.val("x", FLOAT, ir.Shape(["batch", 3, HEIGHT, "width"]))
    opsets = {opset.domain: opset.version for opset in network.opset_import}
    opsets |= {rescoring.ML_DOMAIN: rescoring.ML_OPSET} if ngrams else {}
    graph = ir.Graph([x], [], nodes=[], opset_imports=opsets, name="paddleocr")
    builder = GraphBuilder(graph)

    def read_line(op: OpBuilder, index: Value, going: Value, *found: Value) -> list[Value]:
        op.builder.push_module("line")  # Its names must differ from those outside the Loop.
        line, width = _without_padding(op, op.Gather(x, op.Unsqueeze(index, [0])))
        pixels, extents = place(op, line, width, config.image)
        logits = _inline(op, network, pixels, extents)
        probabilities = op.Softmax(op.Squeeze(logits, [0]))
        if ngrams:
            path = rescoring.best_path(op, probabilities, ngrams, config.ngram_weight)
        else:
            path = op.ArgMax(probabilities, axis=1, keepdims=0)
        ids, sources = _characters(op, path, dictionary)
        confidences = op.GatherElements(probabilities, op.Unsqueeze(path, [1]), axis=1)
        shares = op.Div(op.Add(as_float(op, sources), 0.5), as_float(op, length(op, path)))
        columns = op.Mul(shares, stretch(op, width, pixels, extents))
        frames = _spread(op, ids, as_int(op, op.Div(columns, STRIDE)), _frames(op, width))
        lines = op.Expand(index, length(op, ids))
        new = lines, frames, ids, op.Gather(op.Reshape(confidences, [-1]), sources)
        return [
            op.Identity(going),
            *(op.Concat(*pair, axis=0) for pair in zip(found, new, strict=True)),
        ]

    carried = {"lines": INT, "frames": INT, "ids": INT, "confidences": FLOAT}

    def state(prefix: str) -> list[Value]:
        lists = (ir.val(prefix + name, kind, ir.Shape([None])) for name, kind in carried.items())
        return [ir.val(f"{prefix}going", BOOL, ir.Shape([])), *lists]

    body = builder.subgraph(
        read_line, [ir.val("index", INT, ir.Shape([])), *state("")], state("next_")
    )
    op = builder.op
    empty = [constant(op, np.zeros(0, kind.numpy())) for kind in carried.values()]
    found = op.Loop(op.Squeeze(length(op, x)), True, *empty, body=body, _outputs=len(carried))
    output = _probabilities(op, x, classes, *found)
    # ONNX Runtime shares memory between tensors whose axes have equal names. Those of the network
    # and of the builder are not unique, so it must infer the shapes itself.
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    output.dtype, output.shape = FLOAT, ir.Shape(["batch", "frames", classes])
    builder.add_output(output, "probabilities")
    metadata = {
        "character": dictionary.text,
        EXPORT_METADATA: json.dumps({"format_version": FORMAT_VERSION, "format": "paddleocr"}),
    }
    return ir.to_proto(ir.Model(graph, ir_version=IR_VERSION, metadata_props=metadata))


def _without_padding(op: OpBuilder, line: Value) -> tuple[Value, Value]:
    """Returns the line and its width. Padding is 0, which lies between two levels of a pixel."""
    is_real = op.Greater(op.ReduceMax(op.Abs(line), [0, 1, 2], keepdims=0), 0.0)
    width = op.Add(op.ReduceMax(op.Mul(indices(op, is_real), as_int(op, is_real))), 1)
    return op.Slice(line, [0], width, [3]), width


def _inline(op: OpBuilder, network: onnx.ModelProto, *arguments: Value) -> Value:
    """Adds a copy of the network's nodes and weights, and returns its output."""
    source, target = ir.from_proto(add_prefix(network, "network/")).graph, op.builder.graph
    for parameter, argument in zip(source.inputs, arguments, strict=True):
        parameter.replace_all_uses_with(argument)
    nodes, output = list(source), source.outputs.pop()
    source.remove(nodes)
    target.extend(nodes)
    for name in list(source.initializers):
        target.register_initializer(source.initializers.pop(name))
    return output


def _characters(op: OpBuilder, path: Value, dictionary: Dictionary) -> tuple[Value, Value]:
    """Returns the class of each character of a path's text, and the frame that it comes from."""
    tokens = op.Mul(path, as_int(op, starts_token(op, path)))
    ids = as_int(op, op.Reshape(op.Gather(constant(op, dictionary.spellings), tokens), [-1]))
    exists = op.Greater(ids, BLANK)
    is_visible = as_int(op, op.And(exists, op.Not(op.Equal(ids, dictionary.space))))
    is_inside = op.Min(op.CumSum(is_visible, 0), op.CumSum(is_visible, 0, reverse=1))
    kept = op.Compress(indices(op, ids), op.And(exists, op.Greater(is_inside, 0)))
    return op.Gather(ids, kept), op.Div(kept, dictionary.spellings.shape[1])


def _frames(op: OpBuilder, width: Value) -> Value:
    return op.Max(op.Div(width, STRIDE), 1)


def _spread(op: OpBuilder, ids: Value, wanted: Value, frames: Value) -> Value:
    """Gives each character its own frame, near the wanted one, with a blank between equal ones.

    They stay within the line's `frames`, unless there are too many for that.
    """
    steps = op.Add(as_int(op, op.Equal(ids, previous(op, ids))), 1)
    earliest = op.Sub(op.CumSum(steps, 0), 1)
    spare = op.Max(op.Sub(frames, op.ReduceSum(steps)), 0)
    delays = op.Min(op.Sub(wanted, earliest), spare)
    # A character is delayed at least as much as each one before it. ONNX has no running maximum.
    order = indices(op, ids)
    is_before = as_int(op, op.LessOrEqual(order, op.Unsqueeze(order, [1])))
    candidates = op.Pad(op.Mul(is_before, delays), [0, 0, 0, 1])
    return op.Add(earliest, op.ReduceMax(candidates, [1], keepdims=0))


def _probabilities(
    op: OpBuilder, x: Value, classes: int, lines: Value, frames: Value, ids: Value, scores: Value
) -> Value:
    """Returns (batch, frames, classes), with each character at its line and frame, and blanks."""
    needed = op.ReduceMax(op.Concat(_frames(op, length(op, x, 3)), op.Add(frames, 1), axis=0))
    grid = op.Concat(length(op, x), needed, axis=0)
    places = op.Concat(op.Unsqueeze(lines, [1]), op.Unsqueeze(frames, [1]), axis=1)
    chosen, confidence = (
        op.Unsqueeze(op.ScatterND(op.Expand(default, grid), places, values), [2])
        # A character that the n-grams have chosen must still be the likeliest of its frame.
        for default, values in ((BLANK, ids), (1.0, op.Max(scores, 1.01 / classes)))
    )
    rest = op.Expand(op.Div(op.Sub(1.0, confidence), classes - 1), [1, 1, classes])
    return op.ScatterElements(rest, chosen, confidence, axis=2)
