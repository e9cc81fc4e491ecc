"""Each route that an operation may take gives PyTorch's own result and gradients."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import CPU, random_images
from support.tiny_pretrained import write_ppocr
from torch.utils._python_dispatch import TorchDispatchMode

from raytrain_ocr.models.ppocr import operators
from raytrain_ocr.networks import operations
from raytrain_ocr.networks.opening import open_model


def assert_same(ours, reference, *inputs, **tolerances):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    results = [function(*inputs) for function in (ours, reference)]
    pull = torch.randn_like(results[1])
    found = [(result, *torch.autograd.grad(result, inputs, pull)) for result in results]
    torch.testing.assert_close(*found, **tolerances)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.arguments.setdefault(operation.overloadpacket.__name__, []).append(args)
        return operation(*args, **kwargs or {})


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@pytest.mark.parametrize("route", [operations.convolve, operations.convolve_without_plans])
@given(pairs(1, 3), pairs(1, 2), pairs(0, 2), pairs(1, 2), st.sampled_from([1, 2, 4]))
def test_a_convolution_of_any_form(route, kernel, stride, padding, dilation, groups):
    torch.manual_seed(0)
    options = stride, padding, dilation, groups
    x, weight = (
        torch.randn(shape, dtype=torch.float64).to(memory_format=torch.channels_last)
        for shape in [(2, 4, 6, 9), (8, 4 // groups, *kernel)]
    )
    ours, reference = (lambda *t, f=f: f(*t, *options) for f in (route, F.conv2d))
    assert_same(ours, reference, x, weight, torch.randn(8, dtype=torch.float64))


def test_ppocr_on_a_gpus_route_leaves_cudnn_nothing(tmp_path, monkeypatch):
    """PyTorch's own kernel takes a depthwise convolution, unless a tensor is channels-last."""

    def depthwise(op, x):
        return op.Conv(x, op.random(16, 1, 3, 3, size=0.3), group=16, pads=[1, 1, 1, 1])

    model = open_model(write_ppocr(tmp_path, extra=depthwise)).network().place(CPU)
    images = random_images(2, (48, 64), channels=3)
    expected = model.infer(images)
    monkeypatch.setattr(operators, "convolve", operations.convolve_without_plans)
    with Calls() as calls:
        torch.testing.assert_close(model.infer(images), expected, rtol=1e-4, atol=1e-4)
    assert calls.arguments["convolution"]
    for x, weight, *_, groups in calls.arguments["convolution"]:
        assert groups == x.shape[1]
        assert all(t.stride() == torch.empty(t.shape).stride() for t in (x, weight))


def test_one_thread_avoids_the_slow_convolution():
    x = torch.randn(2, 8, 6, 9).to(memory_format=torch.channels_last)
    with torch.profiler.profile() as profile:
        operations.convolve(x, torch.randn(4, 8, 1, 1), None)
    assert "aten::mkldnn_convolution" in {event.name for event in profile.events()}


def test_large_products_by_onednn(monkeypatch):
    monkeypatch.setattr(operations, "MKL_IS_SLOW", True)
    torch.manual_seed(0)
    close = {"rtol": 1e-4, "atol": 1e-3}
    with Calls() as calls:
        left, right = torch.randn(2, 200, 210), torch.randn(2, 190, 210).mT
        assert_same(operations.multiply, torch.bmm, left, right, **close)
        frames = torch.randn(3, 100, 40).mT
        layer = torch.randn(999, 100), torch.randn(999)
        assert_same(operations.linear, F.linear, frames, *layer, **close)
    assert len(calls.arguments["convolution"]) == 2


def test_weights_are_scaled_once_for_two_passes_and_get_both_gradients(tmp_path):
    model = open_model(write_ppocr(tmp_path)).network().place(CPU)
    network, batches = model.encoder, [random_images(2, (48, w), channels=3) for w in (64, 96)]
    trained = [weight for weight in network.weights if weight.requires_grad]
    assert 0 < len(trained) < len(network.weights)
    with Calls() as calls, model.sharing_weights():
        ours = sum(model.encode(images)[0].square().sum() for images in batches)
    assert len(calls.arguments["_foreach_mul"]) == 1
    model._scaled = tuple(map(torch.mul, network.weights, network.scales))
    plain = sum(model.encode(images)[0].square().sum() for images in batches)
    torch.testing.assert_close(*(torch.autograd.grad(loss, trained) for loss in (ours, plain)))


def test_prediction_leaves_cudnn_no_plans_and_no_tf32_and_restores_both():
    def settings():
        return torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cudnn.conv.fp32_precision

    before = settings()
    with operations.predicting(torch.device("cuda")):
        assert settings() == (False, "ieee") != before
    assert settings() == before


@pytest.mark.parametrize(
    ("name", "attributes", "reference"),
    [
        ("Gelu", {}, F.gelu),
        ("GlobalAveragePool", {}, lambda x: F.adaptive_avg_pool2d(x, 1)),
        ("ReduceMean", {"axes": [2, 3]}, lambda x: F.adaptive_avg_pool2d(x, 1)),
    ],
)
def test_an_operator_keeps_its_gradient_channels_last(name, attributes, reference):
    x = torch.randn(2, 4, 3, 5).to(memory_format=torch.channels_last)
    assert_same(lambda x: operators.OPERATORS[name](x, **attributes), reference, x)
    result = operators.OPERATORS[name](x, **attributes)
    (gradient,) = torch.autograd.grad(result, x, torch.randn_like(result))
    assert gradient.stride() == x.stride()


def test_a_frozen_stem_pools_without_indices():
    x = torch.randn(2, 4, 3, 5) - 3
    with Calls() as calls:
        pooled = operators.OPERATORS["MaxPool"](x, [2, 2], auto_pad="SAME_UPPER")
    assert torch.equal(pooled, F.max_pool2d(x, 2, 1, padding=1)[:, :, 1:, 1:])
    assert "max_pool2d_with_indices" not in calls.arguments
