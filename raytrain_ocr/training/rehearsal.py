"""Keeps a pretrained model from forgetting the characters that the user's labels lack.

On images of other text, the features and the predictions must stay those of the base (Learning
without Forgetting: Li and Hoiem, 2016; https://arxiv.org/abs/1606.09282). The classifier's rows of
those characters stay as they are.
"""

import copy
from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.data.loading.loader import REHEARSAL_LINES
from raytrain_ocr.networks.ctc.recognizer import CtcRecognizer
from raytrain_ocr.text.vocab import BLANK

_BASE = "base:"  # This prefix is in stored checkpoints.
# The weights of the two losses of each frame, beside the CTC loss of a line. The features keep the
# characters apart. The predictions keep the blank and the new characters from taking their place.
FEATURE_WEIGHT, PREDICTION_WEIGHT = 0.14, 0.07
# The base reads so many consecutive lines at once. The blocks are fixed, since rounding may depend
# on a batch, and a resumed run must get the same features.
BLOCK = 32


class Rehearsal:
    """Holds each line, and the base's features of it, from the first step that needs them.

    Args:
        model: The base is a copy of it as it is now. `state` restores that for a resumed run.
        counts: How often each class occurs in the training labels.
    """

    def __init__(self, model: CtcRecognizer, counts: Mapping[int, int]) -> None:
        # This import is here because matplotlib is slow to import.
        from raytrain_ocr.data.synth.rehearsal import RehearsalLines

        self._model, self._weight = model, model.config.rehearsal
        self._base = copy.deepcopy(model).requires_grad_(False)
        device, tokens = model.device, model.vocab.tokens
        self._is_trained = torch.zeros(model.vocab.classes, device=device)
        model.trained_classes = torch.tensor([BLANK, *counts], device=device)
        self._is_trained[model.trained_classes] = 1

        by_token = {tokens[index - 1]: count for index, count in counts.items()}
        self._lines = lines = RehearsalLines(tokens, by_token, height=model.image.sizes[0][0])
        frames = model.frames(lines.size[1]), model.classifier.in_features
        self._pixels = torch.empty(
            REHEARSAL_LINES, *lines.size, 3, dtype=torch.uint8, device=device
        )
        self._features = torch.empty(REHEARSAL_LINES, *frames, device=device)
        self._blocks: set[int] = set()

    def prepare(self, numbers: Iterable[int]) -> None:
        """Draws those of these lines that are new, and has the base read them."""
        for block in sorted({number // BLOCK for number in numbers} - self._blocks):
            start, end = block * BLOCK, (block + 1) * BLOCK
            self._pixels[start:end] = torch.from_numpy(self._lines.gather(range(start, end)))
            (self._features[start:end],) = self._base.encode(_unpadded(self._pixels[start:end]))
            self._blocks.add(block)

    def loss(self, numbers: Tensor, weights: Tensor) -> Tensor:
        """Returns the summed loss of prepared lines. Both arguments are (lines,)."""
        (frames,) = self._model.encode(_unpadded(self._pixels[numbers]))
        expected = self._features[numbers]
        log_probs = self._model.classify(frames).log_softmax(2, dtype=torch.float32)
        targets = self._base.classify(expected).log_softmax(2, dtype=torch.float32)
        divergences = F.kl_div(log_probs, targets, reduction="none", log_target=True).sum(2)
        distances = (frames - expected).square().mean(2)
        losses = FEATURE_WEIGHT * distances + PREDICTION_WEIGHT * divergences
        return self._weight * (losses.sum(1) * weights).sum()

    def keep_other_classes(self) -> None:
        """Zeroes their gradient. It is tiny, but Adam would make a full step of it, always down."""
        for parameter in self._model.classifier.parameters():
            if parameter.grad is not None:
                parameter.grad.movedim(0, -1).mul_(self._is_trained)

    def state(self) -> dict[str, Tensor]:
        return {_BASE + name: tensor for name, tensor in self._base.state_dict().items()}


def _unpadded(pixels: Tensor) -> Images:
    return Images(pixels, pixels.new_full((len(pixels), 2), max(pixels.shape), dtype=torch.int64))
