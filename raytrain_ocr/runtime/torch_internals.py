"""The private parts of PyTorch that we use, because it has no public form of them.

A test checks each one, so that a new version cannot break them silently.
"""

from importlib import import_module

import torch
from torch.nn.parallel import DistributedDataParallel

# Each of these launches one kernel for a whole list of tensors.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_sub = torch._foreach_sub
foreach_sub_ = torch._foreach_sub_


def import_compiler() -> None:
    """Imports `torch.compile`'s machinery, which the first optimizer would import anyway."""
    import_module("torch._dynamo")


def configure_compiler(recompile_limit: int, dynamic_shapes: bool, suppress_errors: bool) -> None:
    torch._dynamo.config.recompile_limit = recompile_limit
    torch._dynamo.config.automatic_dynamic_shapes = dynamic_shapes
    torch._dynamo.config.suppress_errors = suppress_errors
    # Otherwise DDP splits the compiled code, which then is not the code that has been checked.
    torch._dynamo.config.optimize_ddp = False
    # Otherwise the backward pass sums a block's residuals again and again, which moves more bytes.
    import_module("torch._functorch.config").max_dist_from_bw = 3  # type: ignore[attr-defined]


def disable_ddp_timing(ddp: DistributedDataParallel) -> None:
    """DDP times every hundredth step, which fails while a CUDA graph is being captured."""
    ddp._set_ddp_runtime_logging_sample_rate(2**31 - 1)


def cuda_arch_flags() -> list[str]:
    """Returns what `torch.cuda.get_arch_list` does, but without initialising the driver."""
    return (torch._C._cuda_getArchFlags() or "").split() if torch.version.cuda else []
