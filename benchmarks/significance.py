"""Measures `compare` and the threshold of `eval --max-error`, on simulated models.

    python benchmarks/significance.py [pages] [crops] [power] [threshold] [--draws 1000]

pages: False positives, coverage and power if the pages are known, beside a paired t-test's.
crops: False positives if the lines come page by page, but their pages are not known.
power: What that caution costs.
threshold: How often new lines have more errors above the threshold than was allowed.
"""

import argparse
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from raytrain_ocr.evaluation.reliability import acceptance
from raytrain_ocr.evaluation.significance import LEVEL, Groups, p_value, paired_difference


class Case(NamedTuple):
    name: str
    metric: str  # accuracy or cer.
    lines: int
    wrong: float  # The share of the lines that the first model gets wrong.
    shared: float  # The part of those on which the second model makes the very same mistake.
    gain: float  # The part of its other mistakes that the better model avoids.
    page: int = 1  # The mean number of lines on a page. Each page suits one model more.
    copies: int = 1  # Each image occurs up to this many times.
    likeness: float = 0.8  # The most by which it does, as a share of a model's own mistakes.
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
    suits = rng.uniform(-case.likeness, case.likeness, count)[groups] * (case.page > 1)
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


def called_different(case, gain, pairs, told=False):
    """Returns the share of pairs with a real difference. Unless `told`, the pages are hidden."""
    rng, found = np.random.default_rng(case.lines + case.page), 0
    for _ in range(pairs):
        changes, sizes, groups = simulate(case, gain, rng)
        lines = Groups(np.arange(len(groups)), are_pages=False)
        # As in `compare`, a difference must show both in runs and in single lines.
        tests = [groups] if told else [lines.for_test(changes, sizes), lines.numbers]
        found += all(p_value(np.bincount(g, changes), np.bincount(g, sizes)) < LEVEL for g in tests)
    return found / pairs


# Each gives the lines' chances of being wrong, from those that the model claims, a uniform number
# for each line's page, and the allowed error rate.
ERRORS = {
    "independent": lambda claimed, page, allowed: claimed,
    "just too many everywhere": lambda claimed, page, allowed: np.full(len(page), 1.1 * allowed),
    "pages differ": lambda claimed, page, allowed: special.expit(
        special.logit(claimed) + 0.75 * special.ndtri(page)
    ),
    "pages differ much": lambda claimed, page, allowed: special.expit(
        special.logit(claimed) + 2 * special.ndtri(page)
    ),
    "rare pages, 30% wrong": lambda claimed, page, allowed: 0.3 * (page < 1.5 * allowed / 0.3),
}


def thresholds(errors, lines, page, allowed, draws):
    """Returns the share of draws whose threshold fails, the mean share accepted, and the best."""
    rng = np.random.default_rng(lines + page)

    def draw(count, page):
        claimed = rng.beta(0.3, 3, count).clip(1e-4, 0.999)
        pages = rng.random(count // page + 1)[np.arange(count) // page]
        return 1 - claimed, ERRORS[errors](claimed, pages, allowed)

    confidences, chances = draw(200_000, 1)  # These stand for all new lines.
    order = np.argsort(-confidences)
    true_errors = chances[order].cumsum() / np.arange(1, len(order) + 1)
    failed = share = 0
    for _ in range(draws):
        sure, wrong = draw(lines, page)
        found = acceptance(sure, rng.random(lines) >= wrong, allowed, lines)
        if found.threshold is not None:
            failed += true_errors[(confidences >= found.threshold).sum() - 1] > allowed
            share += found.accepted / lines
    return failed / draws, share / draws, (true_errors <= allowed).mean()


def pages_table(draws):
    for number, case in enumerate(CASES):
        row = {"metric": case.metric, "case": case.name, "lines": case.lines}
        row["true difference"] = f"{100 * true_difference(case):.2g}"
        yield row | measure(case, draws, number)


def crops_table(draws):
    for page, pages in product((10, 30, 100), (2, 3, 5, 8, 15, 50)):
        yield {"lines on a page": page, "pages": pages} | {
            f"{metric}, likeness {likeness}": called_different(
                Case("", metric, page * pages, 0.3, 0.3, 0, page, likeness=likeness), 0, draws
            )
            for metric, likeness in product(("accuracy", "cer"), (0.3, 0.6, 1.0))
        }


def power_table(draws):
    for lines, page, gain in [
        *[(20, 1, 0.8), (200, 1, 0.4), (200, 1, 0.7), (1000, 1, 0.2), (1000, 1, 0.35)],
        *[(2500, 1, 0.13), (2500, 1, 0.2), (20_000, 1, 0.05), (900, 30, 0.5), (9000, 30, 0.15)],
    ]:
        case = Case("", "accuracy", lines, 0.5, 0.5 * (lines > 20), gain, page)
        yield {
            "lines": lines,
            "lines on a page": page,
            "true difference": f"{100 * true_difference(case):.2g}",
            "power if told the pages": called_different(case, gain, draws, told=True),
            "power": called_different(case, gain, draws),
        }


def threshold_table(draws):
    for errors, allowed, page in product(ERRORS, (0.01, 0.05), (10, 30, 100)):
        if page == 30 or "page" in errors:
            row = {"errors": errors, "allowed": allowed, "lines on a page": page}
            for lines in (120, 600, 2500, 10_000):
                failed, share, best = thresholds(errors, lines, page, allowed, draws)
                row[f"{lines} lines: fails, accepts"] = f"{failed:.1%}, {share:.0%}"
            yield row | {"could accept": best}


if __name__ == "__main__":
    tables = {"pages": pages_table, "crops": crops_table}
    tables |= {"power": power_table, "threshold": threshold_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help="By default, all.")
    parser.add_argument("--draws", type=int, default=1000)
    options = parser.parse_args()
    for name in options.tables or tables:
        for number, row in enumerate(tables[name](options.draws)):
            if not number:
                print("\n|", " | ".join(row), "|")
            cells = (f"{x:.1%}" if isinstance(x, float) else str(x) for x in row.values())
            print("|", " | ".join(cells), "|", flush=True)
