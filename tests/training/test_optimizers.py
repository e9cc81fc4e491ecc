import pytest
import torch

from raytrain_ocr.config import OptimConfig
from raytrain_ocr.training.muon import _NEWTON_SCHULZ, Muon, orthogonalize
from raytrain_ocr.training.optim import learning_rate


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(48, 200), (200, 200)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_their_values(shape, dtype):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(3, *shape), full_matrices=False)
    values = torch.logspace(-1.7, 0, min(shape))
    found = left.mT @ orthogonalize(1e-4 * left * values @ right, dtype).float() @ right.mT
    evened = found.diagonal(dim1=1, dim2=2)
    assert 0.6 < evened.min() < evened.max() < 1.22
    assert (found - evened.diag_embed()).norm() < (
        1e-2 if dtype == torch.float32 else 0.3
    ) * found.norm()


def test_muon_follows_pytorchs_muon(monkeypatch):
    monkeypatch.setattr("raytrain_ocr.training.muon._NEWTON_SCHULZ", [(3.4445, -4.775, 2.0315)] * 5)
    torch.manual_seed(0)
    starts = [torch.randn(shape) for shape in [(24, 16), (8, 40), (16, 24), (24, 16)]]
    ours, theirs = ([torch.nn.Parameter(start.clone()) for start in starts] for _ in range(2))
    group = {"params": ours, "orthogonal": torch.float32}
    muon = Muon([group], 0.01, (0.9, 0.99), weight_decay=0.1)
    muon.grad_scale, muon.found_inf = torch.tensor(4.0), torch.tensor(0.0)
    reference = torch.optim.Muon(theirs, 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for own, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(other)
            own.grad = 4 * other.grad
        muon.step()
        reference.step()
    for own, other, start in zip(ours, theirs, starts, strict=True):
        assert (own - other).norm() < 0.03 * (other - start).norm()  # Theirs works in bf16.


def test_muon_updates_weights_of_one_shape_as_it_would_each_alone():
    torch.manual_seed(0)
    starts = [torch.randn(6, 4, 3, 3), torch.randn(6, 4, 3, 3), torch.randn(9, 5)]
    starts[0] = starts[0].contiguous(memory_format=torch.channels_last)
    weights = [torch.nn.Parameter(start.clone()) for start in starts]
    gradients = [torch.randn(start.shape) * 10**index for index, start in enumerate(starts)]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.clone()
    group = {"params": weights, "orthogonal": torch.float32, "weight_decay": 0}
    muon = Muon([group], torch.tensor(0.5), fused=True)
    muon.grad_scale, muon.found_inf = torch.tensor(1.0), torch.tensor(0.0)
    muon.step()
    for weight, start, gradient in zip(weights, starts, gradients, strict=True):
        x = gradient.flatten(1).double() / gradient.norm()
        for a, b, c in _NEWTON_SCHULZ:
            x = a * x + b * x @ x.T @ x + c * x @ x.T @ x @ x.T @ x
        expected = 0.5 * 0.2 * max(x.shape) ** 0.5 * x.float()
        torch.testing.assert_close((start - weight).flatten(1), expected, rtol=1e-3, atol=1e-4)


def test_schedules():
    def rates(**optim):
        return [learning_rate(OptimConfig(lr=1, warmup=0.2, **optim), n, 20) for n in range(20)]

    assert rates()[:5] == [0.25, 0.5, 0.75, 1, 1]
    assert rates()[12] == pytest.approx(0.5)
    assert 0 < rates()[-1] < 0.01
    assert rates(schedule="onecycle")[1] == pytest.approx((1 + 1 / 25) / 2)
    assert rates(schedule="step", decay_every=0.5)[4:] == [1] * 6 + [0.1] * 10
