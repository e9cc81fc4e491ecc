"""Runs each fast path and its plain equivalent on random data, and compares results and speed."""

import io
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from PIL import Image

from raytrain_ocr.config import Config
from raytrain_ocr.data.images import decode, decode_checked
from raytrain_ocr.data.loading.augment import DRAWS
from raytrain_ocr.data.loading.batch import Images, Labels
from raytrain_ocr.data.loading.loader import Batch, MicroBatch
from raytrain_ocr.errors import describe
from raytrain_ocr.networks.ctc.loss import classified_losses, ctc_losses, kernel_error
from raytrain_ocr.networks.cuda_graph import CudaRecorder
from raytrain_ocr.networks.recognizer import Recognizer
from raytrain_ocr.runs.checkpoint import Checkpoint
from raytrain_ocr.training.acceleration.compiling import compile_step, in_a_long_run
from raytrain_ocr.training.acceleration.cuda_graph_step import EAGER_STEPS_PER_SHAPE, CudaGraphStep
from raytrain_ocr.training.acceleration.memory import largest_micro_batch
from raytrain_ocr.training.diagnostics.machine_checks import Check
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.hardware import (
    DTYPES,
    autocast,
    prepare_process,
    resolve_precision,
    seconds_per_call,
)
from raytrain_ocr.training.step import Step
from raytrain_ocr.training.weight_transfer import initialize_from

CLASSES, CTC_CLASSES = 100, 6625
_SLOWER = "Training goes on without it."


class Mismatch(Exception):
    """A fast path that has failed its own check."""


def fast_path_checks(config: Config, device: torch.device) -> Iterator[Check]:
    """Yields one check for each fast path. As in a run, each is added to those before it."""
    prepare_process(device)
    on_gpu, trial = device.type == "cuda", _Trial(config, device)
    compiles = in_a_long_run(config.train.compile, device)
    graphs = on_gpu and config.train.graph and trial.model.is_capturable
    decodes = on_gpu and type(trial.model).replayed_decoding is not Recognizer.replayed_decoding
    triton = f"Triton needs gcc and python3-dev. {_SLOWER}"
    paths: list[tuple[str, bool, Callable[[], float], str]] = [
        ("JPEG decoding", True, _jpeg, "Reinstall opencv-python-headless and pillow."),
        ("half precision", trial.precision != "fp32", trial.half, "Set train.precision=fp32."),
        ("CTC loss", True, trial.ctc, triton if on_gpu else "Reinstall PyTorch."),
        ("compiled blocks", compiles, trial.compiled, f"See the compiler's row. {_SLOWER}"),
        ("CUDA graph", graphs, trial.graph, _SLOWER),
        ("formula decoding", decodes, trial.decoding, _SLOWER),
    ]
    for name, used, speed_up, fix in paths:
        try:
            if used:
                yield Check(name, "ok", f"agrees with the plain path; {speed_up():.2f}x its speed")
            else:
                yield Check(name, "unused", "not used by this config on this device")
        except Exception as error:
            detail = str(error) if isinstance(error, Mismatch) else describe(error)
            # A path that falls back by itself only makes training slower.
            yield Check(name, "slow" if fix.endswith(_SLOWER) else "failed", detail, fix)


class _Trial:
    """The config's model, and a micro-batch of median size. Each check returns a speed-up."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device = config, device
        self.precision = resolve_precision(config.train.precision, device)
        self.model = config.model.build(config.model.vocabulary(map(str, range(CLASSES))))
        if source := config.train.base:  # A pretrained network may overflow without them.
            initialize_from(self.model, config.model, Checkpoint.find(source))
        self.model.place(device)
        image, rng = self.model.image, torch.Generator().manual_seed(0)
        canvas = image.sizes[len(image.sizes) // 2]
        most = min(config.train.batch_size, 256 if device.type == "cuda" else 8)
        label = Labels.of([[1]], [True])
        count = largest_micro_batch(self.model, canvas, label, "fp32", most, gpu_share=0.5)
        pixels = torch.randint(256, (count, *canvas, image.channels), generator=rng).byte()
        images = Images(pixels, torch.tensor([canvas] * count)).to(device)
        labels = Labels.of([[1]] * count, [True] * count).to(device)
        self.part = MicroBatch(images, labels, torch.rand(count, DRAWS, generator=rng).to(device))
        self.batch = Batch([self.part], count, canvas)
        self.step = Step(self.model, config, self.precision, DistributedContext(device))

    def half(self) -> float:
        full = Step(self.model, self.config, "fp32", DistributedContext(self.device))
        losses = [float(step(self.batch, 0, 0.0).loss) for step in (self.step, full)]
        # A pretrained model's loss is small, and rounding does not shrink with it.
        allowed = 0.01 * self.model.uniform_loss(self.batch.canvas)
        if not np.isclose(losses[0], losses[1], rtol=0.05, atol=allowed):
            raise Mismatch(f"the loss is {losses[0]:.4g}, and {losses[1]:.4g} in fp32")
        return self._seconds(full) / self._seconds(self.step)

    def ctc(self) -> float:
        frames = torch.randn(len(self.part.draws), 40, 96, device=self.device, requires_grad=True)
        classifier = torch.nn.Linear(96, CTC_CLASSES, device=self.device)

        def gradient(fused: bool) -> torch.Tensor:
            with autocast(self.precision, self.device):
                if fused:
                    losses = classified_losses(
                        frames, classifier, self.part.labels, use_kernels=frames.is_cuda
                    )
                else:
                    losses = ctc_losses(classifier(frames), self.part.labels)
            return torch.autograd.grad(losses.sum(), frames)[0]

        plain = gradient(False)
        plain_seconds = seconds_per_call(partial(gradient, False), self.device)
        if frames.is_cuda and (problem := kernel_error(self.device, DTYPES[self.precision])):
            raise Mismatch(problem)
        self.model.use_kernels = frames.is_cuda
        if not (gradient(True) - plain).norm() < 0.05 * plain.norm():
            raise Mismatch("its gradient differs from that of PyTorch's loss")
        return plain_seconds / seconds_per_call(partial(gradient, True), self.device)

    def compiled(self) -> float:
        plain = self._seconds(self.step)
        graphed = self.model.use_kernels and self.config.train.graph
        if problem := compile_step(self.step, self.part, {}, graphed).why_not:
            raise Mismatch(problem)
        return plain / self._seconds(self.step)

    def graph(self) -> float:
        notes: list[str] = []
        replay = CudaGraphStep(self.step, CudaRecorder(), notes)
        for number in range(EAGER_STEPS_PER_SHAPE + 10):  # fp16 may skip its first updates.
            replay(self.batch, number, 1e-5)
        if not replay.graphs:
            raise Mismatch(notes[0] if notes else "every update was skipped")
        return self._seconds(self.step) / self._seconds(replay)

    @torch.no_grad()
    def decoding(self) -> float:
        search = self.model.eval().replayed_decoding(self.part.images)
        assert search
        plain, graphed = (
            seconds_per_call(partial(search, way), self.device) for way in (False, True)
        )
        return plain / graphed

    def _seconds(self, step: Callable[[Batch, int, float], object]) -> float:
        return seconds_per_call(partial(step, self.batch, 0, 1e-5), self.device)


def _jpeg() -> float:
    file, noise = io.BytesIO(), np.random.default_rng(0).integers(0, 256, (4, 32, 3), np.uint8)
    Image.fromarray(noise).resize((256, 32)).save(file, "JPEG")
    plain, fast = (partial(way, file.getvalue(), 3) for way in (decode, decode_checked))
    if not np.array_equal(plain(), fast()):
        raise Mismatch("OpenCV and Pillow decode the same file to other pixels")
    cpu = torch.device("cpu")
    return seconds_per_call(plain, cpu) / seconds_per_call(fast, cpu)
