"""What big data costs. A real label list is repeated to each size, so its files are cached.

python benchmarks/data.py LABELS.txt [SIZE ...]
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import lmdb
import numpy as np
import psutil

from raytrain_ocr.data.images import decode
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import Pack
from raytrain_ocr.files.location import Location

# What a worker does between its imports and its first batch.
START_UP = """
import sys, time, torch
from raytrain_ocr import load_config
from raytrain_ocr.data.splits import pack_splits
from raytrain_ocr.files.location import Location
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.plan import make_plan
config = load_config({"model": {"name": "svtrv2-nano"}, "data": {"train": sys.argv[1]}})
plan = make_plan(config, pack_splits(config, Location.of(sys.argv[2])))
plan.loader(256, DistributedContext(torch.device("cpu"))).batch(0)
"""


def measure(*arguments: object) -> str:
    """Wall time, and the peak of all its processes' own memory, mapped files aside."""
    began, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [member.memory_info() for member in (process, *process.children(True))]
            peak = max(peak, sum(memory.rss - memory.shared for memory in family))
        time.sleep(0.1)
    assert process.returncode == 0
    return f"{time.perf_counter() - began:.0f} s, {peak >> 20} MiB"


def compare_stores(rows: list[str], root: Path, shards: Path, scratch: Path) -> None:
    files = [root / row.split("\t")[0] for row in rows]
    dataset = Dataset([Pack("", Location.of(shards))])
    database = lmdb.open(str(scratch / "lmdb"), map_size=2**36)
    with database.begin(write=True) as records:
        for index, file in enumerate(files):
            records.put(b"image-%09d" % index, file.read_bytes())
    records = database.begin()
    stores: dict[str, Callable[[int], bytes]] = {
        "Shards": lambda index: dataset.value("image", index),
        "LMDB": lambda index: records.get(b"image-%09d" % index),
        "Loose files": lambda index: files[index].read_bytes(),
    }
    order = np.random.default_rng(0).permutation(len(files))[:10_000].tolist()
    print("\n| Store | Random reads/s | With decoding |\n|---|---|---|")
    for name, read in stores.items():
        rates = []
        for use in (len, len, lambda data: decode(data, 1)):  # The first pass warms up.
            began = time.perf_counter()
            for index in order:
                use(read(index))
            rates.append(len(order) / (time.perf_counter() - began))
        print(f"| {name} | {rates[1]:,.0f} | {rates[2]:,.0f} |")


def main(labels: Path, sizes: list[int]) -> None:
    rows, root = labels.read_text(encoding="utf-8").splitlines(), labels.parent
    print("| Samples | `data check` | `data pack` | Loader start-up |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for size in sizes:
            listed, shards = Path(folder, f"{size}.txt"), Path(folder, str(size))
            listed.write_text("\n".join(islice(cycle(rows), size)), encoding="utf-8")
            check = measure("-m", "raytrain_ocr", "data", "check", listed, f"data.root={root}")
            pack = measure(
                "-m", "raytrain_ocr", "data", "pack", listed, shards, f"data.root={root}"
            )
            print(
                f"| {size:,} | {check} | {pack} | {measure('-c', START_UP, shards, folder)} |",
                flush=True,
            )
        compare_stores(rows[: sizes[-1]], root, shards, Path(folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), [int(size) for size in sys.argv[2:]] or [100_000, 1_000_000])
