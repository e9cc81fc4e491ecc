"""Finds the characters of a predicted text that the model is not sure of.

Each doubtful choice is replaced by the model's second choice, and the two texts are compared. So
the result is in reading order, whatever the direction of the text and the length of its tokens.
"""

from collections.abc import Iterable

import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from raytrain_ocr.config import CtcConfig
from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.inference.reader import Reader
from raytrain_ocr.models.ctc.decoding import collapse
from raytrain_ocr.models.recognizer import Outputs
from raytrain_ocr.models.vit.model import Vit
from raytrain_ocr.vocab import BLANK

DOUBTFUL_BELOW = 0.9


def find_doubts(reader: Reader, outputs: Outputs, texts: list[str]) -> list[list[int]]:
    """Returns the doubtful positions of each text. TrOCR and an exported ViT show none."""
    model, rivals = reader.model, list[tuple[list[int], ...]]()
    if isinstance(reader.config.model, CtcConfig):
        # The best path is a rival too, because n-grams may have overruled it.
        (logits,) = outputs
        rivals = list(zip(*map(collapse, _two_choices(logits)), strict=True))
    elif isinstance(model, Vit):
        labels = Labels.of(list(map(model.vocab.encode, texts)), [True] * len(texts))
        choices = _two_choices(model.logits(outputs, labels.to(model.device)))
        rivals = [
            tuple([i for i in ids[line, :length].tolist() if i != BLANK] for ids in choices)
            for line, length in enumerate(labels.lengths + 1)
        ]
    return [
        differences(text, map(model.vocab.decode, others))
        for text, others in zip(texts, rivals or [()] * len(texts), strict=True)
    ]


def differences(text: str, others: Iterable[str]) -> list[int]:
    """Returns the positions at which any other text differs. A gap marks the next character."""
    edits = (edit for other in others for edit in Levenshtein.editops(text, other))
    return sorted({min(edit.src_pos, len(text) - 1) for edit in edits if text})


def _two_choices(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the best classes, (batch, steps), and a copy with the second where unsure."""
    probabilities, classes = logits.float().softmax(2).topk(2)
    best, second = classes.unbind(2)
    return best, torch.where(probabilities[..., 0] < DOUBTFUL_BELOW, second, best)
