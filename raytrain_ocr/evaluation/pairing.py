"""Pairs two models' predictions line by line, and tests the difference in each metric."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.data.hold_out import first_copies, page_groups
from raytrain_ocr.data.storage.dataset import Dataset, Rows, Split
from raytrain_ocr.errors import InputError
from raytrain_ocr.evaluation.significance import Difference, Groups, paired_difference
from raytrain_ocr.text.metrics import Tally, score_sample
from raytrain_ocr.text.vocab import Vocabulary

# The count by which each line weighs in a metric.
WEIGHTS = {
    "accuracy": "samples",
    "cer": "characters",
    "edit_distance": "samples",
    "bleu": "expected_tokens",
    "token_accuracy": "expected_tokens",
    "same_rendering": "samples",
}
_BY_LENIENCE = ("characters", "words", "latex")


def common_rules(vocabs: Sequence[Vocabulary]) -> Vocabulary:
    """Returns rules for comparing texts, which forgive whatever one model's own rules forgive."""
    tokenizer = max((vocab.tokenizer for vocab in vocabs), key=_BY_LENIENCE.index)
    first, normalize = vocabs[0], any(vocab.normalize for vocab in vocabs)
    return Vocabulary((), tokenizer, first.direction, normalize=normalize, by_line=first.by_line)


def groups_of(scored: Split, page_pattern: str | None = None) -> Groups:
    """Groups the lines of a page, and copies. Rows that are not scored get a group too."""
    dataset, rows = scored
    pages = dataset.pages() if page_pattern is None else _pages_by_name(dataset, page_pattern)
    numbers = page_groups(pages, first_copies(dataset, dataset.readable))
    return Groups(numbers, are_pages=bool(pages[rows[dataset.readable[rows]]].all()))


def _pages_by_name(dataset: Dataset, pattern: str) -> NDArray[np.uint64]:
    numbers, pages = dict[object, int](), []
    for row, name in enumerate(dataset.texts("name").to_pylist()):
        try:
            found = re.search(pattern, name)
        except re.error as error:
            raise InputError(f"The page pattern is not a regular expression: {error}.") from None
        if not found:
            raise InputError(f"The page pattern {pattern} is not in {dataset.origin(row)}.")
        pages.append(numbers.setdefault(found.groups() or found[0], len(numbers) + 1))
    return np.array(pages, np.uint64)


class Disagreement(NamedTuple):
    """A line that the two models read differently. Each pair has the first model first."""

    row: int
    texts: tuple[str, str]
    edits: tuple[int, int]


class Pairing:
    """Scores the predictions of two models for the same rows, by the same rules.

    Args:
        dataset: Holds the labels.
        rows: The rows to score.
        texts: The predictions of each model, for every row of the dataset.
        rules: Splits a text into tokens.
        normalize: Is applied to each label and each prediction before they are compared.

    Attributes:
        metrics: The names of those that can be tested.
        rates: The metrics of each model.
        disagreements: The lines with different predictions, in the order of the data.
    """

    def __init__(
        self,
        dataset: Dataset,
        rows: Rows,
        texts: Sequence[Sequence[str]],
        rules: Vocabulary,
        normalize: Callable[[str], str],
    ) -> None:
        self.dataset, self.rules, self.normalize, self._rows = dataset, rules, normalize, rows
        self.disagreements: list[Disagreement] = []
        self._weights = {name: np.zeros(len(dataset)) for name in WEIGHTS.values()}
        tallies, swaps = (Tally(), Tally()), []
        for row in rows.tolist():
            truth, readable = self.truth(row), dataset.readable[row]
            one, other = (normalize(predictions[row]) for predictions in texts)
            first = second = score_sample(truth, one if readable else None, rules)
            if one != other and rules.split(other) != first.predicted:
                second = score_sample(truth, other, rules)
                edits = int(first.counts["edits"]), int(second.counts["edits"])
                self.disagreements.append(Disagreement(row, (one, other), edits))
                swaps.append(np.subtract([*second.counts.values()], [*first.counts.values()]))
            for tally, score in zip(tallies, (first, second), strict=True):
                tally.add(**score.counts)
            for name, weights in self._weights.items():
                weights[row] = first.counts[name]
        self.rates = [tally.rates() for tally in tallies]
        self.metrics = [name for name in WEIGHTS if name in self.rates[0]]
        # What a line adds to BLEU depends a little on the lines that were swapped before it. The
        # mean of both directions gives the same test whichever model is first.
        self._changes = (
            _changes(tallies[0], swaps) - _changes(tallies[1], (-s for s in swaps))
        ) / 2

    def truth(self, row: int) -> str:
        return self.normalize(self.dataset.value("label", row))

    def difference(self, metric: str, groups: Groups) -> Difference:
        """Tests one metric. `groups` has a number for every row of the dataset."""
        sizes, changes = self._weights[WEIGHTS[metric]], np.zeros(len(self.dataset))
        shares = self._changes[:, self.metrics.index(metric)]
        changes[[line.row for line in self.disagreements]] = shares * max(sizes.sum(), 1)
        # Rounding turns the changes of accuracy and CER back into whole numbers.
        lines, groups = (changes.round(6)[self._rows], sizes[self._rows]), groups.take(self._rows)
        found = paired_difference(*lines, groups.numbers)
        if not groups.are_pages:  # A few runs can agree by chance, so they only ever add doubt.
            in_runs = paired_difference(*lines, groups.for_test(*lines))
            ends = *found.interval, *in_runs.interval
            found = Difference(0, (min(ends), max(ends)), max(found.p_value, in_runs.p_value))
        return found._replace(value=self.rates[1][metric] - self.rates[0][metric])


def _changes(start: Tally, swaps: Iterable[NDArray[np.float64]]) -> NDArray[np.float64]:
    """Returns (lines, metrics): how the metrics move as each prediction is swapped for the other.

    The changes add up to the whole difference, also for a metric that is no sum over the lines.
    """
    path = []
    for counts in accumulate(swaps, initial=np.array([*start.counts.values()], float)):
        rates = Tally(dict(zip(start.counts, counts.tolist(), strict=True))).rates()
        path.append([rates[metric] for metric in WEIGHTS if metric in rates])
    return np.diff(path, axis=0)
