"""The Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

from importlib.util import find_spec

import pytest
from support import run_apart

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


def compare_with_pytorch_in_float64():
    import torch
    import torch.nn.functional as F

    from raytrain_ocr.data.loading.batch import Labels
    from raytrain_ocr.networks.ctc.lattice_kernel import lattice_losses
    from raytrain_ocr.networks.ctc.loss import kernel_error

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    assert [kernel_error(device, dtype) for dtype in (torch.float32, torch.float16)] == [None] * 2
    just_fit = [[1] * 9 + [2], [1, 2] * 9]
    labels = Labels.of([[], [4], [2, 2, 3, 2], *just_fit, [1] * 10], [True] * 6).to(device)
    torch.manual_seed(0)
    logits = (5 * torch.randn(6, 18, 5, device=device)).requires_grad_()
    log_probs = logits.double().log_softmax(2).transpose(0, 1)
    reference = F.ctc_loss(
        log_probs, labels.ids, torch.tensor([18] * 6), labels.lengths, 0, "none", True
    )
    ours = lattice_losses(logits, labels)
    assert ours[-1].isinf()
    torch.testing.assert_close(ours[:-1], reference[:-1].float())
    grad_output = torch.arange(1, 7, device=device)
    gradients = [
        torch.autograd.grad(losses, logits, grad_output.to(losses)) for losses in (ours, reference)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert lattice_losses(logits * torch.nan, labels)[:-1].isnan().all()


def compare_the_fused_classifier_in_float64():
    import copy

    import torch
    import torch.nn.functional as F

    from raytrain_ocr.data.loading.batch import Labels
    from raytrain_ocr.networks.ctc.lattice_kernel import fused_losses

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # The interpreter has no arithmetic in bf16.
    dtypes = [torch.float32, torch.float16] + [torch.bfloat16] * (device.type == "cuda")

    def check(frames, classifier, labels, dtype):
        frames = frames.to(device, dtype).float().requires_grad_()
        classifier, labels = classifier.to(device, dtype).float(), labels.to(device)
        exact = copy.deepcopy(classifier).double()
        log_probs = exact(frames.double()).log_softmax(2).transpose(0, 1)
        lengths = torch.full((len(frames),), frames.shape[1])
        reference = F.ctc_loss(log_probs, labels.ids, lengths, labels.lengths, 0, "none", True)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            ours = fused_losses(frames, classifier, labels)
        assert ours.isinf().equal(reference == 0)
        torch.testing.assert_close(ours.nan_to_num(posinf=0), reference.float(), rtol=0, atol=1e-4)
        grad_output = 100 * torch.arange(1, len(frames) + 1, device=device)
        found = torch.autograd.grad(ours, [frames, *classifier.parameters()], grad_output.float())
        expected = torch.autograd.grad(
            reference, [frames, *exact.parameters()], grad_output.double()
        )
        for one, other in zip(found, expected, strict=True):
            assert (one - other).norm() < (2e-3 + torch.finfo(dtype).eps) * other.norm()

    torch.manual_seed(0)
    for dtype in dtypes:
        for classes, dim in [(5, 7), (128, 32), (261, 40)]:
            just_fit = [[1] * 6 + [2], [1, classes - 1] * 6]
            labels = Labels.of([[], [4], [2, 2, 3, 2], *just_fit, [1] * 7], [True] * 6)
            check(3 * torch.randn(6, 12, dim), torch.nn.Linear(dim, classes), labels, dtype)
        # Late in training the gradient is a small difference, below the rounding of its terms.
        confident = torch.nn.Linear(4, 4)
        confident.load_state_dict({"weight": 7.5 * torch.eye(4), "bias": torch.zeros(4)})
        check(torch.eye(4)[None, [1, 2, 3]], confident, Labels.of([[1, 2, 3]], [True]), dtype)


def compile_for_an_a100_and_an_h100():
    import triton
    from triton.backends.compiler import GPUTarget

    from raytrain_ocr.networks.ctc.classifier_kernel import _log_sums, _scaled_softmax
    from raytrain_ocr.networks.ctc.lattice_kernel import _forward_backward

    for architecture, half in [(80, "*fp16"), (90, "*bf16")]:
        for kernel, kinds, constants in [
            (_forward_backward, "*fp32 *i64 *i64 *fp32 *fp32 i32 i32 constexpr", {"BLOCK": 256}),
            (_log_sums, f"{half} {half} *fp32 *fp32 i32 i32", {}),
            (_scaled_softmax, f"{half} {half} *fp32 *fp32 *fp32 {half} i32 i32", {}),
        ]:
            signature = dict(zip(kernel.arg_names, kinds.split(), strict=True))
            source = triton.compiler.ASTSource(kernel, signature, constants)
            compiled = triton.compile(source, GPUTarget("cuda", architecture, 32))
            assert compiled.metadata.shared <= 48 * 1024  # What every GPU has.


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(compare_with_pytorch_in_float64, marks=pytest.mark.gpu),
        pytest.param(compare_the_fused_classifier_in_float64, marks=pytest.mark.gpu),
        compile_for_an_a100_and_an_h100,
    ],
)
@pytest.mark.slow
def test_the_kernels(check):
    run_apart(check, interpret=check is not compile_for_an_a100_and_an_h100)
