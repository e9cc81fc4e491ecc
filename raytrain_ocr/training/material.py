"""The data as one kind of model can use it. The next trial in the same process reuses it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from raytrain_ocr.config import Config, SvtrConfig
from raytrain_ocr.data.audit import Audit, audit, describe_overlap, overlap
from raytrain_ocr.data.loading.store import ImageStore
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.data.storage.dataset import Rows, Split
from raytrain_ocr.data.synthetic_spec import MAX_LABEL_TEXTS
from raytrain_ocr.errors import InputError
from raytrain_ocr.models.ctc.language_model import LanguageModel
from raytrain_ocr.models.recognizer import Recognizer


@dataclass(frozen=True)
class Examination:
    """What takes a pass over every label. The driver makes it, and sends it to the workers."""

    key: str  # Of the data and the model that it holds for.
    audit: Audit
    language: LanguageModel
    notes: list[str]
    own_samples: int  # Of training, without the synthetic lines that are added to them.
    own_usable: int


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
    key = repr((data.train, data.val, data.digests(), config.model))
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
    own, own_usable = int(real[train.rows].sum()), int(real[found.usable].sum())
    if data.vocab.tokenizer == "latex" and _is_prose(train.dataset.labels()):
        raise InputError(
            "The labels have spaces but no LaTeX, and the latex tokenizer would drop the spaces. "
            "For text lines, set model.tokenizer=characters."
        )
    notes = [f"Left out of training:\n{found.describe(found.problems)}"] if found.problems else []
    if found.doubts:
        notes.append(f"Trained on, but worth a look:\n{found.describe(found.doubts)}")
    check_left_out(found, own, own_usable, limit=1)  # A new run has a lower limit too.
    notes += _check_validation(model, train, val)

    counted = isinstance(config.model, SvtrConfig) and config.model.ngram
    texts = _lines_to_count(train, data.corpus) if counted else []
    language = LanguageModel().fit(config.model, texts, data.lexicon, data.vocab)
    return Examination(key, found, language, notes, own, own_usable)


def _lines_to_count(train: Split, corpus: list[str]) -> list[str]:
    """A copy of an image, or a corpus that repeats a label, must not make a name look common."""
    dataset, rows = train
    _, firsts = np.unique(dataset.column("fingerprint")[rows], return_index=True)
    labels = Split(dataset, rows[np.sort(firsts)]).real_labels(MAX_LABEL_TEXTS)
    known = {" ".join(label.split()) for label in labels}
    return [*labels, *(line for line in corpus if line not in known)]


def check_left_out(found: Audit, samples: int, usable: int, limit: float) -> None:
    """One limit covers every reason for leaving samples out."""
    if usable and (samples - usable) / samples <= limit:
        return
    fact, fixes = "No training sample is usable.", []
    if usable:
        fact = f"Over {limit:.0%} of the {samples:,} training samples would be left out."
        share = math.ceil(100 * (samples - usable) / samples) / 100
        fixes.append(f"To train on the other {usable:,}, set data.max_unreadable={share:g}.")
    if found.problems["unreadable_image"]:
        fixes.insert(0, "If the paths of the unreadable images start elsewhere, set data.root.")
    raise InputError(f"{' '.join([fact, *fixes])}\n{found.describe(found.problems)}")


def _is_prose(labels: Iterator[str]) -> bool:
    some = list(islice(labels, 5000))
    with_words = sum(bool(re.search(r"\w\w \w|\w \w\w", label)) for label in some)
    return with_words > 10 * sum(bool(re.search(r"[\\{}^_=]", label)) for label in some)


def _check_validation(model: Recognizer, train: Split, val: Split) -> list[str]:
    if not len(val.rows):
        raise InputError("data.train has too few images to hold any out. Give data.val.")
    found = audit(val, model.vocab, model.image, model.too_long)
    if found.problems["unreadable_image"] == found.samples:
        raise InputError(f"No validation image is readable.\n{found.describe(found.problems)}")
    notes = []
    if val.dataset is train.dataset:
        notes.append(f"There is no data.val, so {len(val.rows):,} samples are held out for it.")
    if hard := found.problems + found.doubts:
        notes.append(f"Hard or impossible to get right in validation:\n{found.describe(hard)}")
    return notes + describe_overlap(overlap(train, val), val)
