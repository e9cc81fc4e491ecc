"""Measures the test of `compare` on simulated models: false positives, coverage and power.

    python benchmarks/significance.py [--pairs 1000] [--rows N ...]

Each row simulates pairs of equally good models, and pairs whose true difference is known. The
paired t-test over the lines gets the same pairs, as a baseline.
"""

import argparse
from typing import NamedTuple

import numpy as np
from scipy import stats

from raytrain_ocr.significance import LEVEL, paired_difference


class Case(NamedTuple):
    name: str
    metric: str  # accuracy or cer.
    lines: int
    wrong: float  # The share of the lines that the first model gets wrong.
    shared: float  # The part of those on which the second model makes the very same mistake.
    gain: float  # The part of its other mistakes that the better model avoids.
    page: int = 1  # The mean number of lines on a page. Each page suits one model more.
    copies: int = 1  # Each image occurs up to this many times.
    garbled: float = 0.0  # The share of wrong lines in which every character is wrong.


CASES = [
    Case("Near 50%", "accuracy", 20, 0.5, 0.0, 0.8),
    Case("Near 50%", "accuracy", 200, 0.5, 0.5, 0.4),
    Case("Near 50%", "accuracy", 20_000, 0.5, 0.5, 0.05),
    Case("Near 99%", "accuracy", 200, 0.01, 0.0, 0.9),
    Case("Near 99%", "accuracy", 20_000, 0.01, 0.5, 0.35),
    Case("About 10 lines differ", "accuracy", 2_500, 0.1, 0.98, 0.9),
    Case("3 pages", "accuracy", 90, 0.3, 0.3, 0.8, page=30),
    Case("8 pages", "accuracy", 240, 0.3, 0.3, 0.8, page=30),
    Case("30 pages", "accuracy", 900, 0.3, 0.3, 0.5, page=30),
    Case("300 pages", "accuracy", 9_000, 0.3, 0.3, 0.2, page=30),
    Case("30 pages, near 99%", "accuracy", 900, 0.01, 0.3, 0.9, page=30),
    Case("Up to 9 copies of each", "accuracy", 200, 0.3, 0.3, 0.5, copies=9),
    Case("Half are wrong", "cer", 20, 0.5, 0.0, 0.8),
    Case("Half are wrong", "cer", 200, 0.5, 0.5, 0.5),
    Case("A tenth are wrong", "cer", 20_000, 0.1, 0.5, 0.15),
    Case("About 10 lines differ", "cer", 2_500, 0.1, 0.98, 0.9),
    Case("Some are garbled", "cer", 200, 0.3, 0.3, 0.8, garbled=0.05),
    Case("Some are garbled", "cer", 2_500, 0.3, 0.3, 0.3, garbled=0.05),
    Case("8 pages", "cer", 240, 0.3, 0.3, 0.8, page=30),
    Case("30 pages", "cer", 900, 0.3, 0.3, 0.5, page=30),
]
SHORTEST, LONGEST, EDITS = 5, 45, 2  # The characters in a label, and the mean edits in a wrong one.


def simulate(case, gain, rng):
    """Returns the arguments of `paired_difference` for one pair of models."""
    count = case.lines // case.page
    sizes = rng.integers(1, 2 * case.page, count)
    groups = np.repeat(np.arange(count), sizes)
    lengths = rng.integers(SHORTEST, LONGEST + 1, len(groups))
    suits = rng.uniform(-0.8, 0.8, count)[groups] * (case.page > 1)
    own = case.wrong * (1 - case.shared) / (1 - case.wrong * case.shared)
    is_open = rng.random(len(groups)) >= case.wrong * case.shared

    def errors(rate):
        wrong = is_open & (rng.random(len(groups)) < rate)
        if case.metric == "accuracy":
            return -1.0 * wrong
        garbled = rng.random(len(groups)) < case.garbled
        return wrong * np.where(garbled, lengths, rng.geometric(1 / EDITS, len(groups)))

    changes = errors(own * (1 - gain) * (1 - suits)) - errors(own * (1 + suits))
    lines = changes, lengths if case.metric == "cer" else np.ones(len(groups)), groups
    copies = rng.integers(1, case.copies + 1, len(groups))
    return [np.repeat(column, copies) for column in lines]


def true_difference(case):
    avoided, length = case.wrong * (1 - case.shared) * case.gain, (SHORTEST + LONGEST) / 2
    edits = case.garbled * length + (1 - case.garbled) * EDITS
    return avoided if case.metric == "accuracy" else -avoided * edits / length


def measure(case, pairs, seed=0):
    """Returns the shares of pairs, by what happened to them."""
    rng, truth, rows = np.random.default_rng(seed), true_difference(case), []

    def t_test(changes):
        return changes.std() > 0 and stats.ttest_1samp(changes, 0).pvalue < LEVEL

    for _ in range(pairs):
        equal, unequal = simulate(case, 0, rng), simulate(case, case.gain, rng)
        found = paired_difference(*unequal)
        rows.append(
            {
                "false positives": paired_difference(*equal).is_real,
                "t-test's false positives": t_test(equal[0]),
                "coverage": found.interval[0] <= truth <= found.interval[1],
                "power": found.is_real,
                "t-test's power": t_test(unequal[0]),
            }
        )
    return {name: np.mean([row[name] for row in rows]) for name in rows[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=1000)
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(CASES)), help="From 0.")
    options = parser.parse_args()
    for number in options.rows:
        shares = measure(case := CASES[number], options.pairs, number)
        if number == options.rows[0]:
            print("| metric | case | lines | true difference |", " | ".join(shares), "|")
        cells = [case.metric, case.name, f"{case.lines:,}", f"{100 * true_difference(case):.2g}"]
        print("|", " | ".join(cells + [f"{s:.1%}" for s in shares.values()]), "|", flush=True)
