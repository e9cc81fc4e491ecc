"""A tape of operations that stands in for a CUDA graph."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from raytrain_ocr.training.acceleration.cuda_graph_step import CudaGraphStep
from support import set_up_here


class Tape(TorchDispatchMode):
    """Like a graph, it runs no Python again, and refuses to hand a value to the host."""

    def __init__(self, work):
        super().__init__()
        self.calls = []
        with self:
            self.result = work()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        outputs = operation(*args, **kwargs or {})
        if operation.namespace == "aten":
            self.calls.append((operation, args, kwargs or {}, outputs))
        return outputs

    @torch.no_grad()
    def __call__(self):
        now = {}

        def current(tensor):
            return now.get(id(tensor), tensor)

        for operation, *inputs, outputs in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, current, inputs)
            results = tree_leaves(operation(*args, **kwargs))
            now.update(zip(map(id, tree_leaves(outputs)), results, strict=True))
        return current(self.result)


def reading_the_loss(work):
    return Tape(lambda: torch.tensor(work()[0].item()))


def train(config, record, steps=12, meddle=lambda step, number: None):
    setup, notes, results = set_up_here(config), [], []
    update = CudaGraphStep(setup.plain_step, record, notes) if record else setup.plain_step
    for number in range(steps):
        batch = setup.loader.batch(number)
        if number == steps - 3:
            batch.parts[0].labels.weights[0] = math.nan
        meddle(setup.plain_step, number)
        results.append(torch.stack(update(batch, number, 0.001 * (number + 1))))
    return (torch.stack(results), setup.plain_step.changing_tensors()), notes, update


def assert_same(replayed, plain):
    torch.testing.assert_close(replayed, plain, rtol=1e-4, atol=1e-6, equal_nan=True)
