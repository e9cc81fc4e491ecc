"""CTC's loss, and its limit on a label's length."""

import operator
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.errors import first_line
from raytrain_ocr.vocab import BLANK

# Above this, most of the time of PyTorch's loss on a CPU goes to classes that no label holds.
_MANY_CLASSES = 1000


def frames_needed(ids: list[int]) -> int:
    """A blank must part each pair of equal neighbours."""
    return len(ids) + sum(map(operator.eq, ids, ids[1:]))


def classified_losses(
    frames: Tensor,
    classifier: nn.Linear,
    labels: Labels,
    skip_unalignable: bool = False,
    use_kernels: bool = False,
) -> Tensor:
    """Each sample's loss, from features of (batch, frames, dim)."""
    # Before Ampere, Triton leaves the tensor cores idle, and the plain classifier is the faster.
    if use_kernels and torch.cuda.get_device_capability(frames.device) >= (8, 0):
        from raytrain_ocr.models.ctc.lattice_kernel import fused_losses

        losses = fused_losses(frames, classifier, labels)
        return losses.masked_fill(losses.isinf(), 0) if skip_unalignable else losses
    if frames.is_cpu and classifier.out_features > _MANY_CLASSES:
        return ctc_losses(*_with_other_classes_as_one(frames, classifier, labels), skip_unalignable)
    return ctc_losses(classifier(frames), labels, skip_unalignable, use_kernels)


def ctc_losses(
    logits: Tensor, labels: Labels, skip_unalignable: bool = False, use_kernels: bool = False
) -> Tensor:
    """Each sample's loss, from logits of (batch, frames, classes)."""
    if not use_kernels:
        return _plain_losses(logits, labels, skip_unalignable)
    from raytrain_ocr.models.ctc.lattice_kernel import lattice_losses

    losses = lattice_losses(logits, labels)
    return losses.masked_fill(losses.isinf(), 0) if skip_unalignable else losses


@cache
def kernel_error(device: torch.device, dtype: torch.dtype) -> str | None:
    """Tries the Triton kernels against PyTorch's loss. Says why they must not be used, if so."""
    try:
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            _compare_kernels(device, dtype)
    except Exception as error:  # No Triton, no C compiler, an old card, a wrong result.
        return first_line(error)
    return None


def _compare_kernels(device: torch.device, dtype: torch.dtype) -> None:
    from raytrain_ocr.models.ctc.lattice_kernel import fused_losses

    rng = torch.Generator().manual_seed(0)
    frames, weight, bias = (
        torch.randn(shape, generator=rng).div(2).to(device, dtype).float()
        for shape in [(3, 24, 48), (150, 48), (150,)]
    )
    frames.requires_grad_()
    classifier = nn.Linear(48, 150, device="meta")
    classifier.weight, classifier.bias = nn.Parameter(weight), nn.Parameter(bias)
    labels = Labels.of([[], [3] * 12, [1, 1, 2, 149] * 4], [True] * 3).to(device)
    fused = fused_losses(frames.to(dtype), classifier, labels)
    plain = _plain_losses(classifier(frames), labels, False)
    inputs = (frames, *classifier.parameters())
    results = [(losses, *torch.autograd.grad(losses.sum(), inputs)) for losses in (fused, plain)]
    for ours, expected in zip(*results, strict=True):
        difference = float((ours - expected).detach().norm() / expected.detach().norm())
        if not difference < 1e-3 + 2 * torch.finfo(dtype).eps:
            raise ArithmeticError(f"in {dtype} it differs from PyTorch's by {difference:.1%}")


def _with_other_classes_as_one(
    frames: Tensor, classifier: nn.Linear, labels: Labels
) -> tuple[Tensor, Labels]:
    """The same loss over fewer classes: those that the batch holds, and one for all the rest."""
    own, ids = F.pad(labels.ids, (1, 0), value=BLANK).unique(return_inverse=True)
    logits = F.linear(frames, classifier.weight[own], classifier.bias[own])
    # Not -inf, which gives NaN if the batch holds every class.
    others = classifier.bias.index_fill(0, own, -1e30)
    with torch.autocast("cpu", enabled=False):
        rest = _LogSum.apply(frames.flatten(0, 1).float(), classifier.weight, others)
    logits = torch.cat([logits.float(), rest.view(*frames.shape[:2], 1)], 2)
    return logits, labels._replace(ids=ids[:, 1:])


class _LogSum(torch.autograd.Function):
    """A linear layer's log-sum-exp, in one buffer that the backward pass only multiplies."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        logits = F.linear(rows, weight, bias)
        top = logits.amax(1, keepdim=True)
        sums = logits.sub_(top).exp_().sum(1, keepdim=True)
        context.save_for_backward(rows, weight, logits, sums)
        return top + sums.log()

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, weight, terms, sums = context.saved_tensors
        scales = outer[0] / sums
        return terms @ weight * scales, terms.T @ (rows * scales), (scales.T @ terms)[0]


def _plain_losses(logits: Tensor, labels: Labels, skip_unalignable: bool) -> Tensor:
    log_probs = logits.float().log_softmax(2).transpose(0, 1)
    frames = torch.full((logits.shape[0],), logits.shape[1])
    return F.ctc_loss(
        log_probs, labels.ids, frames, labels.lengths, BLANK, "none", skip_unalignable
    )
