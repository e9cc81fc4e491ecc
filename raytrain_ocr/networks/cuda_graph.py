"""Records GPU work as a CUDA graph, which runs again without Python launching each kernel.

See https://pytorch.org/docs/stable/notes/cuda.html#cuda-graphs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

Work = Callable[[], Tensor]
Recorder = Callable[[Work], Work]  # Records a function, and returns the function that replays it.


class CudaRecorder:
    """A `Recorder` whose graphs share one memory pool.

    That is safe because they run one at a time, and keep nothing in the pool between replays.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # The default stream cannot be recorded. With None, PyTorch uses a stream of its own.
        stream = None if current == torch.cuda.default_stream() else current
        # The mode is thread-local because the loader's threads keep copying during a recording.
        recording = partial(torch.cuda.graph, stream=stream, capture_error_mode="thread_local")
        try:
            with _own_cublas_workspace(), recording(graph, self._pool):
                result = work()
        except Exception:
            torch.cuda.set_stream(current)
            # A failed recording leaves the random generator in capture mode. A new one ends that.
            with suppress(Exception), recording(torch.cuda.CUDAGraph()):
                torch.rand(1, device="cuda")
            raise

        def replay() -> Tensor:
            graph.replay()
            return result.clone()

        return replay


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Makes cuBLAS take its workspace from the graph's own memory, as torch.compile's graphs do.

    Otherwise all graphs of a stream share one workspace, and deleting the first of them frees it.
    PyTorch has no public API for this, so a test checks that the private one still exists.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
