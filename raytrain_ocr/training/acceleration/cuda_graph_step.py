"""Replays the whole step as a CUDA graph, once that has matched the plain step."""

from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from raytrain_ocr.data.loading.loader import Batch, MicroBatch
from raytrain_ocr.errors import first_line
from raytrain_ocr.models.cuda_graph import Recorder, Work
from raytrain_ocr.training.step import Step

# A graph pays only for a shape that keeps coming, and a first call compiles and tunes kernels.
PLAIN_STEPS_A_SHAPE = 2
# DistributedDataParallel times itself, with the host's help, for its first ten steps.
PLAIN_STEPS_IN_PARALLEL = 11
MAX_GRAPHS = 128
RESULT_TOLERANCE, UPDATE_TOLERANCE = 0.02, 0.2
# Atomic sums run in any order, and Adam makes a full step of a gradient that is only rounding. So
# a tensor may also be off by this many times the difference between two plain steps.
NOISE_TOLERANCE = 4


class Graph(NamedTuple):
    inputs: list[MicroBatch]
    replay: Work

    def __call__(self, parts: list[MicroBatch]) -> Tensor:
        torch._foreach_copy_(tree_leaves(self.inputs), tree_leaves(parts))
        return self.replay()


class CudaGraphStep:
    """Called as a Step is. All ranks have the same shapes at each step, and so record together."""

    def __init__(self, step: Step, record: Recorder, notes: list[str]) -> None:
        self._step, self._record, self._notes = step, record, notes
        self.graphs: dict[Hashable, Graph] = {}
        self._seen: Counter[Hashable] = Counter()
        self.failed = False

    def __call__(self, batch: Batch, number: int, lr: float) -> Tensor:
        step = self._step
        if self.failed or step.refines(number):  # That stage searches on the host.
            return step(batch, number, lr)
        # The rate is a tensor. Fused optimizers take momentum as a constant, so it names a graph.
        settings = step.optimizer.param_groups[0]
        momentum = settings.get("betas", settings.get("momentum"))
        key = (momentum, batch.shapes)
        if graph := self.graphs.get(key):
            step.prepare(number, lr)
            return graph(batch.parts)
        self._seen[key] += 1
        warm = step.group.size == 1 or self._seen.total() > PLAIN_STEPS_IN_PARALLEL
        if warm and self._seen[key] > PLAIN_STEPS_A_SHAPE and len(self.graphs) < MAX_GRAPHS:
            return self._record_and_prove(key, batch, number, lr)
        return step(batch, number, lr)

    def _record_and_prove(self, key: Hashable, batch: Batch, number: int, lr: float) -> Tensor:
        """Whatever comes of it, the run goes on from the plain step's result."""
        step, state = self._step, self._step.changing_tensors()
        before = _copies(state)
        expected = step(batch, number, lr)
        if expected[2]:  # A skipped update proves nothing; try again next time.
            return expected
        after, fault = _copies(state), None
        torch._foreach_copy_(state, before)
        step(batch, number, lr)
        allowed = UPDATE_TOLERANCE * _distances(after, before)
        allowed += NOISE_TOLERANCE * _distances(after, state)
        try:
            # On another batch and at another rate, so that a value baked into the graph shows.
            inputs = tree_map(torch.clone, batch.parts)
            for part in inputs:
                part.labels.weights[::2] = 0
            step.prepare(number + 1, 3 * lr)
            graph = Graph(inputs, self._record(partial(step.compute, inputs)))
        except Exception as error:  # No memory, or something in the step that needs the host.
            fault = f"recording failed ({first_line(error)})"
        step.optimizer.zero_grad()
        if not (fault := step.group.first_fault(fault)):
            torch._foreach_copy_(state, before)
            step.prepare(number, lr)
            if not torch.allclose(graph(batch.parts), expected, RESULT_TOLERANCE):
                fault = "the replayed loss or gradient differs from the plain one"
            elif not (_distances(after, state) <= allowed).all():
                fault = "the replayed update differs from the plain one"
            fault = step.group.first_fault(fault)
        torch._foreach_copy_(state, after)
        if fault:
            self.failed = True
            self.graphs.clear()
            step.wrap_ddp()
            self._notes.append(f"Training without CUDA graphs, and so slower: {fault}.")
        else:
            self.graphs[key] = graph
        return expected


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


def _distances(these: list[Tensor], those: list[Tensor]) -> Tensor:
    """Tensor by tensor, or the large changes of the optimizer's moments would hide the weights'."""
    return torch.stack([(a - b).float().norm() for a, b in zip(these, those, strict=True)])
