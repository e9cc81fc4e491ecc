"""The base class of the networks that classify a sequence of frames, and are trained with CTC."""

import math
from abc import abstractmethod
from typing import Any

from torch import Tensor, nn

from raytrain_ocr.data.loading.batch import Images, Labels
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.decoding.ctc import CtcDecoder
from raytrain_ocr.decoding.decoded import Outputs, TextDecoder
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.networks.ctc.loss import classified_losses, ctc_losses, frames_needed
from raytrain_ocr.networks.ctc.risk import risk_losses
from raytrain_ocr.networks.network import Loss
from raytrain_ocr.networks.operations import linear
from raytrain_ocr.networks.recognizer import Features, Recognizer

# With many classes, 64 wide lines would need gigabytes for their logits, and would be slower.
MANY_CLASSES, MANY_CLASSES_PIXELS = 1000, 8 * 48 * 320
MOST_LOGITS = 2**26  # Those of a batch. Its decoder needs as many probabilities.


class CtcRecognizer(Recognizer):
    """A subclass has `encode`, `frames` and a `classifier`. Loss, decoding and export follow.

    The first of its features is the frames, (batch, frames, dim). The classifier maps dim to
    `vocab.classes`.
    """

    classifier: nn.Linear
    trained_classes: Tensor | None = None  # If it is set, no other class needs its gradient.
    label_multiple = 127  # Padding costs CTC next to nothing, so a bucket has one length.

    @abstractmethod
    def frames(self, width: int) -> int:
        """Returns the number of frames for a canvas of this width."""

    def loss(self, features: Features, labels: Labels) -> Loss:
        """Sums each sample's CTC loss, or while it `refines` its expected edit distance."""
        frames, kernels = features[0], self.use_kernels
        if self.refines:
            return _summed(risk_losses(self.classify(frames), labels, kernels), labels)
        losses = classified_losses(
            frames, self.classifier, labels, use_kernels=kernels, trained=self.trained_classes
        )
        return _summed(losses, labels)

    def outputs(self, features: Features) -> Outputs:
        """Returns the logits, (batch, frames, classes)."""
        return (self.classify(features[0]),)

    def build_decoder(self, language: LanguageModel | None = None) -> TextDecoder:
        return CtcDecoder(self.config, self.vocab, language or LanguageModel())

    def loss_of_outputs(self, outputs: Outputs, labels: Labels) -> Loss:
        return _summed(ctc_losses(outputs[0], labels), labels)

    def classify(self, frames: Tensor) -> Tensor:
        return linear(frames, self.classifier.weight, self.classifier.bias)

    def fault_in(self, features: Features, canvas: Size) -> str | None:
        shape, dim = (*features[0].shape,), self.classifier.in_features
        if len(shape) != 3 or shape[2] != dim:
            return f"must return frames of (batch, frames, {dim}) from `encode`, and not {shape}"
        if (claimed := self.frames(canvas[1])) > shape[1]:
            return f"has {shape[1]} frames for a width of {canvas[1]}, but `frames` says {claimed}"
        return None

    def too_long(self, ids: list[int], canvas: Size) -> str | None:
        needed, frames = frames_needed(ids), self.frames(canvas[1])
        if needed <= frames:
            return None
        fix = self.how_to_add_frames(canvas)
        return f"CTC needs {needed} frames for it and has {frames}; for more, {fix}"

    def how_to_add_frames(self, canvas: Size) -> str:
        if canvas[1] < max(width for _, width in self.image.sizes):
            return "raise model.image.widen"
        return "put a wider size in model.image.sizes"

    def uniform_loss(self, canvas: Size) -> float:
        return self.frames(canvas[1]) * math.log(self.vocab.classes)

    def batch_limits(self, canvas: Size) -> tuple[int, int]:
        smallest, largest = super().batch_limits(canvas)
        if self.vocab.classes <= MANY_CLASSES:
            return smallest, largest
        smallest = max(min(MANY_CLASSES_PIXELS // math.prod(canvas), smallest), 2)
        return smallest, min(MOST_LOGITS // (self.frames(canvas[1]) * self.vocab.classes), largest)

    def onnx_graph(self) -> Any:
        from raytrain_ocr.networks.tracing import trace_prediction

        return trace_prediction(self, self.infer, ["logits"], any_width=True)

    def export_difference(self, images: Images, exported: list[Tensor]) -> float:
        """Returns the largest difference in a frame's probabilities."""
        expected, (actual,) = self.classifier(self.encode(images)[0]), exported
        if expected.shape != actual.shape:
            return math.inf
        return (expected.softmax(2) - actual.softmax(2)).abs().max().item()


def _summed(losses: Tensor, labels: Labels) -> Loss:
    return Loss((losses * labels.weights).sum(), labels.weights.sum())
