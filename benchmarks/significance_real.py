"""Measures the test of `compare` for every metric, on the predictions of two real models.

    python benchmarks/significance_real.py MODEL MODEL DATA [--lines 200] [--pairs 1000]

Each pair is a random sample of the lines. Swapping the two predictions of random lines makes the
models equally good. Without swaps, the true difference is taken to be that of all the lines.
"""

import argparse

import numpy as np

from raytrain_ocr import Reader
from raytrain_ocr.evaluation.evaluate import open_labelled
from raytrain_ocr.evaluation.pairing import WEIGHTS, Pairing, common_rules
from raytrain_ocr.evaluation.significance import Groups

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs=2)
parser.add_argument("data")
parser.add_argument("--lines", type=int, default=200)
parser.add_argument("--pairs", type=int, default=1000)
options = parser.parse_args()

readers, rng = [Reader(model) for model in options.models], np.random.default_rng(0)
rules = common_rules([reader.vocab for reader in readers])
with open_labelled(options.data, readers[0].config) as dataset:
    everything = np.arange(len(dataset))
    groups = Groups(everything, are_pages=True)  # The lines of a random sample are independent.
    images = [dataset.value("image", row) for row in everything]
    texts = np.array([[line.text for line in reader.read(images)] for reader in readers], object)
    first, second = Pairing(dataset, everything, texts, rules, str).rates
    called, covered = dict.fromkeys(WEIGHTS, 0), dict.fromkeys(WEIGHTS, 0)
    for _ in range(options.pairs):
        rows = rng.choice(everything, options.lines, replace=False)
        swapped = np.where(rng.random(len(dataset)) < 0.5, texts, texts[::-1])
        equal, real = (Pairing(dataset, rows, pair, rules, str) for pair in (swapped, texts))
        for metric in WEIGHTS:
            called[metric] += equal.difference(metric, groups).is_real
            low, high = real.difference(metric, groups).interval
            covered[metric] += low <= second[metric] - first[metric] <= high

print("| metric | false positives | coverage |")
for metric in WEIGHTS:
    shares = (f"{counts[metric] / options.pairs:.1%}" for counts in (called, covered))
    print(f"| {metric} |", " | ".join(shares), "|")
