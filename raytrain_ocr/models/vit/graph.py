"""The ViT as one ONNX graph: the encoder, then a Loop over one step of the beam search."""

from dataclasses import dataclass

import onnx
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper
from onnx.compose import add_prefix
from torch import Tensor, nn

from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.models.vit.beam_search import beam_step, end_only_log_probs, initial_scores
from raytrain_ocr.models.vit.decoder import LayerCache
from raytrain_ocr.models.vit.model import Vit
from raytrain_ocr.networks.layers import split_heads
from raytrain_ocr.networks.tracing import Input, image_inputs, trace
from raytrain_ocr.text.vocab import BLANK


def vit_graph(model: Vit) -> onnx.ModelProto:
    """Returns the graph from `pixels` and `extents` to the best text of each image.

    Its outputs are `tokens`, (batch, steps), `log_probability`, (batch,), and
    `token_log_probabilities`, (batch, steps).
    """
    config, layers = model.config, range(2 * len(model.decoder.layers))
    batch, patches, steps = 2, 3, 2

    def cache_input(rows: int, positions: int, name: str) -> Input:
        example = torch.zeros(rows, config.heads, positions, config.head_dim)
        return Input(example, {0: "batch" if rows == batch else "rows", 2: name})

    # Each step passes `carried` to the next one. All steps read `shared`.
    tokens = torch.ones(batch, config.beam, steps, dtype=torch.int64)
    carried = {
        "tokens": Input(tokens, {0: "batch", 2: "steps"}),
        "history": Input(tokens.float(), {0: "batch", 2: "steps"}),
        "scores": Input(torch.zeros(batch, config.beam), {0: "batch"}),
        **{f"text_{n}": cache_input(batch * config.beam, steps, "steps") for n in layers},
    }
    shared = {
        "attention_mask": Input(
            torch.ones(batch, patches, dtype=torch.bool), {0: "batch", 1: "patches"}
        ),
        **{f"image_{n}": cache_input(batch, patches, "patches") for n in layers},
    }
    first = [f"first_{name}" for name in carried]
    exported = trace(_Start(model), image_inputs(model.image), [*first, *shared])
    step_outputs = [
        "going",
        "best",
        "best_score",
        "best_history",
        *(f"next_{name}" for name in carried),
    ]
    step = trace(_Step(model), carried | shared, step_outputs)
    _append_loop(
        exported.graph, add_prefix(step, "step/").graph, first, list(shared), config.max_tokens
    )
    return exported


def _append_loop(
    graph: onnx.GraphProto, step: onnx.GraphProto, first: list[str], shared: list[str], limit: int
) -> None:
    """Appends to `graph` a Loop over `step`, and makes the best hypotheses its outputs.

    Args:
        graph: The encoder's graph, which is changed in place.
        step: The graph of `_Step`. Its first output says whether to go on.
        first: The outputs of `graph` that are the first values of what the steps carry.
        shared: The outputs of `graph` that every step reads.
        limit: The largest number of steps.
    """
    tokens = helper.make_tensor_value_info("tokens", TensorProto.INT64, ["batch", "steps"])
    score = helper.make_tensor_value_info("log_probability", TensorProto.FLOAT, ["batch"])
    history = helper.make_tensor_value_info(
        "token_log_probabilities", TensorProto.FLOAT, ["batch", "steps"]
    )
    links = [helper.make_node("Identity", [name], [f"step/{name}"]) for name in shared]
    inputs = [
        helper.make_tensor_value_info("step/number", TensorProto.INT64, []),
        helper.make_tensor_value_info("step/begun", TensorProto.BOOL, []),
        # A Loop returns only what it carries, so it carries the best hypotheses. No step uses them.
        helper.make_tensor_value_info("step/leader", TensorProto.INT64, None),
        helper.make_tensor_value_info("step/leader_score", TensorProto.FLOAT, None),
        helper.make_tensor_value_info("step/leader_history", TensorProto.FLOAT, None),
        *step.input[: len(first)],
    ]
    body = helper.make_graph([*links, *step.node], "step", inputs, step.output, step.initializer)
    graph.initializer.extend(
        [
            helper.make_tensor("max_tokens", TensorProto.INT64, [], [limit]),
            helper.make_tensor("begin", TensorProto.BOOL, [], [True]),
            helper.make_tensor("no_tokens", TensorProto.INT64, [0, 0], []),
            helper.make_tensor("no_score", TensorProto.FLOAT, [0], []),
            helper.make_tensor("no_history", TensorProto.FLOAT, [0, 0], []),
        ]
    )
    arguments = ["max_tokens", "begin", "no_tokens", "no_score", "no_history", *first]
    results = [tokens.name, score.name, history.name, *(f"{name}_at_the_end" for name in first)]
    graph.node.append(helper.make_node("Loop", arguments, results, body=body))
    del graph.output[:]
    graph.output.extend([tokens, score, history])


class _Start(nn.Module):
    """Runs the encoder, and makes the state from which the search starts."""

    def __init__(self, model: Vit) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor, extents: Tensor) -> tuple[Tensor, ...]:
        """Maps the tensors of `Images` to the arguments of `_Step.forward`."""
        config, batch = self.model.config, pixels.shape[0]
        patches, attention_mask = self.model.encode(Images(pixels, extents))
        image = [
            part
            for layer in self.model.decoder.layers
            for part in split_heads(layer.image_key_value(patches), 2, config.heads)
        ]
        text = [torch.zeros(batch * config.beam, config.heads, 0, config.head_dim) for _ in image]
        tokens = torch.zeros(batch, config.beam, 0, dtype=torch.int64)
        scores = initial_scores(batch, config.beam, pixels.device)
        return tokens, tokens.float(), scores, *text, attention_mask, *image


@dataclass
class _GrowingCache(LayerCache):
    """A cache that grows by one position at each step, because a Loop's shapes may change."""

    def store(self, position: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, None]:
        self.keys, self.values = torch.cat([self.keys, key], 2), torch.cat([self.values, value], 2)
        return self.keys, self.values, None


class _Step(nn.Module):
    """One step of the beam search. A finished image keeps producing end tokens."""

    def __init__(self, model: Vit) -> None:
        super().__init__()
        self.decoder, self.width = model.decoder, model.config.beam

    def forward(
        self, tokens: Tensor, history: Tensor, scores: Tensor, *rest: Tensor
    ) -> tuple[Tensor, ...]:
        """Adds one token to each hypothesis.

        Args:
            tokens: (batch, width, steps), the hypotheses so far.
            history: (batch, width, steps), the log-probability of each of their tokens.
            scores: (batch, width), the sums of those.
            rest: Each layer's self-attention keys and values, (batch * width, heads, steps, dim);
                the attention mask, (batch, patches); and each layer's cross-attention keys and
                values, (batch, heads, patches, dim).

        Returns:
            Whether any image is unfinished, the best tokens, score and history of each image, and
            the new `tokens`, `history`, `scores` and self-attention keys and values.
        """
        middle, classes = len(rest) // 2, self.decoder.classifier.out_features
        text, attention_mask, image = rest[:middle], rest[middle], rest[middle + 1 :]
        caches: list[LayerCache] = [
            _GrowingCache(image[n], image[n + 1], text[n], text[n + 1]) for n in range(0, middle, 2)
        ]
        newest = F.pad(tokens, (1, 0), value=BLANK)[:, :, -1]
        logits = self.decoder.step(
            newest, torch.full((1,), tokens.shape[2]), caches, attention_mask
        )
        ended = (tokens == BLANK).sum(2, keepdim=True)[:, :, 0] > 0
        step = beam_step(logits, scores, ended, end_only_log_probs(classes, logits.device))
        if step.parents is not None:
            parents = step.parents % self.width
            rows = parents[:, :, None].expand_as(tokens)
            tokens, history = tokens.gather(1, rows), history.gather(1, rows)
            scores = scores.gather(1, parents)
            for cache in caches:
                cache.keep_hypotheses(step.parents.flatten())
        history = torch.cat([history, (step.scores - scores)[:, :, None]], 2)
        tokens, scores = torch.cat([tokens, step.tokens[:, :, None]], 2), step.scores
        unfinished = (tokens[:, 0, -1] != BLANK).any()
        grown = [part for cache in caches for part in (cache.keys, cache.values)]
        return (
            unfinished,
            tokens[:, 0],
            scores[:, 0],
            history[:, 0],
            tokens,
            history,
            scores,
            *grown,
        )
