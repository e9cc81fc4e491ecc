"""Keeps a pretrained model from forgetting the characters that the user's labels lack.

On images of other text, the features must stay those of the base (Learning without Forgetting: Li
and Hoiem, 2016; https://arxiv.org/abs/1606.09282). The classifier's rows of those characters stay
as they are.
"""

import copy
import os

import torch
from torch import Tensor

from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.models.ctc.recognizer import CtcRecognizer

_BASE = "base:"  # This prefix is in stored checkpoints.
WEIGHT = 0.2  # That of the loss with `model.rehearsal: 1`, relative to the CTC loss.
LOGIT = float(os.environ.get("LOGIT", 0))


class Rehearsal:
    def __init__(self, model: CtcRecognizer, trained_classes: list[int]) -> None:
        """The base is a copy of `model` as it is now. `state` restores it for a resumed run."""
        self._model, self._weight = model, WEIGHT * model.config.rehearsal
        self._base = copy.deepcopy(model).requires_grad_(False)
        self._is_trained = torch.zeros(model.vocab.classes, device=model.device)
        self._is_trained[trained_classes] = 1

    def loss(self, pixels: Tensor, weights: Tensor) -> Tensor:
        """Returns the summed loss of pixels, (lines, height, width, 3), with weights, (lines,)."""
        extents = pixels.new_full((len(pixels), 2), max(pixels.shape), dtype=torch.int64)
        images = Images(pixels, extents)  # No part of these images is padding.
        (frames,), (expected,) = self._model.encode(images), self._base.encode(images)
        distances = (frames.float() - expected.float()).square().mean(2).sum(1)
        if LOGIT:
            a, b = self._model.classifier, self._base.classifier
            d = frames @ a.weight[0] + a.bias[0] - expected @ b.weight[0] - b.bias[0]
            distances = distances + LOGIT * d.float().square().sum(1)
        return self._weight * (distances * weights).sum()

    def keep_other_classes(self) -> None:
        """Zeroes their gradient. It is tiny, but Adam would make a full step of it, always down."""
        for parameter in self._model.classifier.parameters():
            if parameter.grad is not None:
                parameter.grad.movedim(0, -1).mul_(self._is_trained)

    def state(self) -> dict[str, Tensor]:
        return {_BASE + name: tensor for name, tensor in self._base.state_dict().items()}
