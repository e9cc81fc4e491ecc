"""The CTC loss, and the limit that it puts on a label's length.

Graves et al., 2006: https://www.cs.toronto.edu/~graves/icml_2006.pdf
"""

import operator
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.errors import first_line
from raytrain_ocr.networks.operations import linear
from raytrain_ocr.text.vocab import BLANK

# With more classes than this, PyTorch's CPU loss spends most of its time on classes in no label.
_MANY_CLASSES = 1000


def frames_needed(ids: list[int] | list[str]) -> int:
    """Returns the fewest frames for a label: one per token, and a blank between equal tokens."""
    return len(ids) + sum(map(operator.eq, ids, ids[1:]))


def classified_losses(
    frames: Tensor,
    classifier: nn.Linear,
    labels: Labels,
    skip_unalignable: bool = False,
    use_kernels: bool = False,
    trained: Tensor | None = None,
) -> Tensor:
    """Returns `ctc_losses` of `classifier(frames)`, in the fastest way for the device.

    `frames` is (batch, frames, dim). With the kernels, the full logits are never stored. If
    `trained` lists classes, the weights of the others may get no gradient.
    """
    # Before Ampere, Triton does not use the tensor cores, so the plain classifier is faster.
    if use_kernels and torch.cuda.get_device_capability(frames.device) >= (8, 0):
        from raytrain_ocr.networks.ctc.lattice_kernel import fused_losses

        losses = fused_losses(frames, classifier, labels)
        return losses.masked_fill(losses.isinf(), 0) if skip_unalignable else losses
    if frames.is_cpu and classifier.out_features > _MANY_CLASSES:
        merged = _merge_unused_classes(frames, classifier, labels, trained)
        return ctc_losses(*merged, skip_unalignable)
    return ctc_losses(classifier(frames), labels, skip_unalignable, use_kernels)


def ctc_losses(
    logits: Tensor, labels: Labels, skip_unalignable: bool = False, use_kernels: bool = False
) -> Tensor:
    """Returns each sample's CTC loss, (batch,).

    Args:
        logits: (batch, frames, classes).
        labels: The target of each sample.
        skip_unalignable: Gives a label that needs more frames a loss of 0 instead of infinity.
        use_kernels: Uses the Triton kernels, which `kernel_error` must have checked.
    """
    if not use_kernels:
        return _torch_losses(logits, labels, skip_unalignable)
    from raytrain_ocr.networks.ctc.lattice_kernel import lattice_losses

    losses = lattice_losses(logits, labels)
    return losses.masked_fill(losses.isinf(), 0) if skip_unalignable else losses


@cache
def kernel_error(device: torch.device, dtype: torch.dtype) -> str | None:
    """Checks the Triton kernels against PyTorch's loss. Returns why they failed, or None."""
    try:
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            _compare_kernels(device, dtype)
    except Exception as error:  # No Triton, no C compiler, an old GPU, or a wrong result.
        return first_line(error)
    return None


def _compare_kernels(device: torch.device, dtype: torch.dtype) -> None:
    """Raises an exception unless the kernels give PyTorch's loss and gradients on random data."""
    from raytrain_ocr.networks.ctc.lattice_kernel import fused_losses

    rng = torch.Generator().manual_seed(0)
    frames, weight, bias = (
        torch.randn(shape, generator=rng).div(2).to(device, dtype).float()
        for shape in [(3, 24, 40), (150, 40), (150,)]
    )
    frames.requires_grad_()
    classifier = nn.Linear(40, 150, device="meta")
    classifier.weight, classifier.bias = nn.Parameter(weight), nn.Parameter(bias)
    labels = Labels.of([[], [3] * 12, [1, 1, 2, 149] * 4], [True] * 3).to(device)
    fused = fused_losses(frames.to(dtype), classifier, labels)
    plain = _torch_losses(classifier(frames), labels, False)
    inputs = (frames, *classifier.parameters())
    results = [(losses, *torch.autograd.grad(losses.sum(), inputs)) for losses in (fused, plain)]
    for actual, expected in zip(*results, strict=True):
        difference = float((actual - expected).detach().norm() / expected.detach().norm())
        if not difference < 1e-3 + 2 * torch.finfo(dtype).eps:
            raise ArithmeticError(f"in {dtype} it differs from PyTorch's by {difference:.1%}")


def _merge_unused_classes(
    frames: Tensor, classifier: nn.Linear, labels: Labels, trained: Tensor | None
) -> tuple[Tensor, Labels]:
    """Returns logits and labels that have the same loss with fewer classes.

    The classes in `trained` and in the batch's labels stay, and all the others become one class.
    """
    kept = F.pad(labels.ids, (1, 0), value=BLANK).unique()
    kept = kept if trained is None else torch.cat([kept, trained]).unique()
    logits = F.linear(frames, classifier.weight[kept], classifier.bias[kept])
    # With -inf, the result would be NaN if every class were kept.
    weight, bias = classifier.weight, classifier.bias.index_fill(0, kept, -1e30)
    if trained is not None:
        weight, bias = weight.detach(), bias.detach()
    rest = _LogSum.apply(linear(frames, weight, bias))
    logits = torch.cat([logits.float(), rest], 2)
    return logits, labels._replace(ids=torch.searchsorted(kept, labels.ids))


class _LogSum(torch.autograd.Function):
    """The fp32 log-sum-exp over the last dimension. It overwrites the logits, to spare a copy."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        top = logits.amax(-1, keepdim=True)
        terms = logits.detach().sub_(top).exp_()
        sums = terms.sum(-1, keepdim=True).float()
        ctx.save_for_backward(terms, sums)
        return top + sums.log()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Tensor:
        (grad_output,), (terms, sums) = grad_outputs, ctx.saved_tensors
        return terms.mul_((grad_output / sums).to(terms.dtype))


def _torch_losses(logits: Tensor, labels: Labels, skip_unalignable: bool) -> Tensor:
    log_probs = logits.float().log_softmax(2).transpose(0, 1)
    frames = torch.full((logits.shape[0],), logits.shape[1])
    return F.ctc_loss(
        log_probs, labels.ids, frames, labels.lengths, BLANK, "none", skip_unalignable
    )
