"""Turns on the fast paths of a step: the Triton CTC kernels, `torch.compile` and CUDA graphs."""

from collections.abc import Hashable
from concurrent.futures import Future
from typing import Literal

from raytrain_ocr.data.loading.loader import Batch
from raytrain_ocr.networks.cuda_graph import CudaRecorder
from raytrain_ocr.runtime.timing import Stopwatch
from raytrain_ocr.training.acceleration import compiling
from raytrain_ocr.training.acceleration.cuda_graph_step import CudaGraphStep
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
        kernel_error: Future[str | None] | None,
        choices: compiling.Choices,
        notes: list[str],
        stopwatch: Stopwatch,
    ) -> None:
        """
        Args:
            compile: The value of `train.compile`.
            kernel_error: On a GPU, the result of `warm_up`.
            choices: See `compiling.compile_step`.
            notes: Receives a message for the user whenever a fast path fails.
            stopwatch: Receives the time of each call, as `steps` or as `compiling`.
        """
        self._step, self._model, self._dist = step, step.model, step.dist
        self._notes, self._stopwatch, self._choices = notes, stopwatch, choices
        self._kernel_error, self._started = kernel_error, False

        self._always_compile = compile is True
        self._may_compile = compile == "auto" and compiling.can_gain(self._model)
        self._compile_next, self._choice = False, compiling.Choice()

        self._graphs_allowed = use_graphs
        self._graph_step: CudaGraphStep | None = None
        self._shapes: set[Hashable] = set()  # The batch shapes that the current code has run.
        self._steady = True  # Whether all steps since the last log were free of one-time work.

    @property
    def settings(self) -> dict[str, str]:
        return {
            "compiled": str(self._choice.blocks),
            "attention_kernel": ", ".join(self._choice.attention) or "False",
            "cuda_graphs": str(self._uses_graphs),
        }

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
        # The first step of a shape compiles blocks, and lets cuDNN make its plans.
        is_new = batch.shapes not in self._shapes
        is_warm_up_step = is_new and (self._dist.on_gpu or self._choice.blocks)
        is_warm_up_step |= self._graph_count != graphs_before
        self._shapes.add(batch.shapes)
        self._steady &= not is_warm_up_step
        self._stopwatch.lap("compiling" if is_warm_up_step else "steps")
        return result

    def start(self, batch: Batch) -> None:
        """Turns on the fast paths that are worth their cost however short the run is."""
        self._started = True
        if self._kernel_error:
            error = self._kernel_error.result()
            self._model.use_kernels = not error
            if error := self._dist.first_error(error):
                self._graphs_allowed = False  # PyTorch's own CTC loss cannot be captured.
                self._notes.append(
                    f"Using PyTorch's CTC loss and no CUDA graphs, since ours failed: {error}"
                )
            self._reset_graphs()
        # An earlier trial in this process has left its compiled code, which now costs nothing.
        is_free = self._may_compile and all(
            self._dist.all_gather(compiling.variant_of(self._step) in self._choices)
        )
        if is_free or self._always_compile:
            self._compile(batch)

    def close(self) -> None:
        """Frees the graphs. NCCL hangs if its group is destroyed while one holds an all-reduce."""
        if self._graph_step:
            self._graph_step.graphs.clear()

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
        self._choice = compiling.compile_step(
            self._step, batch.parts[0], self._choices, self._graphs_allowed
        )
        if error := self._dist.first_error(self._choice.why_not):
            self._notes.append(f"Training uncompiled: {error}.")
        self._reset_graphs()

    def _reset_graphs(self) -> None:
        """The step's code has changed, so each shape must be warmed up and captured again."""
        if self._graphs_allowed:
            self._graph_step = CudaGraphStep(self._step, CudaRecorder(), self._notes)
        self._shapes.clear()
        self._stopwatch.lap("compiling")
