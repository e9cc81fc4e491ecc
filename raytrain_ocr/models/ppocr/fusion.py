"""Replaces chains of small ONNX operators with one operator each.

That is faster, and a LayerNorm must be one operator to be safe in half precision. Every BatchNorm
is folded into its convolution, so its statistics stay those of the pretrained model.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Weight:
    array: np.ndarray


@dataclass(frozen=True, eq=False)
class Node:
    """An operator and its inputs. An input is a node, a weight, or a plain constant."""

    operator: str
    inputs: tuple[Any, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)


def fuse(result: Node) -> Node:
    """Returns a graph that computes the same result with fewer operators."""
    # Folding comes late, because it would take the constants out of the patterns before it.
    rules = (_constant_last, _neutral, _activation, _layer_norm, _attention, _fold)
    for rule in (*rules, _pool_earlier):
        result = _rewrite(result, rule)
    return result


def in_order(result: Node) -> list[Node]:
    """Returns every node that `result` depends on. Each comes after its inputs."""
    done: dict[Node, None] = {}
    pending = [result]
    while pending:
        missing = [v for v in pending[-1].inputs if isinstance(v, Node) and v not in done]
        if missing:
            pending.append(missing[0])
        else:
            done[pending.pop()] = None
    return list(done)


def _rewrite(result: Node, rule: Callable[[Node], Node]) -> Node:
    new: dict[Node, Node] = {}
    for node in in_order(result):
        inputs = tuple(new[value] if isinstance(value, Node) else value for value in node.inputs)
        new[node] = rule(replace(node, inputs=inputs))
    return new[result]


def _constant_last(node: Node) -> Node:
    swap = node.operator in ("Add", "Mul") and not isinstance(node.inputs[0], Node)
    return replace(node, inputs=node.inputs[::-1]) if swap else node


def _neutral(node: Node) -> Node:
    match node:
        case Node("Mul" | "Div", (Node() as x, 1.0)) | Node("Add" | "Sub", (Node() as x, 0.0)):
            return x
        case Node("Reshape", (Node("Mul", (x, float())) as scaled, Node("Shape", (same,)))):
            return scaled if same is x else node
        # This is how a softmax of opset 12 is written in a later opset.
        case Node(
            "Reshape", (Node("Softmax", (Node("Flatten", (x,), axis),)), Node("Shape", (same,)))
        ):
            return Node("Softmax", (x,), axis) if same is x else node
    return node


def _activation(node: Node) -> Node:
    match node:
        case Node("Mul", (x, Node("Sigmoid", (same,)))) if same is x:
            return Node("Swish", (x,))
        case Node("Mul", (x, Node("HardSigmoid", (same,), {"alpha": alpha, "beta": 0.5}))) | Node(
            "Mul", (Node("HardSigmoid", (same,), {"alpha": alpha, "beta": 0.5}), x)
        ) if same is x and _is_near(alpha, 1 / 6):
            return Node("HardSwish", (x,))
        case Node(
            "Div", (Node("Mul", (x, Node("Clip", (Node("Add", (same, 3.0)), 0.0, 6.0)))), 6.0)
        ) if same is x:
            return Node("HardSwish", (x,))
        case Node("Mul", (Node("Mul", (x, Node("Add", (Node("Erf", (inner,)), 1.0)))), 0.5)):
            match inner:
                case Node("Div", (same, float(root))) if same is x and _is_near(root, 2**0.5):
                    return Node("Gelu", (x,))
    return node


def _layer_norm(node: Node) -> Node:
    match node:
        case Node("Mul", (Node("Div", (centred, Node("Sqrt", (variance,)))), Weight(gain))):
            # The frames are (batch, frames, dim), so both axes mean the last one.
            match centred, variance:
                case (
                    Node("Sub", (x, Node("ReduceMean", (same,), {"axes": [-1 | 2]}))),
                    Node("Add", (Node("ReduceMean", (Node("Pow", (again, 2.0)),)), float(epsilon))),
                ) if same is x and again is centred and gain.ndim == 1:
                    inputs = (x, Weight(gain), Weight(np.zeros_like(gain)))
                    return Node("LayerNormalization", inputs, {"epsilon": epsilon})
    return node


def _attention(node: Node) -> Node:
    match node:
        case Node("MatMul", (Node("Softmax", (scores,), {"axis": -1 | 3}), value)):
            match scores:
                case Node("MatMul", (Node("Mul", (query, float(scale))), key)):
                    return Node("Attention", (query, key, value), {"scale": scale})
    return node


def _fold(node: Node) -> Node:
    """Gives each layer a bias, and folds the constant factors and terms after it into the layer."""
    match node:
        case Node("Conv", (x, Weight(kernel) as weight)):
            return replace(node, inputs=(x, weight, Weight(np.zeros_like(kernel[:, 0, 0, 0]))))
        case Node("MatMul", (x, Weight(matrix))) if matrix.ndim == 2:
            return Node("Linear", (x, Weight(matrix.T), Weight(np.zeros_like(matrix[0]))))
        case Node("BatchNormalization", (x, *statistics), attributes):
            gain, bias, mean, variance = (weight.array for weight in statistics)
            factor = gain / np.sqrt(variance + attributes.get("epsilon", 1e-5))
            term = bias - mean * factor
            if x.operator == "Conv":
                return _with_affine(x, factor, term)
            return Node("ChannelAffine", (x, Weight(factor), Weight(term)))
        case Node("Add" | "Mul", (Node("Conv" | "Linear" | "LayerNormalization") as layer, given)):
            if (values := _per_channel(given, layer)) is not None:
                factor, term = (1.0, values) if node.operator == "Add" else (values, 0.0)
                return _with_affine(layer, factor, term)
    return node


def _pool_earlier(node: Node) -> Node:
    """Pools before a residual block's last 1x1 convolution, which then has fewer pixels to map."""
    match node:
        case Node("AveragePool", (Node("Add", (skip, Node("Conv", (x, *weights)) as conv)),)):
            is_residual = skip in in_order(x)
            if is_residual and weights[0].array.shape[2:] == (1, 1) and _is_plain(node, conv):
                pooled_skip, pooled = (replace(node, inputs=(value,)) for value in (skip, x))
                return Node("Add", (pooled_skip, replace(conv, inputs=(pooled, *weights))))
    return node


def _is_plain(pool: Node, conv: Node) -> bool:
    """Returns whether neither pads, and the convolution skips no pixel."""
    pads = [pad for node in (pool, conv) for pad in node.attributes.get("pads", ())]
    is_same = pool.attributes.get("auto_pad", "").startswith("SAME")
    return not any(pads) and not is_same and max(conv.attributes.get("strides", [1])) == 1


def _with_affine(layer: Node, factor: np.ndarray | float, term: np.ndarray | float) -> Node:
    x, weight, bias = layer.inputs
    scaled = Weight((weight.array.T * factor).T)
    return replace(layer, inputs=(x, scaled, Weight(bias.array * factor + term)))


def _per_channel(constant: Any, layer: Node) -> np.ndarray | float | None:
    """Returns the constant if it is one number, or one number for each output of the layer."""
    if not isinstance(constant, Weight):
        return constant if isinstance(constant, float) else None
    array = constant.array
    shape = (array.size, 1, 1) if layer.operator == "Conv" else (array.size,)
    return array.ravel() if array.shape[-len(shape) :] == shape else None


def _is_near(value: float, expected: float) -> bool:
    return math.isclose(value, expected, rel_tol=1e-4)
