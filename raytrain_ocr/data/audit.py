"""Finds the samples that a model cannot learn from, and says why."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.images import should_rotate
from raytrain_ocr.data.layout import ROTATION_RATIOS, vertical_lines
from raytrain_ocr.data.loading.canvas import LengthCheck, Size, assign_buckets
from raytrain_ocr.data.loading.store import LabelStore
from raytrain_ocr.data.storage.dataset import Rows, Split
from raytrain_ocr.unicode_text import is_visible
from raytrain_ocr.vocab import Vocabulary

CASES_NAMED = 3


_HEADINGS = {
    "unreadable_image": "with an unreadable image",
    "empty_label": "with an empty label",
    "unknown_character": "with characters outside the dictionary",
    "label_too_long": "with a label too long for the model",
    "vertical_line": "with a vertical line that is not turned",
    "conflicting_labels": "with an image that has another label too",
}
_TURN = f"to turn such lines, set model.image.rotate_tall={ROTATION_RATIOS[0]}"


@dataclass
class Audit:
    samples: int
    usable: Rows = field(default_factory=lambda: np.zeros(0, np.int64))
    problems: Counter[str] = field(default_factory=Counter)  # Why samples are left out.
    doubts: Counter[str] = field(default_factory=Counter)  # What seems wrong with usable ones.
    cases: dict[str, list[str]] = field(default_factory=dict)
    unknown: Counter[str] = field(default_factory=Counter)
    longest_labels: dict[Size, int] = field(default_factory=dict)  # Of the usable, by canvas.
    labels: LabelStore = field(default_factory=LabelStore)  # Empty for a row that is not usable.

    def describe(self, counts: Counter[str], named: int = CASES_NAMED) -> str:
        """`counts` is the problems or the doubts."""
        lines = []
        for kind, count in counts.items():
            lines.append(f"  {count:,} {_HEADINGS[kind]}:")
            if kind == "unknown_character":
                listed = [f"{token!r} ×{n}" for token, n in self.unknown.most_common(40)]
                more = f" and {len(self.unknown) - 40:,} more" if len(self.unknown) > 40 else ""
                lines.append(f"    {', '.join(listed)}{more}")
            lines += [f"    {case}" for case in self.cases[kind][:named]]
            if count > named:
                lines.append(f"    and {count - named:,} more; `data check --json` names them all.")
        return "\n".join(lines)


def audit(
    split: Split,
    vocab: Vocabulary,
    image: ImageConfig,
    too_long: LengthCheck,
    name_all: bool = False,
) -> Audit:
    dataset, rows = split
    result = Audit(len(rows))
    heights, widths = dataset.column("height"), dataset.column("width")
    buckets = assign_buckets(heights, widths, image)
    usable, sideways = np.zeros(len(dataset), bool), np.zeros(len(dataset), bool)
    usable[rows] = True
    if vocab.tokenizer != "latex":
        sideways[vertical_lines(dataset)] = True
        sideways &= ~should_rotate(heights, widths, image.rotation_ratio)

    def ids_or_problem(row: int, label: str) -> list[int] | tuple[str, str]:
        if not dataset.readable[row]:
            return "unreadable_image", f"the image {dataset.value('fault', row)}"
        if not is_visible(label):
            return "empty_label", f"{label[:20]!a} leaves no ink" if label.strip() else "no text"
        try:
            ids = vocab.encode(label)
        except KeyError:
            result.unknown.update(token for token in vocab.targets(label) if token not in vocab.ids)
            return "unknown_character", repr(label[:60])
        canvas = image.sizes[buckets[row]]
        if reason := too_long(ids, canvas):
            return "label_too_long", f"the line is vertical; {_TURN}" if sideways[row] else reason
        result.longest_labels[canvas] = max(result.longest_labels.get(canvas, 0), len(ids))
        return ids

    def note(counts: Counter[str], row: int, kind: str, detail: str) -> None:
        counts[kind] += 1
        if name_all or counts[kind] <= CASES_NAMED:
            result.cases.setdefault(kind, []).append(f"{dataset.origin(row)}: {detail}")

    for row, label in enumerate(dataset.labels()):
        found = ids_or_problem(row, label) if usable[row] else []
        result.labels.append(found if isinstance(found, list) else [])
        if isinstance(found, tuple):
            usable[row] = False
            note(result.problems, row, *found)
    result.usable = np.flatnonzero(usable)
    for row in np.flatnonzero(usable & sideways).tolist():
        note(result.doubts, row, "vertical_line", _TURN)
    for row, detail in _conflicts(Split(dataset, result.usable), vocab):
        note(result.doubts, row, "conflicting_labels", detail)
    return result


def _conflicts(split: Split, vocab: Vocabulary) -> Iterator[tuple[int, str]]:
    """Each row whose pixels have another label in another row."""
    dataset, rows = split
    fingerprints = dataset.column("fingerprint")
    _, image_of, copies = np.unique(fingerprints[rows], return_inverse=True, return_counts=True)
    repeated = rows[copies[image_of] > 1].tolist()
    labels = [vocab.join(vocab.split(dataset.value("label", row))) for row in repeated]
    by_image: dict[int, dict[str, None]] = {}
    for row, label in zip(repeated, labels, strict=True):
        by_image.setdefault(fingerprints[row], {})[label] = None
    for row, label in zip(repeated, labels, strict=True):
        if other := next((text for text in by_image[fingerprints[row]] if text != label), None):
            yield row, f"{label[:60]!r} here, and {other[:60]!r} elsewhere"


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
