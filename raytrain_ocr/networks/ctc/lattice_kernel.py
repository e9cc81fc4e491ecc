"""CTC's forward-backward algorithm in Triton.

PyTorch's own loss reads the label lengths on the host, which makes the host wait for the GPU.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.networks.ctc.classifier_kernel import label_log_probs
from raytrain_ocr.text.vocab import BLANK

# Stands for log(0). It is finite, so that subtracting it from itself does not give NaN.
_LOG_ZERO = tl.constexpr(-1e30)
_FEWEST_STATES = 256  # So one binary serves all labels of up to 127 tokens.


def lattice_losses(logits: Tensor, labels: Labels) -> Tensor:
    """Returns each sample's loss, (batch,), for logits of (batch, frames, classes).

    A label that cannot be aligned has an infinite loss and a gradient of 0.
    """
    states, logits = _extended_labels(labels), logits.float()
    label_logits = logits.gather(2, states[:, None].expand(-1, logits.shape[1], -1))
    emissions = label_logits - logits.logsumexp(2, keepdim=True)
    return _Lattice.apply(emissions.contiguous(), states, labels.lengths)


def fused_losses(frames: Tensor, classifier: nn.Linear, labels: Labels) -> Tensor:
    """Returns `lattice_losses` of `classifier(frames)`. `frames` is (batch, frames, dim)."""
    states = _extended_labels(labels)
    return _Lattice.apply(label_log_probs(frames, classifier, states), states, labels.lengths)


def _extended_labels(labels: Labels) -> Tensor:
    """Returns (batch, 2 * length + 1): each label with a blank before and after every token."""
    states = labels.ids.new_full((len(labels.ids), 2 * labels.ids.shape[1] + 1), BLANK)
    states[:, 1::2] = labels.ids
    return states


class _Lattice(torch.autograd.Function):
    """Maps the states' log-probabilities, (batch, frames, states), to losses, (batch,)."""

    @staticmethod
    def forward(ctx: Any, emissions: Tensor, states: Tensor, lengths: Tensor) -> Tensor:
        batch, frames, width = emissions.shape
        losses, gradients = emissions.new_empty(batch), torch.zeros_like(emissions)
        block = max(triton.next_power_of_2(width), _FEWEST_STATES)
        _forward_backward[(batch,)](
            emissions, states, lengths, losses, gradients, frames, width, block
        )
        ctx.save_for_backward(gradients)
        return losses

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None, None]:
        (grad_output,), (gradients,) = grad_outputs, ctx.saved_tensors
        return gradients * grad_output[:, None, None], None, None


@triton.jit
def _transition(
    scores: tl.tensor,
    one_away: tl.tensor,
    two_away: tl.tensor,
    may_step: tl.tensor,
    may_skip: tl.tensor,
) -> tl.tensor:
    """Returns the log-sum of three moves: staying, stepping one state, and skipping a blank."""
    step = tl.where(may_step, tl.gather(scores, one_away, 0), _LOG_ZERO)
    skip = tl.where(may_skip, tl.gather(scores, two_away, 0), _LOG_ZERO)
    top = tl.maximum(scores, tl.maximum(step, skip))
    return top + tl.log(tl.exp(scores - top) + tl.exp(step - top) + tl.exp(skip - top))


@triton.jit(do_not_specialize=["frames", "width"])
def _forward_backward(
    emissions: tl.tensor,
    states: tl.tensor,
    lengths: tl.tensor,
    losses: tl.tensor,
    gradients: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Runs one program per sample: the alpha pass gives the loss, the beta pass the gradient."""
    sample, state = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    last = 2 * tl.load(lengths + sample)
    valid = state <= last
    token = tl.load(states + sample * width + state, valid, 0)
    cells = sample * frames * width + state

    before, two_before = tl.maximum(state - 1, 0), tl.maximum(state - 2, 0)
    skips_here = (state >= 2) & (token != tl.gather(token, two_before, 0))
    alpha = tl.where(state == 0, 0.0, _LOG_ZERO)
    for frame in range(frames):
        arrived = _transition(alpha, before, two_before, state >= 1, skips_here)
        tl.store(gradients + cells + frame * width, arrived, valid)
        alpha = tl.where(
            valid, arrived + tl.load(emissions + cells + frame * width, valid, 0), _LOG_ZERO
        )
    ends = tl.where(valid & (state >= last - 1), alpha, _LOG_ZERO)
    top = tl.max(ends, 0)
    total = top + tl.log(tl.sum(tl.exp(ends - top), 0))
    impossible = total < _LOG_ZERO / 2  # False for NaN, which must reach the loss.
    tl.store(losses + sample, tl.where(impossible, float("inf"), -total))
    tl.debug_barrier()

    after, two_after = tl.minimum(state + 1, BLOCK - 1), tl.minimum(state + 2, BLOCK - 1)
    skips_on = (state + 2 <= last) & (token != tl.gather(token, two_after, 0))
    beta = tl.where(state == last, 0.0, _LOG_ZERO)
    for done in range(frames):
        here = cells + (frames - 1 - done) * width
        left = _transition(beta, after, two_after, state < last, skips_on)
        beta = tl.where(valid, left + tl.load(emissions + here, valid, 0), _LOG_ZERO)
        visits = tl.load(gradients + here, valid, _LOG_ZERO) + beta - total
        tl.store(gradients + here, -tl.exp(tl.where(impossible, _LOG_ZERO, visits)), valid)
