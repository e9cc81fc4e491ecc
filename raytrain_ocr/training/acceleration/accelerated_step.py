"""Turns on the fast paths of a step: none for the first step, and each as soon as it pays."""

from collections.abc import Hashable

from torch import Tensor

from raytrain_ocr.data.loading.loader import Batch
from raytrain_ocr.models.ctc.loss import kernel_error
from raytrain_ocr.models.cuda_graph import CudaRecorder
from raytrain_ocr.timing import Stopwatch
from raytrain_ocr.training.acceleration import compiling
from raytrain_ocr.training.acceleration.cuda_graph_step import CudaGraphStep
from raytrain_ocr.training.hardware import DTYPES
from raytrain_ocr.training.step import Step


class AcceleratedStep:
    """Called as a Step is. All ranks switch at the same step, since they record graphs together."""

    def __init__(self, step: Step, graphed: bool, notes: list[str], watch: Stopwatch) -> None:
        self._step, self._notes, self._watch = step, notes, watch
        self._on_gpu = step.group.device.type == "cuda"
        self._graphed, self._compiled, self._started = graphed, False, False
        self._undecided = step.config.train.compile == "auto" and compiling.can_gain(step.model)
        self._compile_next = False
        self._replay: CudaGraphStep | None = None
        self._shapes: set[Hashable] = set()  # Those that the present code has run.
        self._steady = True  # Whether no step since the last log has had to prepare a shape.

    @property
    def settings(self) -> dict[str, str]:
        return {"compiled": str(self._compiled), "cuda_graphs": str(self._uses_graphs)}

    @property
    def _uses_graphs(self) -> bool:
        return self._graphed and not (self._replay and self._replay.failed)

    def __call__(self, batch: Batch, number: int, lr: float) -> Tensor:
        self._watch.lap("steps")
        # By the step's number, so that a resumed run computes what an unbroken one does.
        if number and not self._started:
            self.start(batch)
        if self._compile_next:
            self._compile(batch)
        recorded = len(self._replay.graphs) if self._replay else 0
        result = (self._replay or self._step)(batch, number, lr)
        # The first step of a shape compiles its blocks and kernels, and has cuDNN tune its own.
        prepared = (self._on_gpu or self._compiled) and batch.shapes not in self._shapes
        prepared |= self._replay is not None and len(self._replay.graphs) != recorded
        self._shapes.add(batch.shapes)
        self._steady &= not prepared
        self._watch.lap("compiling" if prepared else "steps")
        return result

    def start(self, batch: Batch) -> None:
        """Turns on what is known to pay before any step has been timed."""
        step, self._started = self._step, True
        if self._on_gpu:
            fault = kernel_error(step.group.device, DTYPES[step.precision])
            step.use_ctc_kernels = not fault
            if fault := step.group.first_fault(fault):
                self._graphed = False
                self._notes.append(
                    f"Using PyTorch's CTC loss and no CUDA graphs, since ours failed: {fault}"
                )
            self._begin_afresh()
        warm = self._undecided and all(
            step.group.gather(compiling.is_cached(step.model, step.precision))
        )
        if warm or step.config.train.compile is True:
            self._compile(batch)

    def reconsider(self, step_seconds: float, steps_left: float) -> None:
        """Compiles before the next step, if the steps that are left will win that time back."""
        steady, self._steady = self._steady, True
        if self._undecided:
            pays = steady and compiling.pays(self._step.model, step_seconds * steps_left)
            self._compile_next = self._step.group.gather(pays)[0]

    def _compile(self, batch: Batch) -> None:
        step, self._undecided, self._compile_next = self._step, False, False
        self._graphed, self._replay = self._uses_graphs, None  # They hold the uncompiled kernels.
        fault = compiling.compile_blocks(step.model, batch.parts[0], step.precision)
        if fault := step.group.first_fault(fault):
            self._notes.append(f"Training uncompiled, and so slower: {fault}.")
        self._compiled = not fault
        self._begin_afresh()

    def _begin_afresh(self) -> None:
        """The step's code has changed, so each shape is new to it."""
        if self._graphed:
            self._replay = CudaGraphStep(self._step, CudaRecorder(), self._notes)
        self._shapes.clear()
        self._watch.lap("compiling")
