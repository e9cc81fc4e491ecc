"""What a config and its data come to: the model, its batches and the length of the run."""

from dataclasses import dataclass

import torch

from raytrain_ocr.checkpoint import Checkpoint
from raytrain_ocr.config import Config
from raytrain_ocr.data.layout import with_layout
from raytrain_ocr.data.loading.joining import Joiner
from raytrain_ocr.data.loading.loader import Loader
from raytrain_ocr.data.loading.sampler import Sampler
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.models import build_model
from raytrain_ocr.models.recognizer import Recognizer
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.finetune import initialize_from
from raytrain_ocr.training.material import Examination, Material, check_left_out, material_for


@dataclass(frozen=True)
class Plan:
    config: Config  # With what the data says of the direction and of turning.
    model: Recognizer
    material: Material
    sampler: Sampler
    joiner: Joiner | None
    steps: int
    parameters: int
    notes: list[str]  # What the user should know before any time is spent.

    def loader(self, micro_batch_size: int, group: DistributedContext) -> Loader:
        found = self.material.examination.audit
        data = (self.material.train, found.labels, self.sampler, self.joiner)
        longest = max(found.longest_labels.values())
        return Loader(*data, micro_batch_size, longest, group.device, group.rank, group.size)


def make_plan(
    given: Config, data: PackedData, resuming: bool = False, known: Examination | None = None
) -> Plan:
    """Raises InputError if the data cannot be trained on."""
    torch.manual_seed(given.seed)
    config = with_layout(given, data.layout)
    model = build_model(config.model, data.vocab)
    material = material_for(model, config, data, known)
    examination, images = material.examination, material.train
    found = examination.audit
    if not resuming:  # A run that has begun has the same data, which it was allowed to use.
        counts = examination.own_samples, examination.own_usable
        check_left_out(found, *counts, config.data.max_unreadable)
    sampler = Sampler(
        found.usable, images.buckets, images.dataset.weights(), config.train.batch_size, config.seed
    )
    joiner = None
    if config.data.join:
        space = [data.vocab.ids[" "]] if " " in data.vocab.ids else []
        joiner = Joiner(config.data.join, images, found.labels, found.usable, space, model.too_long)
    steps = config.train.steps or config.train.epochs * sampler.steps_per_epoch
    parameters = sum(parameter.numel() for parameter in model.parameters())
    summary = (
        f"{config.model.name}, {parameters / 1e6:.2f} M parameters, {data.vocab.classes:,} "
        f"classes; {len(found.usable):,} samples to train on and {len(material.val_rows):,} to "
        f"validate; {steps:,} steps of {sampler.steps_per_epoch:,} an epoch."
    )
    notes = [summary, *examination.notes]
    if config.model.direction != given.model.direction and data.vocab.direction == "rtl":
        notes.append("The labels run from right to left, so model.direction is rtl.")
    if (ratio := model.image.rotation_ratio) and given.model.image.rotate_tall == "auto":
        notes.append(f"There are vertical lines, so model.image.rotate_tall is {ratio:g}.")
    if config.train.init_from and not resuming:
        notes += initialize_from(model, config.model, Checkpoint.find(config.train.init_from))
    return Plan(config, model, material, sampler, joiner, steps, parameters, notes)
