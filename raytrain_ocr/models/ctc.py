"""CTC: its loss, its limit on a label's length, and best-path decoding."""

import operator
from functools import cache
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_ocr.data.batch import Labels
from raytrain_ocr.models.recognizer import Prediction
from raytrain_ocr.vocab import BLANK, Vocabulary


def frames_needed(ids: list[int]) -> int:
    """A blank must part each pair of equal neighbours."""
    return len(ids) + sum(map(operator.eq, ids, ids[1:]))


def classified_losses(
    frames: Tensor, classifier: nn.Linear, labels: Labels, skip_unalignable: bool = False
) -> Tensor:
    """Each sample's loss, from features of (batch, frames, dim)."""
    return ctc_losses(classifier(frames), labels, skip_unalignable)


def ctc_losses(logits: Tensor, labels: Labels, skip_unalignable: bool = False) -> Tensor:
    """Each sample's loss, from logits of (batch, frames, classes)."""
    if not (logits.is_cuda and logits.requires_grad) or kernel_fault(logits.device):
        return _plain_losses(logits, labels, skip_unalignable)
    from raytrain_ocr.models.ctc_kernel import lattice_losses

    losses = lattice_losses(logits, labels)
    return losses.masked_fill(losses.isinf(), 0) if skip_unalignable else losses


@cache
def kernel_fault(device: torch.device) -> str | None:
    """Tries the Triton kernel against PyTorch's loss. Says why it must not be used, if so."""
    logits = torch.randn(4, 48, 9, generator=torch.Generator().manual_seed(0))
    logits = logits.to(device).requires_grad_()
    labels = Labels.of([[], [1, 1, 2], [3] * 24, [1, 2, 3, 4] * 10], [True] * 4).to(device)
    try:
        from raytrain_ocr.models.ctc_kernel import lattice_losses

        both = lattice_losses(logits, labels), _plain_losses(logits, labels, False)
        results = [(losses, *torch.autograd.grad(losses.sum(), logits)) for losses in both]
        torch.testing.assert_close(results[0], results[1], rtol=1e-3, atol=1e-3)
    except Exception as error:  # No Triton, no C compiler, an old card, a wrong result.
        return str(error).strip().partition("\n")[0][:200] or type(error).__name__
    return None


def _plain_losses(logits: Tensor, labels: Labels, skip_unalignable: bool) -> Tensor:
    log_probs = logits.float().log_softmax(2).transpose(0, 1)
    frames = torch.full((logits.shape[0],), logits.shape[1])
    return F.ctc_loss(
        log_probs, labels.ids, frames, labels.lengths, BLANK, "none", skip_unalignable
    )


def best_path(logits: Tensor, vocab: Vocabulary) -> list[Prediction]:
    # Only indices and one number a sample leave the device, however many classes there are.
    paths = logits.argmax(2).tolist()
    readings = [[index for index, _ in groupby(path) if index != BLANK] for path in paths]
    labels = Labels.of(readings, [True] * len(readings)).to(logits.device)
    confidences = ctc_losses(logits, labels).neg().exp().nan_to_num(0).clamp(max=1).tolist()
    return [Prediction(vocab.decode(ids), p) for ids, p in zip(readings, confidences, strict=True)]
