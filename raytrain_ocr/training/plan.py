"""What a config and its data come to: the model, the usable samples and the length of the run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch

from raytrain_ocr.checkpoint import Checkpoint
from raytrain_ocr.config import Config
from raytrain_ocr.data.audit import audit, describe_overlap, overlap
from raytrain_ocr.data.canvas import Size
from raytrain_ocr.data.dataset import Rows, Split
from raytrain_ocr.data.joining import Joiner
from raytrain_ocr.data.loader import Loader
from raytrain_ocr.data.sampler import Sampler
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.data.store import ImageStore, LabelStore
from raytrain_ocr.errors import InputError
from raytrain_ocr.models import build_model
from raytrain_ocr.models.recognizer import Recognizer
from raytrain_ocr.training.finetune import initialize_from
from raytrain_ocr.training.group import Group


@dataclass(frozen=True)
class Plan:
    model: Recognizer
    train: ImageStore
    labels: LabelStore
    joiner: Joiner | None
    val: ImageStore
    val_rows: Rows
    sampler: Sampler
    steps: int
    longest_labels: dict[Size, int]
    notes: list[str]  # What the user should know before any time is spent.

    def loader(self, micro_batch_size: int, group: Group) -> Loader:
        longest = max(self.longest_labels.values())
        data = (self.train, self.labels, self.sampler, self.joiner)
        return Loader(*data, micro_batch_size, longest, group.device, group.rank, group.size)


def make_plan(config: Config, data: PackedData, resuming: bool = False) -> Plan:
    """Raises InputError if the data cannot be trained on."""
    train, val = data.open()
    torch.manual_seed(config.seed)
    model = build_model(config.model, data.vocab)
    found = audit(train, data.vocab, model.image, model.too_long)
    if found.problems["unreadable_image"] > config.data.max_unreadable * found.samples:
        raise InputError(
            f"Over {config.data.max_unreadable:.0%} of the {found.samples:,} training images are "
            "unreadable. If their paths start elsewhere, set data.root; to train without them, "
            f"raise data.max_unreadable.\n{found.describe()}"
        )
    if not len(found.usable):
        raise InputError(f"No training sample is usable.\n{found.describe()}")

    store = ImageStore(train.dataset, model.image, config.data.cache_gib * 2**30)
    joiner = None
    if config.data.join:
        space = [data.vocab.ids[" "]] if " " in data.vocab.ids else []
        joiner = Joiner(config.data.join, store, found.labels, found.usable, space, model.too_long)
    sampler = Sampler(
        found.usable, store.buckets, train.dataset.weights(), config.train.batch_size, config.seed
    )
    steps = config.train.steps or config.train.epochs * sampler.steps_per_epoch
    parameters = sum(parameter.numel() for parameter in model.parameters())
    notes = [
        f"{config.model.name}, {parameters / 1e6:.2f} M parameters, {data.vocab.classes:,} "
        f"classes; {len(found.usable):,} samples to train on and {len(val.rows):,} to validate; "
        f"{steps:,} steps of {sampler.steps_per_epoch:,} an epoch."
    ]
    if found.problems:
        notes.append(f"Left out of training:\n{found.describe()}")
    if data.vocab.tokenizer == "latex" and _is_prose(train.dataset.labels()):
        raise InputError(
            "The labels have spaces but no LaTeX, and the latex tokenizer would drop the spaces. "
            "For text lines, set model.tokenizer=characters."
        )
    notes += _check_validation(model, train, val)
    if config.train.init_from and not resuming:
        notes += initialize_from(model, config.model, Checkpoint.find(config.train.init_from))
    val_store = ImageStore(val.dataset, model.image, config.data.cache_gib * 2**30)
    training = (store, found.labels, joiner)
    return Plan(model, *training, val_store, val.rows, sampler, steps, found.longest_labels, notes)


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
