"""The private parts of PyTorch that we use still do what we expect of them."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from raytrain_ocr.runtime import torch_internals as internals


def test_the_foreach_operations_act_on_each_tensor():
    tensors, ones = [torch.zeros(2), torch.zeros(3)], [torch.ones(2), torch.ones(3)]
    internals.foreach_copy_(tensors, ones)
    internals.foreach_add_(tensors, ones)
    internals.foreach_mul_(tensors, torch.tensor(5.0))
    internals.foreach_sub_(tensors, ones)
    assert [t.tolist() for t in internals.foreach_sub(tensors, ones)] == [[8] * 2, [8] * 3]
    assert [t.tolist() for t in internals.foreach_mul(ones, [2.0, 3.0])] == [[2] * 2, [3] * 3]


@pytest.mark.slow
def test_the_compiler_takes_its_settings():
    internals.import_compiler()
    with torch._dynamo.config.patch(
        recompile_limit=8, automatic_dynamic_shapes=False, suppress_errors=False, optimize_ddp=True
    ):
        internals.configure_compiler(1, dynamic_shapes=False, suppress_errors=False)
        graphs = []
        double = torch.compile(lambda x: 2 * x, backend=lambda g, _: graphs.append(g) or g.forward)
        assert [len(double(torch.ones(size))) for size in (2, 3)] == [2, 3]
        assert len(graphs) == 1  # The second shape is over the limit, and runs eagerly.
        assert torch._dynamo.utils.get_optimize_ddp_mode() == "no_optimization"


def test_ddp_stops_timing_its_steps(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        ddp = DistributedDataParallel(torch.nn.Linear(1, 1))
        internals.disable_ddp_timing(ddp)
        for _ in range(102):
            ddp(torch.ones(1)).backward()
        assert ddp._get_ddp_logging_data()["iteration"] <= 10
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build")
def test_a_cuda_build_lists_its_architectures():
    assert any(flag.startswith("sm_") for flag in internals.cuda_arch_flags())
