"""CTC's lattice in Triton. PyTorch's own loss makes the host wait, to read the lengths."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.models.ctc.classifier_kernel import own_log_probs
from raytrain_ocr.vocab import BLANK

# The logarithm of 0, kept finite so that differences of it are not NaN.
_NEVER = tl.constexpr(-1e30)


def lattice_losses(logits: Tensor, labels: Labels) -> Tensor:
    """Each sample's loss. One that cannot be aligned is infinite, and has no gradient."""
    states, logits = _states(labels), logits.float()
    own_columns = logits.gather(2, states[:, None].expand(-1, logits.shape[1], -1))
    emissions = own_columns - logits.logsumexp(2, keepdim=True)
    return _Lattice.apply(emissions.contiguous(), states, labels.lengths)


def fused_losses(frames: Tensor, classifier: nn.Linear, labels: Labels) -> Tensor:
    """`lattice_losses` of `classifier(frames)`, without those logits."""
    states = _states(labels)
    return _Lattice.apply(own_log_probs(frames, classifier, states), states, labels.lengths)


def _states(labels: Labels) -> Tensor:
    """The label, with a blank before, between and after its tokens."""
    states = labels.ids.new_full((len(labels.ids), 2 * labels.ids.shape[1] + 1), BLANK)
    states[:, 1::2] = labels.ids
    return states


class _Lattice(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, emissions: Tensor, states: Tensor, lengths: Tensor) -> Tensor:
        batch, frames, width = emissions.shape
        losses, gradients = emissions.new_empty(batch), torch.zeros_like(emissions)
        block = max(triton.next_power_of_2(width), 32)
        _walk[(batch,)](emissions, states, lengths, losses, gradients, frames, width, block)
        context.save_for_backward(gradients)
        return losses

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, None, None]:
        return context.saved_tensors[0] * outer[0][:, None, None], None, None


@triton.jit
def _arrivals(
    scores: tl.tensor,
    one_away: tl.tensor,
    two_away: tl.tensor,
    may_step: tl.tensor,
    may_skip: tl.tensor,
) -> tl.tensor:
    """The log-sum of staying, stepping from a neighbour, and skipping a blank."""
    step = tl.where(may_step, tl.gather(scores, one_away, 0), _NEVER)
    skip = tl.where(may_skip, tl.gather(scores, two_away, 0), _NEVER)
    top = tl.maximum(scores, tl.maximum(step, skip))
    return top + tl.log(tl.exp(scores - top) + tl.exp(step - top) + tl.exp(skip - top))


@triton.jit
def _walk(
    emissions: tl.tensor,
    states: tl.tensor,
    lengths: tl.tensor,
    losses: tl.tensor,
    gradients: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program a sample: forwards for the loss, then backwards for its gradient."""
    sample, state = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    last = 2 * tl.load(lengths + sample)
    real = state <= last
    token = tl.load(states + sample * width + state, real, 0)
    cells = sample * frames * width + state

    before, two_before = tl.maximum(state - 1, 0), tl.maximum(state - 2, 0)
    skips_here = (state >= 2) & (token != tl.gather(token, two_before, 0))
    alpha = tl.where(state == 0, 0.0, _NEVER)
    for frame in range(frames):
        arrived = _arrivals(alpha, before, two_before, state >= 1, skips_here)
        tl.store(gradients + cells + frame * width, arrived, real)
        alpha = tl.where(
            real, arrived + tl.load(emissions + cells + frame * width, real, 0), _NEVER
        )
    ends = tl.where(real & (state >= last - 1), alpha, _NEVER)
    top = tl.max(ends, 0)
    total = top + tl.log(tl.sum(tl.exp(ends - top), 0))
    impossible = total < _NEVER / 2  # False for NaN, which must reach the loss.
    tl.store(losses + sample, tl.where(impossible, float("inf"), -total))
    tl.debug_barrier()

    after, two_after = tl.minimum(state + 1, BLOCK - 1), tl.minimum(state + 2, BLOCK - 1)
    skips_on = (state + 2 <= last) & (token != tl.gather(token, two_after, 0))
    beta = tl.where(state == last, 0.0, _NEVER)
    for done in range(frames):
        here = cells + (frames - 1 - done) * width
        left = _arrivals(beta, after, two_after, state < last, skips_on)
        beta = tl.where(real, left + tl.load(emissions + here, real, 0), _NEVER)
        visits = tl.load(gradients + here, real, _NEVER) + beta - total
        tl.store(gradients + here, -tl.exp(tl.where(impossible, _NEVER, visits)), real)
