"""Captures the whole step as a CUDA graph, checks it against the eager step, and replays it.

See https://docs.pytorch.org/docs/stable/notes/cuda.html#cuda-graphs.
"""

from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from raytrain_ocr.data.loading.loader import Batch, MicroBatch
from raytrain_ocr.errors import CaptureFailed, first_line
from raytrain_ocr.networks.cuda_graph import Recorder, Work
from raytrain_ocr.runtime.torch_internals import foreach_copy_
from raytrain_ocr.training.step import Step, StepResult

# A graph is worth capturing only for a shape that repeats, and the first call also tunes kernels.
EAGER_STEPS_PER_SHAPE = 2
# DDP times its first ten steps on the host, which a graph cannot capture.
EAGER_STEPS_WITH_DDP = 11
MAX_GRAPHS = 128
RESULT_TOLERANCE, UPDATE_TOLERANCE = 0.02, 0.2
# Atomic sums run in any order, and Adam turns even a gradient of pure rounding error into a full
# step. So a tensor may also differ by this many times the difference between two eager steps.
NOISE_TOLERANCE = 4


class Graph(NamedTuple):
    inputs: list[MicroBatch]  # The graph reads its batch from these tensors.
    replay: Work

    def __call__(self, parts: list[MicroBatch]) -> StepResult:
        foreach_copy_(_tensors(self.inputs), _tensors(parts))
        return StepResult(*self.replay().unbind())


class CudaGraphStep:
    """Is called like a `Step`, and keeps one graph for each shape of batch.

    All ranks have the same shapes at each step, so they capture their graphs together.
    """

    def __init__(self, step: Step, record: Recorder, notes: list[str]) -> None:
        self._step, self._dist, self._record, self._notes = step, step.dist, record, notes
        self.graphs: dict[Hashable, Graph] = {}
        self._seen: Counter[Hashable] = Counter()
        self.failed = False

    def __call__(self, batch: Batch, number: int, lr: float) -> StepResult:
        step, shapes = self._step, batch.shapes
        if self.failed or step.refines(number):  # That loss runs a beam search on the host.
            return step(batch, number, lr)
        if graph := self.graphs.get(shapes):
            step.prepare(batch, number, lr)
            return graph(batch.parts)
        self._seen[shapes] += 1
        warm = self._dist.world_size == 1 or self._seen.total() > EAGER_STEPS_WITH_DDP
        if warm and self._seen[shapes] > EAGER_STEPS_PER_SHAPE and len(self.graphs) < MAX_GRAPHS:
            return self._capture_and_check(batch, number, lr)
        return step(batch, number, lr)

    def _capture_and_check(self, batch: Batch, number: int, lr: float) -> StepResult:
        """Whether or not the graph passes, the run continues from the eager step's result."""
        step, state = self._step, self._step.changing_tensors()
        before = _copies(state)
        expected = step(batch, number, lr)
        if expected.skipped:  # Nothing has changed that could be compared. Try again next time.
            return expected
        after = _copies(state)

        # A second eager step from the same state shows how much of a difference is only noise.
        foreach_copy_(state, before)
        step(batch, number, lr)
        allowed = UPDATE_TOLERANCE * _distances(after, before)
        allowed += NOISE_TOLERANCE * _distances(after, state)

        error = None
        try:
            # The capture has other inputs and another learning rate than the check. So a value
            # that is wrongly fixed inside the graph makes the check fail.
            inputs = [part.map(torch.clone) for part in batch.parts]
            for part in inputs:
                part.labels.weights[::2] = 0
            step.prepare(batch, number + 1, 3 * lr)
            graph = Graph(inputs, self._record(partial(step.compute, inputs)))
        except Exception as failure:  # Memory ran out, or something in the step needs the host.
            error = f"recording failed ({first_line(failure)})"
            if self._dist.world_size > 1:  # The others may be waiting inside their all-reduce.
                raise CaptureFailed(error) from None
        step.optimizer.zero_grad()

        if not error:
            foreach_copy_(state, before)
            step.prepare(batch, number, lr)
            replayed = graph(batch.parts)
            if not torch.allclose(torch.stack(replayed), torch.stack(expected), RESULT_TOLERANCE):
                error = "the replayed loss or gradient differs from the plain one"
            elif not (_distances(after, state) <= allowed).all():
                error = "the replayed update differs from the plain one"
            error = self._dist.first_error(error)

        foreach_copy_(state, after)
        if error:
            self.failed = True
            self.graphs.clear()
            self._notes.append(f"Training without CUDA graphs, and so slower: {error}.")
        else:
            self.graphs[batch.shapes] = graph
        return expected


def _tensors(parts: list[MicroBatch]) -> list[Tensor]:
    return [tensor for part in parts for tensor in part.tensors()]


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


def _distances(these: list[Tensor], those: list[Tensor]) -> Tensor:
    """Returns one distance for each tensor. In a total, the optimizer's state would dominate."""
    return torch.stack([(a - b).float().norm() for a, b in zip(these, those, strict=True)])
