"""The attention kernel: on a GPU if there is one, and otherwise in Triton's interpreter."""

from importlib.util import find_spec

import pytest
import torch
from support import run_apart

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compare_with_the_definition_in_float64():
    from raytrain_ocr.networks.attention_kernel import window_attention

    torch.manual_seed(0)
    # The interpreter has no arithmetic in bf16.
    dtype, tolerance = (torch.bfloat16, 2e-2) if DEVICE.type == "cuda" else (torch.float16, 2e-3)
    for height, width, heads, dim, up, across in [
        (8, 25, 2, 32, 3, 5), (3, 50, 1, 16, 0, 2), (1, 70, 3, 16, 0, 70), (70, 3, 1, 64, 2, 0),
        (1, 1, 1, 16, 3, 5),
    ]:  # fmt: skip
        qkv = (2 * torch.randn(2, height, width, 3 * heads * dim)).to(DEVICE, dtype)
        exact = qkv.requires_grad_().double().view(2, -1, 3, heads, dim)
        query, key, value = exact.permute(2, 0, 3, 1, 4)
        places = torch.cartesian_prod(torch.arange(height), torch.arange(width)).to(DEVICE)
        rows, columns = (places[:, None] - places).abs().unbind(2)
        scores = (query @ key.mT / dim**0.5).where((rows <= up) & (columns <= across), -torch.inf)
        expected = (scores.softmax(3) @ value).transpose(1, 2).reshape(2, height, width, -1)
        found, pull = window_attention(qkv, None, heads, up, across)[0], torch.randn_like(expected)
        gradients = [torch.autograd.grad(y, qkv, pull.to(y))[0] for y in (found, expected)]
        for ours, reference in [(found, expected), gradients]:
            assert (ours - reference).norm() < tolerance * reference.double().norm()


def compare_compiled_blocks_with_and_without_it():
    from raytrain_ocr.networks import attention_kernel  # noqa: F401
    from raytrain_ocr.networks.layers import Attention, Block, LocalAttention

    torch.manual_seed(0)
    for mixer in (Attention(32, 2), LocalAttention(32, 2, (3, 5))):
        block, found = Block(32, mixer, 1).to(DEVICE), []
        x = torch.randn(1, 4, 27, 32, device=DEVICE, requires_grad=True)
        for mixer.use_kernel in (False, True):
            y = (torch.compile(block, fullgraph=True) if mixer.use_kernel else block)(x)
            found.append((y, *torch.autograd.grad(y.square().sum(), (x, *mixer.qkv.parameters()))))
        for ours, reference in zip(*found, strict=True):
            assert 0 < (ours - reference).norm() < 5e-3 * reference.norm()


def compile_for_an_a100_and_an_h100():
    import triton
    from triton.backends.compiler import GPUTarget

    from raytrain_ocr.networks.attention_kernel import _backward, _forward

    for architecture, dim in [(80, 64), (90, 32)]:
        for kernel, pointers in [(_forward, ""), (_backward, "*bf16 *bf16 *fp32")]:
            kinds = f"*bf16 *bf16 *fp32 {pointers} i32 i32 i32 i32 constexpr constexpr"
            signature = dict(zip(kernel.arg_names, kinds.split(), strict=True))
            source = triton.compiler.ASTSource(kernel, signature, {"HEADS": 4, "DIM": dim})
            compiled = triton.compile(source, GPUTarget("cuda", architecture, 32))
            assert compiled.metadata.shared <= 99 * 1024  # What every GPU with bf16 has.


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(compare_with_the_definition_in_float64, marks=pytest.mark.gpu),
        pytest.param(compare_compiled_blocks_with_and_without_it, marks=pytest.mark.gpu),
        compile_for_an_a100_and_an_h100,
    ],
)
@pytest.mark.slow
def test_the_kernel(check):
    run_apart(check, interpret=check is not compile_for_an_a100_and_an_h100)
