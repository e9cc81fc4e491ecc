"""The Triton kernel: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


def compare_with_pytorch_in_float64():
    import torch
    import torch.nn.functional as F

    from raytrain_ocr.data.batch import Labels
    from raytrain_ocr.models.ctc import kernel_fault
    from raytrain_ocr.models.ctc_kernel import lattice_losses

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    assert kernel_fault(device) is None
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
    outer = torch.arange(1, 7, device=device)
    gradients = [
        torch.autograd.grad(losses, logits, outer.to(losses)) for losses in (ours, reference)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert lattice_losses(logits * torch.nan, labels)[:-1].isnan().all()


def compile_for_an_h100():
    import triton
    from triton.backends.compiler import GPUTarget

    from raytrain_ocr.models.ctc_kernel import _walk

    kinds = ["*fp32", "*i64", "*i64", "*fp32", "*fp32", "i32", "i32", "constexpr"]
    source = triton.compiler.ASTSource(
        _walk, dict(zip(_walk.arg_names, kinds, strict=True)), {"BLOCK": 256}
    )
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]


@pytest.mark.parametrize("check", [compare_with_pytorch_in_float64, compile_for_an_h100])
def test_the_kernel(check):
    """In another process, since Triton chooses its mode when it is imported."""
    import torch

    interpret = check is not compile_for_an_h100 and not torch.cuda.is_available()
    command = [sys.executable, "-c", f"import test_ctc_kernel as t; t.{check.__name__}()"]
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    subprocess.run(command, cwd=os.path.dirname(__file__), env=environment, check=True)
