"""Records work on a GPU once, so that it can run again without Python launching each kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

Work = Callable[[], Tensor]
Recorder = Callable[[Work], Work]


class CudaRecorder:
    """Its graphs share their memory, since they run one at a time and keep nothing in it."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # The default stream cannot be recorded. Given none, PyTorch records on one of its own.
        stream = None if current == torch.cuda.default_stream() else current
        # Thread-local, since the loader's threads go on copying meanwhile.
        recording = partial(torch.cuda.graph, stream=stream, capture_error_mode="thread_local")
        try:
            with _own_cublas_workspace(), recording(graph, self._pool):
                result = work()
        except Exception:
            torch.cuda.set_stream(current)
            # A broken recording leaves the random generator waiting for the end of one.
            with suppress(Exception), recording(torch.cuda.CUDAGraph()):
                torch.rand(1, device="cuda")
            raise

        def replay() -> Tensor:
            graph.replay()
            return result.clone()

        return replay


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Has cuBLAS take its workspace from the graph's own memory, as torch.compile's graphs do.

    Otherwise all graphs of a stream share one, and the first of them to be deleted frees it.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
