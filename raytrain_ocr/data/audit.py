"""Finds the samples that a model cannot learn from, and says why."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.canvas import Size, buckets_of
from raytrain_ocr.data.dataset import Rows, Split
from raytrain_ocr.data.store import LabelStore
from raytrain_ocr.vocab import Vocabulary

CASES_NAMED = 3

# Given a label's ids and its image's canvas, says why the model cannot write it, if so.
LengthCheck = Callable[[list[int], Size], str | None]

_HEADINGS = {
    "unreadable_image": "with an unreadable image",
    "empty_label": "with an empty label",
    "unknown_character": "with characters outside the dictionary",
    "label_too_long": "with a label too long for the model",
}


@dataclass
class Audit:
    samples: int
    usable: Rows = field(default_factory=lambda: np.zeros(0, np.int64))
    problems: Counter[str] = field(default_factory=Counter)
    cases: dict[str, list[str]] = field(default_factory=dict)
    unknown: Counter[str] = field(default_factory=Counter)
    longest_labels: dict[Size, int] = field(default_factory=dict)  # Of the usable, by canvas.
    labels: LabelStore = field(default_factory=LabelStore)  # Empty for a row that is not usable.

    def describe(self) -> str:
        lines = []
        for kind, count in self.problems.items():
            lines.append(f"  {count:,} {_HEADINGS[kind]}:")
            if kind == "unknown_character":
                listed = [f"{token!r} ×{n}" for token, n in self.unknown.most_common(40)]
                more = f" and {len(self.unknown) - 40:,} more" if len(self.unknown) > 40 else ""
                lines.append(f"    {', '.join(listed)}{more}")
            lines += [f"    {case}" for case in self.cases[kind]]
        return "\n".join(lines)


def audit(split: Split, vocab: Vocabulary, image: ImageConfig, too_long: LengthCheck) -> Audit:
    dataset, rows = split
    result = Audit(len(rows))
    buckets = buckets_of(dataset.column("height"), dataset.column("width"), image)
    usable = np.zeros(len(dataset), bool)
    usable[rows] = True

    def ids_or_problem(row: int, label: str) -> list[int] | tuple[str, str]:
        if not dataset.readable[row]:
            return "unreadable_image", f"the image {dataset.value('fault', row)}"
        try:
            ids = vocab.encode(label)
        except KeyError:
            result.unknown.update(token for token in vocab.split(label) if token not in vocab.ids)
            return "unknown_character", repr(label[:60])
        if not ids:
            return "empty_label", "no text"
        canvas = image.sizes[buckets[row]]
        if reason := too_long(ids, canvas):
            return "label_too_long", reason
        result.longest_labels[canvas] = max(result.longest_labels.get(canvas, 0), len(ids))
        return ids

    for row, label in enumerate(dataset.labels()):
        found = ids_or_problem(row, label) if usable[row] else []
        result.labels.append(found if isinstance(found, list) else [])
        if isinstance(found, tuple):
            kind, detail = found
            usable[row] = False
            result.problems[kind] += 1
            if result.problems[kind] <= CASES_NAMED:
                result.cases.setdefault(kind, []).append(f"{dataset.origin(row)}: {detail}")
    result.usable = np.flatnonzero(usable)
    return result


def overlap(train: Split, val: Split) -> Rows:
    trained_on = train.dataset.column("fingerprint")[train.rows]
    # NumPy 2.0's other method overflows on these unsigned values.
    seen = np.isin(val.dataset.column("fingerprint"), trained_on, kind="sort")
    seen &= val.dataset.readable
    return val.rows[seen[val.rows]]


def describe_overlap(repeated: Rows, val: Split) -> list[str]:
    return [
        f"{len(repeated):,} validation images are in the training data too, which flatters the "
        f"scores. The first: {val.dataset.origin(row)}"
        for row in repeated[:1]
    ]
