"""Keeps a pretrained model from forgetting the characters that the user's labels lack.

On images of other text, the features and the predictions must stay those of the base (Learning
without Forgetting: Li and Hoiem, 2016; https://arxiv.org/abs/1606.09282). The classifier's rows of
those characters stay as they are.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.models.ctc.recognizer import CtcRecognizer

_BASE = "base:"  # This prefix is in stored checkpoints.
# The weights of the two losses of each frame, beside the CTC loss of a line. The features keep the
# characters apart. The predictions keep the blank and the new characters from taking their place.
FEATURE_WEIGHT, PREDICTION_WEIGHT = 0.14, 0.07


class Rehearsal:
    def __init__(self, model: CtcRecognizer, trained_classes: list[int]) -> None:
        """The base is a copy of `model` as it is now. `state` restores it for a resumed run."""
        self._model, self._weight = model, model.config.rehearsal
        self._base = copy.deepcopy(model).requires_grad_(False)
        self._is_trained = torch.zeros(model.vocab.classes, device=model.device)
        self._is_trained[trained_classes] = 1

    def loss(self, pixels: Tensor, weights: Tensor) -> Tensor:
        """Returns the summed loss of pixels, (lines, height, width, 3), with weights, (lines,)."""
        extents = pixels.new_full((len(pixels), 2), max(pixels.shape), dtype=torch.int64)
        images = Images(pixels, extents)  # No part of these images is padding.
        (frames,), (expected,) = self._model.encode(images), self._base.encode(images)
        log_probs = self._model.classifier(frames).float().log_softmax(2)
        targets = self._base.classifier(expected).float().log_softmax(2)
        divergences = F.kl_div(log_probs, targets, reduction="none", log_target=True).sum(2)
        distances = (frames.float() - expected.float()).square().mean(2)
        losses = FEATURE_WEIGHT * distances + PREDICTION_WEIGHT * divergences
        return self._weight * (losses.sum(1) * weights).sum()

    def keep_other_classes(self) -> None:
        """Zeroes their gradient. It is tiny, but Adam would make a full step of it, always down."""
        for parameter in self._model.classifier.parameters():
            if parameter.grad is not None:
                parameter.grad.movedim(0, -1).mul_(self._is_trained)

    def state(self) -> dict[str, Tensor]:
        return {_BASE + name: tensor for name, tensor in self._base.state_dict().items()}
