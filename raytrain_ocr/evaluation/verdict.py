"""The result of `compare`, and what it means in plain words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from raytrain_ocr.evaluation.significance import FEWEST_GROUPS, FEWEST_RUNS, LEVEL, LINES_PER_RUN
from raytrain_ocr.text.metrics import HIGHER_IS_BETTER, Interval

if TYPE_CHECKING:
    from raytrain_ocr.evaluation.evaluate import Scores

ORDINALS = ("first", "second")
HEADINGS = ("metric", "first", "second", "difference", "95% interval", "p-value")


@dataclass(frozen=True)
class MetricTest:
    """The paired test of one metric.

    Attributes:
        samples: The number of lines.
        scores: The score of each model.
        difference: The second score minus the first.
        interval: The 95% confidence interval of the difference.
        p_value: It is below 0.05 exactly if the interval does not hold 0.
        margin: About the smallest difference that these lines can show.
        better: The index of the better model, 0 or 1, or None if the difference may be chance.
    """

    samples: int
    scores: list[float]
    difference: float
    interval: Interval
    p_value: float
    margin: float
    better: int | None

    def format(self, value: float, sign: str = "") -> str:
        """Returns a value in percent, with enough decimals to show two digits of the margin."""
        decimals = min(max(1 - math.floor(math.log10(100 * self.margin)), 1), 6)
        return f"{100 * value:{sign}.{decimals}f}"

    def describe_gap(self, metric: str) -> str:
        """Describes a real difference, as the better model's."""
        low, high = (self.format(end) for end in sorted(map(abs, self.interval)))
        return (
            f"Its {metric} is {self.format(abs(self.difference))} points "
            f"{'higher' if metric in HIGHER_IS_BETTER else 'lower'}, which is more than chance "
            f"explains. The true gap is likely from {low} to {high} points."
        )

    def cells(self) -> list[str]:
        """Returns the columns of HEADINGS after the first."""
        return [
            *(f"{self.format(score)}%" for score in self.scores),
            self.format(self.difference, "+"),
            " to ".join(self.format(end, "+") for end in self.interval),
            f"{self.p_value:.3f}" if self.p_value >= 0.001 else "<0.001",
        ]


@dataclass(frozen=True)
class Comparison(MetricTest):
    """The test of the metric that decides the verdict, and everything else that `compare` found.

    Attributes:
        metric: The name of that metric.
        models: Each model's checkpoint, followed by its overrides.
        differing: The number of lines that the models read differently.
        only_right: For each model, the number of lines that only it reads right.
        groups: The number of pages, and of different images that have no page.
        p_value_without_runs: The p-value if neighbouring images have nothing in common. It is None
            if the pages are known, since runs of neighbours then need not stand in for them.
        metrics: The test of every metric.
        without_trained_on: If a model has trained on some lines, the test of the others.
        evaluations: What `eval` gives for each model.
    """

    metric: str
    models: list[str]
    differing: int
    only_right: list[int]
    groups: int
    p_value_without_runs: float | None
    metrics: dict[str, MetricTest] = field(repr=False)
    without_trained_on: MetricTest | None
    evaluations: list["Scores"] = field(repr=False)

    @property
    def verdict(self) -> str:
        """Says whether the difference is real, how large it may be, and what it leaves out."""
        # Accuracy does not see a gain within lines that stay wrong, and CER is led by a few lines.
        name = "cer" if self.metric == "accuracy" else "accuracy"
        if (other := self.metrics[name]).better in (None, self.better):
            return self._verdict_of_the_metric()
        assert other.better is not None
        return (
            f"{self._verdict_of_the_metric()} But by {name}, the {ORDINALS[other.better]} model is "
            f"better. {other.describe_gap(name)}"
        )

    def _verdict_of_the_metric(self) -> str:
        if self.better is not None:
            return f"The {ORDINALS[self.better]} model is better. {self.describe_gap(self.metric)}"
        if self.groups < FEWEST_GROUPS:
            return (
                f"This data cannot show a real difference of any size. That takes at least "
                f"{FEWEST_GROUPS} pages or images, and it has {self.groups}."
            )
        why = "chance can explain the gap" if self.difference else "it is the same for both"
        high = max(map(abs, self.interval))
        return (
            f"These lines show no real difference in {self.metric}: {why}. "
            f"They cannot show a gap of less than about {self.format(self.margin)} points, and the "
            f"true gap may be as large as {self.format(high)}."
        )

    @property
    def notes(self) -> list[str]:
        """What a reader must know before trusting the verdict."""
        return list(self._notes())

    def _notes(self) -> Iterator[str]:
        if self.groups < self.samples:
            at_most = "" if self.p_value_without_runs is None else "at most "
            yield (
                "Lines of one page and copies of one image are not independent, so the test counts "
                f"these {self.samples:,} lines as {at_most}{self.groups:,}."
            )
        if self.groups < min(self.samples, FEWEST_GROUPS):
            yield "For a verdict that holds only for these pages, give --page-pattern '.+'."
        for ordinal, own in zip(ORDINALS, self.evaluations, strict=True):
            if "trained_on" in own:
                yield (
                    f"The {ordinal} model has trained on {own['trained_on']:,} of the lines, so "
                    "the verdict may not hold for new ones."
                )
        if rest := self.without_trained_on:
            first, second, *_ = rest.cells()
            meaning = "chance can explain that"
            if rest.better is not None:
                meaning = f"the {ORDINALS[rest.better]} model is better"
            yield (
                f"On {rest.samples:,} lines that neither model has trained on, {self.metric} is "
                f"{first} and {second}: {meaning}."
            )
        alone = self.p_value_without_runs
        if self.better is None and alone is not None and alone < LEVEL:
            yield (
                "Neighbouring lines may be from one page, so the test counts a run of them once. "
                "The gap would be real if they had nothing in common. If the names of the images "
                "show their pages, give --page-pattern. If no two share a page, make it '.+'."
            )
        if (
            self.better is not None
            and alone is not None
            and self.groups < FEWEST_RUNS * LINES_PER_RUN
        ):
            yield (
                f"If these lines are from fewer than {FEWEST_RUNS} pages, the verdict may hold "
                "only for those pages."
            )
        if any(
            not math.isclose(score, cast(float, own.get(name, score)))
            for name, test in self.metrics.items()
            for score, own in zip(test.scores, self.evaluations, strict=True)
        ):
            yield (
                "The models split or normalise text in different ways. Both are scored by the more "
                "lenient rules here, so some scores differ from those of `eval`."
            )
