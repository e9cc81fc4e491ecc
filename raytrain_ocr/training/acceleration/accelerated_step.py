"""Turns on the fast paths of a step: the Triton CTC kernels, `torch.compile` and CUDA graphs."""

from collections.abc import Hashable
from typing import Literal

from raytrain_ocr.data.loading.loader import Batch
from raytrain_ocr.models.ctc.loss import kernel_error
from raytrain_ocr.models.cuda_graph import CudaRecorder
from raytrain_ocr.timing import Stopwatch
from raytrain_ocr.training.acceleration import compiling
from raytrain_ocr.training.acceleration.cuda_graph_step import CudaGraphStep
from raytrain_ocr.training.hardware import DTYPES
from raytrain_ocr.training.step import Step, StepResult


class AcceleratedStep:
    """Is called like a `Step`. The first step uses no fast path, so that a run starts quickly.

    Each fast path is checked against the plain code, and falls back to it with a note if it fails.
    All ranks switch at the same step, because they capture CUDA graphs together.
    """

    def __init__(
        self,
        step: Step,
        compile: bool | Literal["auto"],
        use_graphs: bool,
        compile_checks: set[Hashable],
        notes: list[str],
        stopwatch: Stopwatch,
    ) -> None:
        """
        Args:
            compile: The value of `train.compile`.
            compile_checks: See `compiling.compile_blocks`.
            notes: Receives a message for the user whenever a fast path fails.
            stopwatch: Receives the time of each call, as `steps` or as `compiling`.
        """
        self._step, self._model, self._dist = step, step.model, step.dist
        self._notes, self._stopwatch, self._compile_checks = notes, stopwatch, compile_checks
        self._started = False

        self._always_compile = compile is True
        self._may_compile = compile == "auto" and compiling.can_gain(self._model)
        self._compile_next = self._compiled = False

        self._graphs_allowed = use_graphs
        self._graph_step: CudaGraphStep | None = None
        self._shapes: set[Hashable] = set()  # The batch shapes that the current code has run.
        self._steady = True  # Whether all steps since the last log were free of one-time work.

    @property
    def settings(self) -> dict[str, str]:
        return {"compiled": str(self._compiled), "cuda_graphs": str(self._uses_graphs)}

    @property
    def _uses_graphs(self) -> bool:
        return self._graphs_allowed and not (self._graph_step and self._graph_step.failed)

    @property
    def _graph_count(self) -> int:
        return len(self._graph_step.graphs) if self._graph_step else 0

    def __call__(self, batch: Batch, number: int, lr: float) -> StepResult:
        self._stopwatch.lap("steps")
        # This depends on the step's number, so that a resumed run computes the same as any other.
        if number and not self._started:
            self.start(batch)
        if self._compile_next:
            self._compile(batch)
        graphs_before = self._graph_count
        result = (self._graph_step or self._step)(batch, number, lr)
        # The first step of a shape compiles blocks and kernels, and lets cuDNN tune its own.
        is_warm_up_step = (self._dist.on_gpu or self._compiled) and batch.shapes not in self._shapes
        is_warm_up_step |= self._graph_count != graphs_before
        self._shapes.add(batch.shapes)
        self._steady &= not is_warm_up_step
        self._stopwatch.lap("compiling" if is_warm_up_step else "steps")
        return result

    def start(self, batch: Batch) -> None:
        """Turns on the fast paths that are worth their cost however short the run is."""
        self._started, precision = True, self._step.precision
        if self._dist.on_gpu:
            error = kernel_error(self._dist.device, DTYPES[precision])
            self._step.use_ctc_kernels = not error
            if error := self._dist.first_error(error):
                self._graphs_allowed = False  # PyTorch's own CTC loss cannot be captured.
                self._notes.append(
                    f"Using PyTorch's CTC loss and no CUDA graphs, since ours failed: {error}"
                )
            self._reset_graphs()
        cached = self._may_compile and all(
            self._dist.all_gather(compiling.is_cached(self._model, precision))
        )
        if cached or self._always_compile:
            self._compile(batch)

    def reconsider(self, step_seconds: float, steps_left: float) -> None:
        """Compiles before the next step, if the remaining steps will save more than that costs."""
        steady, self._steady = self._steady, True
        if self._may_compile:
            pays = steady and compiling.pays(self._model, step_seconds * steps_left)
            self._compile_next = self._dist.all_gather(pays)[0]

    def _compile(self, batch: Batch) -> None:
        self._may_compile = self._compile_next = False
        # The graphs hold the uncompiled kernels, so they are dropped first.
        self._graphs_allowed, self._graph_step = self._uses_graphs, None
        error = compiling.compile_blocks(
            self._model, batch.parts[0], self._step.precision, self._compile_checks
        )
        if error := self._dist.first_error(error):
            self._notes.append(f"Training uncompiled, and so slower: {error}.")
        self._compiled = not error
        self._reset_graphs()

    def _reset_graphs(self) -> None:
        """The step's code has changed, so each shape must be warmed up and captured again."""
        if self._graphs_allowed:
            self._graph_step = CudaGraphStep(self._step, CudaRecorder(), self._notes)
        self._shapes.clear()
        self._stopwatch.lap("compiling")
