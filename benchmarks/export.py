"""A checkpoint beside its export: how often they agree, and how fast each reads on a CPU.

python benchmarks/export.py CHECKPOINT DATA [MODEL.onnx]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from raytrain_ocr import Reader
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.exporting.export import export

ROUNDS = 3
SINGLES = 300


def images_per_second(reader: Reader, calls: list[list[bytes]]) -> float:
    """From a file's bytes to its text."""
    began = time.perf_counter()
    read = sum(len(reader.read(images)) for images in calls)
    return read / (time.perf_counter() - began)


def compare(checkpoint: str, data: str, exported: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        file = exported or export(checkpoint, Path(scratch, "model.onnx"))["file"]
        readers = Reader(checkpoint, ["cluster.device=cpu"]), Reader(file)
    with open_dataset(data, readers[0].config, validation=True) as dataset:
        images = [dataset.value("image", row) for row in np.flatnonzero(dataset.readable)]

    pairs = list(zip(*(reader.read(images) for reader in readers), strict=True))  # A warm-up too.
    same = sum(one.text == other.text for one, other in pairs)
    apart = max(abs(one.confidence - other.confidence) for one, other in pairs)
    print(f"The same text for {same:,} of {len(pairs):,} images ({same / len(pairs):.2%}).")
    print(f"Confidences differ by at most {apart:.1g}. Threads: {torch.get_num_threads()}.\n")
    print("| Images a second | PyTorch | ONNX Runtime | Ratio |\n|---|---|---|---|")
    ways = {"In batches": [images], "One at a time": [[image] for image in images[:SINGLES]]}
    for name, calls in ways.items():
        # In turns, so that a busy moment does not fall on one side alone.
        rounds = [[images_per_second(reader, calls) for reader in readers] for _ in range(ROUNDS)]
        plain, onnx = np.median(rounds, axis=0)
        print(f"| {name} | {plain:,.1f} | {onnx:,.1f} | {onnx / plain:.2f} |", flush=True)


if __name__ == "__main__":
    compare(*sys.argv[1:])
