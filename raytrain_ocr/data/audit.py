"""Encodes the labels, and finds the samples that a model cannot train on, with the reasons."""

import html
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from html.entities import html5

import numpy as np

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.images import should_rotate
from raytrain_ocr.data.layout import (
    ROTATION_RATIOS,
    TURNED_ADVICE,
    turned_by_corners,
    vertical_lines,
)
from raytrain_ocr.data.loading.canvas import LengthCheck, Size, assign_buckets
from raytrain_ocr.data.loading.store import LabelStore
from raytrain_ocr.data.storage.dataset import CASES_NAMED, Rows, Split
from raytrain_ocr.text.unicode import is_visible
from raytrain_ocr.text.vocab import Vocabulary

_HEADINGS = {
    "unreadable_image": "with an unreadable image",
    "empty_label": "with an empty label",
    "unknown_character": "with characters outside the dictionary",
    "label_too_long": "with a label too long for the model",
    "vertical_line": "with a vertical line that is not rotated",
    "turned_box": "with a box that is turned by the order of its corners",
    "conflicting_labels": "with an image that has another label too",
    "escaped_label": "with an HTML or XML entity left in the label",
}
_ENTITY = re.compile(r"&(#\d{1,7}|#[xX][0-9a-fA-F]{1,6}|[A-Za-z][A-Za-z0-9]{1,31});")
_ROTATE_ADVICE = f"to rotate such lines, set model.image.rotate_tall={ROTATION_RATIOS[0]}"


@dataclass
class Audit:
    """The result of `audit`. The counters and `cases` are keyed by the kinds in `_HEADINGS`."""

    samples: int
    usable: Rows = field(default_factory=lambda: np.zeros(0, np.int64))
    problems: Counter[str] = field(default_factory=Counter)  # Samples that are left out.
    doubts: Counter[str] = field(default_factory=Counter)  # Usable samples that look wrong.
    cases: dict[str, list[str]] = field(default_factory=dict)  # Examples, with their origins.
    unknown: Counter[str] = field(default_factory=Counter)  # Tokens outside the vocabulary.
    longest_labels: dict[Size, int] = field(default_factory=dict)  # Usable ones, by canvas.
    labels: LabelStore = field(default_factory=LabelStore)  # Empty for a row that is not usable.

    def describe(self, counts: Counter[str], limit: int = CASES_NAMED) -> str:
        """Formats `problems` or `doubts` for the user, with up to `limit` examples of each kind."""
        lines = []
        for kind, count in counts.items():
            lines.append(f"  {count:,} {_HEADINGS[kind]}:")
            if kind == "unknown_character":
                listed = [f"{token!r} ×{n}" for token, n in self.unknown.most_common(40)]
                more = f" and {len(self.unknown) - 40:,} more" if len(self.unknown) > 40 else ""
                lines.append(f"    {', '.join(listed)}{more}")
            lines += [f"    {case}" for case in self.cases[kind][:limit]]
            if count > limit:
                lines.append(f"    and {count - limit:,} more; `data check --json` names them all.")
        return "\n".join(lines)


def audit(
    split: Split,
    vocab: Vocabulary,
    image: ImageConfig,
    too_long: LengthCheck,
    name_all: bool = False,
) -> Audit:
    """Checks every sample of a split against a model, and encodes the usable labels.

    Args:
        split: The samples to check.
        vocab: The model's vocabulary.
        image: The `model.image` section of the config.
        too_long: The model's check of a label's length.
        name_all: If True, `cases` lists every affected sample and not only the first few.

    Returns:
        The usable rows, their encoded labels, and what is wrong with the other rows.
    """
    dataset, rows = split
    result = Audit(len(rows))
    heights, widths = dataset.column("height"), dataset.column("width")
    buckets = assign_buckets(heights, widths, image)
    usable, unrotated, turned = np.zeros((3, len(dataset)), bool)
    usable[rows] = turned[turned_by_corners(dataset)] = True
    if vocab.tokenizer != "latex":
        unrotated[vertical_lines(dataset)] = True
        unrotated &= ~should_rotate(heights, widths, image.rotation_ratio)

    def ids_or_problem(row: int, label: str) -> list[int] | tuple[str, str]:
        """Returns the label's class ids, or the kind of problem and its detail."""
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
            if turned[row]:
                reason = f"the box is turned; {TURNED_ADVICE}"
            elif unrotated[row]:
                reason = f"the line is vertical; {_ROTATE_ADVICE}"
            return "label_too_long", reason
        result.longest_labels[canvas] = max(result.longest_labels.get(canvas, 0), len(ids))
        return ids

    def record(counts: Counter[str], row: int, kind: str, detail: str) -> None:
        counts[kind] += 1
        if name_all or counts[kind] <= CASES_NAMED:
            result.cases.setdefault(kind, []).append(f"{dataset.origin(row)}: {detail}")

    for row, label in enumerate(dataset.labels()):
        found = ids_or_problem(row, label) if usable[row] else []
        result.labels.append(found if isinstance(found, list) else [])
        if isinstance(found, tuple):
            usable[row] = False
            record(result.problems, row, *found)
        elif "&" in label and found and (entity := _first_entity(label)):
            detail = f"{entity!r} is learnt as it is written, and not as {html.unescape(entity)!r}"
            record(result.doubts, row, "escaped_label", detail)
    result.usable = np.flatnonzero(usable)
    for row in np.flatnonzero(usable & unrotated).tolist():
        record(result.doubts, row, "vertical_line", _ROTATE_ADVICE)
    for row in np.flatnonzero(usable & turned).tolist():
        record(result.doubts, row, "turned_box", TURNED_ADVICE)
    for row, detail in _conflicts(Split(dataset, result.usable), vocab):
        record(result.doubts, row, "conflicting_labels", detail)
    return result


def _first_entity(label: str) -> str | None:
    known = (m[0] for m in _ENTITY.finditer(label) if m[1][0] == "#" or f"{m[1]};" in html5)
    return next(known, None)


def _conflicts(split: Split, vocab: Vocabulary) -> Iterator[tuple[int, str]]:
    """Yields each row whose image has a different label in another row, with a description."""
    dataset, rows = split
    fingerprints = dataset.column("fingerprint")
    _, image_index, copies = np.unique(fingerprints[rows], return_inverse=True, return_counts=True)
    repeated = rows[copies[image_index] > 1].tolist()
    labels = [vocab.join(vocab.split(dataset.value("label", row))) for row in repeated]
    by_image: dict[int, dict[str, None]] = {}
    for row, label in zip(repeated, labels, strict=True):
        by_image.setdefault(fingerprints[row], {})[label] = None
    for row, label in zip(repeated, labels, strict=True):
        if other := next((text for text in by_image[fingerprints[row]] if text != label), None):
            yield row, f"{label[:60]!r} here, and {other[:60]!r} elsewhere"


def overlap(train: Split, val: Split) -> Rows:
    """Returns the validation rows whose image is also in the training split."""
    trained_on = train.dataset.column("fingerprint")[train.rows]
    # In NumPy 2.0, `kind="table"` overflows on these uint64 values.
    seen = np.isin(val.dataset.column("fingerprint"), trained_on, kind="sort")
    seen &= val.dataset.readable
    return val.rows[seen[val.rows]]


def describe_overlap(repeated: Rows, val: Split) -> list[str]:
    """Returns a list with one warning about the result of `overlap`, or an empty list."""
    return [
        f"{len(repeated):,} validation images are in the training data too, which inflates the "
        f"scores. The first: {val.dataset.origin(row)}"
        for row in repeated[:1]
    ]
