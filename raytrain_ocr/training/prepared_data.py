"""Checks packed data against a model, and opens it for training and validation."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from raytrain_ocr.config import ImageConfig, RecognizerConfig
from raytrain_ocr.data.audit import Audit, audit, describe_overlap, overlap
from raytrain_ocr.data.hold_out import WHY_EXCLUDED
from raytrain_ocr.data.images import MISSING
from raytrain_ocr.data.loading.store import ImageStore
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.data.storage.dataset import Rows, Split
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.errors import InputError
from raytrain_ocr.networks.ctc.widening import widened
from raytrain_ocr.networks.recognizer import Recognizer


@dataclass(frozen=True)
class PreparedData:
    """The training and validation data, as one model config can use them.

    The fields take a pass over every label, so the driver computes them and sends them to the
    workers. Each process opens the images for itself, when it first uses them.
    """

    key: str  # It identifies the data and the model config that this is valid for.
    packs: PackedData
    image: ImageConfig  # It may be wider than the config's.
    cache_bytes: float  # For the decoded images of each split.
    audit: Audit  # The usable training samples, with their token ids.
    language: LanguageModel
    notes: list[str]
    own_samples: int  # The training samples that are not synthetic, and not from the teacher.
    own_usable: int
    opened: tuple[Split, Split] | None  # The splits, if this process has opened them for the audit.

    @cached_property
    def train_images(self) -> ImageStore:
        return ImageStore(self._splits[0].dataset, self.image, self.cache_bytes)

    @cached_property
    def val_images(self) -> ImageStore:
        return ImageStore(self._splits[1].dataset, self.image, self.cache_bytes)

    @property
    def val_rows(self) -> Rows:
        return self._splits[1].rows

    @property
    def real_rows(self) -> Rows:
        """The rows that are trained on and are not synthetic."""
        return self.audit.usable[self._splits[0].dataset.real()[self.audit.usable]]

    def seen_images(self) -> SeenImages:
        (train, _), (val, val_rows) = self._splits
        checked = np.concatenate([train.checked_images(), val.checked_images()])
        held_out = val.column("fingerprint")[[] if self.packs.val else val_rows]
        return SeenImages(train.column("fingerprint")[self.real_rows], checked, held_out)

    def check_left_out(self, limit: float) -> None:
        """Raises InputError if more than this share of the samples is unusable, for any reason."""
        _check_left_out(self.audit, self.own_samples, self.own_usable, limit)

    @cached_property
    def _splits(self) -> tuple[Split, Split]:
        return self.opened or self.packs.open()

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the opened images, which must not be sent to another process."""
        return {field.name: getattr(self, field.name) for field in fields(self)} | {"opened": None}


def prepare_data(
    model: Recognizer,
    config: RecognizerConfig,
    packs: PackedData,
    cache_gib: float,
    earlier: PreparedData | None = None,
    widen: float | None = None,
) -> PreparedData:
    """Finds the samples that `model` can learn from, and counts their n-grams.

    Args:
        config: The config that `model` was built from.
        earlier: Is returned, with its decoded images, if it is for the same data and config.
        widen: The `model.image.widen` of a run that resumes. A new run's follows from the data.

    Raises:
        InputError: No sample is usable, or the labels do not suit the tokenizer.
    """
    key = repr((packs.train, packs.val, packs.digests(), config, cache_gib, widen))
    if earlier and earlier.key == key:
        return earlier
    train, val = packs.open()
    image = config.image.model_copy(update={"widen": widen}) if widen else widened(model, train)
    found = audit(train, packs.vocab, image, model.too_long)
    if packs.vocab.tokenizer == "latex" and _is_prose(train.dataset.labels()):
        raise InputError(
            "The labels have spaces but no LaTeX, and the latex tokenizer would drop the spaces. "
            "For text lines, set model.tokenizer=characters."
        )
    own = train.dataset.own()  # Added lines must not hide that the user's own are unusable.
    samples, usable = int(own[train.rows].sum()), int(own[found.usable].sum())
    _check_left_out(found, samples, usable, limit=1)

    notes = [f"Left out of training:\n{found.describe(found.problems)}"] if found.problems else []
    if found.doubts:
        notes.append(f"Trained on, but worth a look:\n{found.describe(found.doubts)}")
    held_out = len(val.rows) if val.dataset is train.dataset else 0
    if dropped := len(train.dataset) - len(train.rows) - held_out:
        notes.append(f"{dropped:,} labels of a model are left out: their images {WHY_EXCLUDED}.")
    notes += [*train.dataset.describe_marked(), *_check_validation(model, image, train, val)]

    texts = _lines_to_count(train, packs.corpus) if config.ngram_order else []
    language = LanguageModel().fit(config, texts, packs.lexicon, packs.vocab)
    cache_bytes = cache_gib * 2**30
    return PreparedData(
        key, packs, image, cache_bytes, found, language, notes, samples, usable, (train, val)
    )


def _lines_to_count(train: Split, corpus: list[str]) -> list[str]:
    """Returns the lines for the n-grams. Copies count once, so that no name looks common."""
    dataset, rows = train
    labels = Split(dataset, dataset.without_copies(rows)).real_labels()
    known = {" ".join(label.split()) for label in labels}
    return [*labels, *(line for line in corpus if line not in known)]


def _check_left_out(found: Audit, samples: int, usable: int, limit: float) -> None:
    if usable and (samples - usable) / samples <= limit:
        return
    fact, fixes = "No training sample is usable.", []
    if usable:
        fact = f"Over {limit:.0%} of the {samples:,} training samples would be left out."
        share = math.ceil(100 * (samples - usable) / samples) / 100
        fixes.append(f"To train on the other {usable:,}, set data.max_unreadable={share:g}.")
    if any(f"the image {MISSING}" in case for case in found.cases.get("unreadable_image", ())):
        fixes.insert(0, "If the paths of the unreadable images start elsewhere, set data.root.")
    raise InputError(f"{' '.join([fact, *fixes])}\n{found.describe(found.problems)}")


def _is_prose(labels: Iterator[str]) -> bool:
    """Returns whether the labels look like ordinary text, and not like formulas."""
    some = list(islice(labels, 5000))
    with_words = sum(bool(re.search(r"\w\w \w|\w \w\w", label)) for label in some)
    return with_words > 10 * sum(bool(re.search(r"[\\{}^_=]", label)) for label in some)


def _check_validation(model: Recognizer, image: ImageConfig, train: Split, val: Split) -> list[str]:
    """Returns notes about the validation data. Raises InputError if it cannot be used at all."""
    if not len(val.rows):
        checked = " with a person's label" if train.dataset.by_model().any() else ""
        raise InputError(f"data.train has too few images{checked} to hold any out. Give data.val.")
    found = audit(val, model.vocab, image, model.too_long)
    if found.problems["unreadable_image"] == found.samples:
        raise InputError(f"No validation image is readable.\n{found.describe(found.problems)}")
    notes = []
    if val.dataset is train.dataset:
        notes.append(f"There is no data.val, so {len(val.rows):,} samples are held out for it.")
    else:
        notes += [f"In data.val: {note}" for note in val.dataset.describe_marked()]
    if hard := found.problems + found.doubts:
        notes.append(f"Hard or impossible to get right in validation:\n{found.describe(hard)}")
    return notes + describe_overlap(overlap(train, val), val)
