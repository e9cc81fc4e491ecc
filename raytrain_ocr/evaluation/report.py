"""Renders an evaluation as one HTML file, whose size does not grow with the data."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from raytrain_ocr.data.images import decode
from raytrain_ocr.data.storage.dataset import Dataset, Rows
from raytrain_ocr.evaluation.scored_lines import ScoredLines
from raytrain_ocr.files.outputs import FileKind
from raytrain_ocr.templates import render, thumbnail
from raytrain_ocr.text.metrics import Interval, share_interval
from raytrain_ocr.text.unicode import line_direction, main_direction
from raytrain_ocr.text.vocab import Vocabulary

SAMPLES_SHOWN = 40
CONFUSIONS_SHOWN = 24
CHARACTERS_SHOWN = 1000
THUMBNAIL = (720, 96)
CONFIDENT = 0.9
RANGES = 7
_CONFIDENCE_EDGES = np.array([0, 20, 40, 60, 80, 90, 99])  # In percent.

Pieces = list[tuple[str, bool]]  # The parts of a text, each with whether it is marked.


def page_kind(command: str) -> FileKind:
    """A command knows its own earlier reports by their footer."""
    footer = f'<small class="faint">Written by raytrain-ocr {command} --report.</small>'.encode()
    return FileKind("report", (".html", ".htm"), lambda page: footer in page)


REPORT = page_kind("eval")


class Bar(NamedTuple):
    """One row of a bar chart: the accuracy of the samples in one range."""

    name: str
    samples: int
    accuracy: float
    interval: Interval
    confidence: float


def render_report(
    lines: ScoredLines,
    rates: Mapping[str, Any],
    model: str,
    data: str,
    max_error: float,
    warnings: Sequence[str],
) -> str:
    """Returns the HTML of the report. `model` and `data` are their names."""
    dataset, wrong = lines.dataset, np.flatnonzero(lines.edits)
    confident = wrong[lines.confidences[wrong] >= CONFIDENT]

    def top(rows: Rows, values: NDArray[Any]) -> list[dict[str, Any]]:
        return [
            describe_line(dataset, row, lines.truth(row), [lines.prediction(row)], lines.vocab)
            | {"edits": lines.edits[row], "confidence": lines.confidences[row]}
            for row in heapq.nlargest(SAMPLES_SHOWN, rows, values.__getitem__)
        ]

    return render(
        "evaluation.html",
        model=model,
        data=data,
        protocol=rates["protocol"],
        max_error=max_error,
        warnings=warnings,
        rates=rates,
        intervals=lines.intervals,
        unit="character" if lines.vocab.tokenizer == "characters" else "token",
        by_length=_by_size(lines, lines.lengths),
        by_width=_by_size(lines, dataset.column("width")),
        by_confidence=_by_confidence(lines),
        confusions=Counter(_confusions(lines, wrong)).most_common(CONFUSIONS_SHOWN),
        wrong=len(wrong),
        worst=top(wrong, lines.edits),
        threshold=CONFIDENT,
        confident=len(confident),
        surest=top(confident, lines.confidences),
    )


def _confusions(lines: ScoredLines, rows: Rows) -> Iterator[tuple[str, str]]:
    """Yields pairs of a true and a predicted token. A deletion or an insertion has "" for one."""
    for row in rows:
        expected, predicted = map(lines.vocab.split, (lines.truth(row), lines.prediction(row)))
        for edit in Levenshtein.editops(expected, predicted):
            yield (
                "" if edit.tag == "insert" else expected[edit.src_pos],
                "" if edit.tag == "delete" else predicted[edit.dest_pos],
            )


def _by_size(lines: ScoredLines, sizes: NDArray[Any]) -> list[Bar]:
    """Returns the accuracy by size, in ranges that hold about the same number of samples."""
    shares = np.arange(RANGES) / RANGES
    starts = np.unique(np.quantile(sizes[lines.dataset.readable], shares, method="lower"))
    ranges = [members for members in _ranges(lines, sizes, starts) if members.any()]
    ends = (dict.fromkeys([sizes[members].min(), sizes[members].max()]) for members in ranges)
    return [_bar(lines, m, "–".join(map(str, both))) for m, both in zip(ranges, ends, strict=True)]


def _by_confidence(lines: ScoredLines) -> list[Bar]:
    ranges = _ranges(lines, 100 * lines.confidences, _CONFIDENCE_EDGES)
    ends = [*_CONFIDENCE_EDGES[1:], 100]
    return [
        _bar(lines, members, f"{start}–{end}%")
        for members, start, end in zip(ranges, _CONFIDENCE_EDGES, ends, strict=True)
        if members.any()
    ]


def _ranges(lines: ScoredLines, values: NDArray[Any], starts: NDArray[Any]) -> list[NDArray[Any]]:
    """Returns a mask of the readable samples for each range, given the ranges' lower ends."""
    indices = np.digitize(values, starts) - 1
    return [(indices == index) & lines.dataset.readable for index in range(len(starts))]


def _bar(lines: ScoredLines, members: NDArray[np.bool_], name: str) -> Bar:
    correct, samples = int(lines.correct[members].sum()), int(members.sum())
    confidence = float(lines.confidences[members].mean())
    return Bar(name, samples, correct / samples, share_interval(correct, samples), confidence)


def describe_line(
    dataset: Dataset, row: int, truth: str, predictions: list[str], vocab: Vocabulary
) -> dict[str, Any]:
    """Returns a line's image, the place where the user can find it, and its marked texts."""
    line = dataset.value("line", row)
    label, read = mark_differences(truth, predictions, vocab)
    always_rtl = vocab.direction == "rtl" and not vocab.by_line
    if_mixed = "rtl" if always_rtl else main_direction([truth])
    return {
        "image": thumbnail(decode(dataset.value("image", row), channels=3), THUMBNAIL),
        "place": dataset.value("name", row)[-200:] + (f", line {line}" if line else ""),
        "truth": label,
        "read": read,
        # All its texts run the way that the label does, so that the eye can compare them.
        "direction": line_direction(truth, if_mixed),
    }


def mark_differences(
    truth: str, predictions: list[str], vocab: Vocabulary
) -> tuple[Pieces, list[Pieces]]:
    """Marks what any prediction misses in the label, and what each one has instead."""
    expected, marked = vocab.split(truth), []
    missed = set[int]()
    for predicted in map(vocab.split, predictions):
        edits = Levenshtein.editops(expected, predicted)
        missed |= {edit.src_pos for edit in edits if edit.tag != "insert"}
        wrong = {edit.dest_pos for edit in edits if edit.tag != "delete"}
        marked.append(_pieces(predicted, wrong, vocab))
    return _pieces(expected, missed, vocab), marked


def _pieces(tokens: list[str], marked: set[int], vocab: Vocabulary) -> Pieces:
    pieces, offset = Pieces(), 0
    for is_marked, indices in groupby(range(len(tokens)), marked.__contains__):
        # It is joined from the start, to keep the spaces between tokens.
        text = vocab.join(tokens[: max(indices) + 1])
        pieces.append((text[offset:CHARACTERS_SHOWN], is_marked))
        if (offset := len(text)) > CHARACTERS_SHOWN:
            return [*pieces, ("…", False)]
    return pieces
