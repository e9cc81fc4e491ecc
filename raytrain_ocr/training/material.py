"""The data as one kind of model can use it. The next trial in the same process reuses it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from raytrain_ocr.config import Config, SvtrConfig
from raytrain_ocr.data.audit import Audit, audit, describe_overlap, overlap
from raytrain_ocr.data.dataset import Rows, Split
from raytrain_ocr.data.splits import MAX_LABELS_IMITATED, PackedData
from raytrain_ocr.data.store import ImageStore
from raytrain_ocr.errors import InputError
from raytrain_ocr.models.language import Language
from raytrain_ocr.models.recognizer import Recognizer


@dataclass(frozen=True)
class Examination:
    """What takes a pass over every label. The driver makes it, and sends it to the workers."""

    key: str  # Of the data and the model that it holds for.
    audit: Audit
    language: Language
    notes: list[str]


@dataclass(frozen=True)
class Material:
    examination: Examination
    train: ImageStore
    val: ImageStore
    val_rows: Rows


_latest: dict[tuple[str, float], Material] = {}


def material_for(
    model: Recognizer, config: Config, data: PackedData, known: Examination | None = None
) -> Material:
    """Raises InputError if the data cannot be trained on."""
    key = repr((data.train, data.val, data.digests(), config.model, config.data.max_unreadable))
    cache_bytes = config.data.cache_gib * 2**30
    if (key, cache_bytes) not in _latest:
        _latest.clear()
        train, val = data.open()
        if not known or known.key != key:  # A trial may have another model than its search.
            known = _examined(key, model, config, data, train, val)
        images, val_images = (ImageStore(s.dataset, model.image, cache_bytes) for s in (train, val))
        _latest[key, cache_bytes] = Material(known, images, val_images, val.rows)
    return _latest[key, cache_bytes]


def _examined(
    key: str, model: Recognizer, config: Config, data: PackedData, train: Split, val: Split
) -> Examination:
    found = audit(train, data.vocab, model.image, model.too_long)
    real = train.dataset.real()  # Synthetic lines must not hide that the user's own are unusable.
    own = int(real[train.rows].sum())
    if found.problems["unreadable_image"] > config.data.max_unreadable * own:
        raise InputError(
            f"Over {config.data.max_unreadable:.0%} of the {own:,} training images are "
            "unreadable. If their paths start elsewhere, set data.root; to train without them, "
            f"raise data.max_unreadable.\n{found.describe()}"
        )
    if not real[found.usable].any():
        raise InputError(f"No training sample is usable.\n{found.describe()}")
    if data.vocab.tokenizer == "latex" and _is_prose(train.dataset.labels()):
        raise InputError(
            "The labels have spaces but no LaTeX, and the latex tokenizer would drop the spaces. "
            "For text lines, set model.tokenizer=characters."
        )
    notes = [f"Left out of training:\n{found.describe()}"] if found.problems else []
    notes += _check_validation(model, train, val)

    counted = isinstance(config.model, SvtrConfig) and config.model.ngram
    texts = [*train.distinct_labels(MAX_LABELS_IMITATED), *data.corpus] if counted else []
    language = Language().taught(config.model, texts, data.lexicon, data.vocab)
    return Examination(key, found, language, notes)


def _is_prose(labels: Iterator[str]) -> bool:
    some = list(islice(labels, 5000))
    with_words = sum(bool(re.search(r"\w\w \w|\w \w\w", label)) for label in some)
    return with_words > 10 * sum(bool(re.search(r"[\\{}^_=]", label)) for label in some)


def _check_validation(model: Recognizer, train: Split, val: Split) -> list[str]:
    if not len(val.rows):
        raise InputError("data.train has too few images to hold any out. Give data.val.")
    found = audit(val, model.vocab, model.image, model.too_long)
    if found.problems["unreadable_image"] == found.samples:
        raise InputError(f"No validation image is readable.\n{found.describe()}")
    notes = []
    if val.dataset is train.dataset:
        notes.append(f"There is no data.val, so {len(val.rows):,} samples are held out for it.")
    if found.problems:
        notes.append(f"Hard or impossible to get right in validation:\n{found.describe()}")
    return notes + describe_overlap(overlap(train, val), val)
