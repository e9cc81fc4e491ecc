"""`Job`: what the driver sends to its workers, and what each of them does with it."""

from collections.abc import Callable, Generator
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from raytrain_ocr.config import Config, with_values
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.cluster.resources import Allocation
from raytrain_ocr.plugins.shipping import Shipment
from raytrain_ocr.runs.lease import Lease
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.plan import WorkerCache
from raytrain_ocr.training.report import Report
from raytrain_ocr.training.trainer import fit


@dataclass(frozen=True)
class Job:
    """Everything that a worker needs. The driver makes it, and Ray sends a copy to each worker."""

    config: Config
    packs: PackedData
    folder: Location
    allocation: Allocation
    cache: WorkerCache = field(default_factory=WorkerCache)
    later_trials: float | None = None  # See `fit`.
    lease: Lease | None = None  # The driver's lease on S3. A worker checks it before each write.
    plugins: Shipment = field(default_factory=Shipment.pack)

    @property
    def only_device(self) -> torch.device:
        """The device of a job with one worker. Ray shows that worker no GPU but its own."""
        return torch.device("cuda", 0) if self.allocation.gpus else torch.device("cpu")

    def enter_worker(self, device: torch.device) -> DistributedContext:
        """Gives this process the job's plugins and threads. Returns its rank and share of a GPU."""
        self.plugins.install()
        torch.set_num_threads(self.allocation.threads)
        return DistributedContext.current(device, gpu_share=self.allocation.gpus or 1)

    def fit_here(
        self, device: torch.device, should_stop: Callable[[], bool] = lambda: False
    ) -> Generator[Report]:
        """Runs the loop in this process, as one rank."""
        dist = self.enter_worker(device)
        config = with_values(self.config, {"cluster.gpus_per_worker": dist.gpu_share})
        with self.lease.enforced() if self.lease else nullcontext():
            yield from fit(
                config,
                self.packs,
                self.folder,
                dist,
                should_stop,
                self.cache,
                self.later_trials,
            )
