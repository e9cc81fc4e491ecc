import itertools

import pytest
import torch

from raytrain_ocr.networks.layers import Attention, LocalAttention


@pytest.mark.parametrize(("width", "reach"), [(5, 2), (25, 2), (40, 2), (43, 5), (57, 9)])
def test_local_attention_equals_attention_under_a_full_mask(width, reach):
    torch.manual_seed(0)
    local = LocalAttention(16, 2, (3, 2 * reach + 1))
    x = torch.randn(2, 4, width, 16, requires_grad=True)
    places = list(itertools.product(range(4), range(width)))
    mask = torch.tensor(
        [[abs(a - c) <= 1 and abs(b - d) <= reach for c, d in places] for a, b in places]
    )
    ours, reference = local(x), Attention.forward(local, x, mask)
    torch.testing.assert_close(ours, reference)
    gradients = [torch.autograd.grad(output.square().sum(), x) for output in (ours, reference)]
    torch.testing.assert_close(*gradients)
