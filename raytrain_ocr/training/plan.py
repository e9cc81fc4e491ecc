"""The first half of the set-up, which needs no device: the model, the batches and the length.

The driver makes a plan to find mistakes before any worker starts. Each worker then makes its own,
and gives it to a `Trainer`.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from raytrain_ocr.config import Config, RecognizerConfig
from raytrain_ocr.config.schema import TrainConfig
from raytrain_ocr.data.layout import with_layout
from raytrain_ocr.data.loading.joining import Joiner, word_joiner
from raytrain_ocr.data.loading.loader import Loader
from raytrain_ocr.data.loading.plugin_augment import PluginAugmentations, unused_augmentations
from raytrain_ocr.data.loading.sampler import Sampler
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.networks.plugin_faults import blaming
from raytrain_ocr.networks.recognizer import Recognizer
from raytrain_ocr.runs.checkpoint import Checkpoint, Progress
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.patience import plateau
from raytrain_ocr.training.prepared_data import PreparedData, prepare_data
from raytrain_ocr.training.weight_transfer import initialize_from

# With `train.steps: auto`, a run sees this many samples times the cube root of their number. A few
# lines then get many epochs, and a large set gets AUTO_FEWEST_EPOCHS.
AUTO_SAMPLES, AUTO_FEWEST_EPOCHS = 540, 2


@dataclass
class WorkerCache:
    """Work that a process can reuse: that of the driver, or that of the previous trial."""

    data: PreparedData | None = None
    compiled: dict[Hashable, Any] = field(default_factory=dict)  # See `compiling.Choices`.


@dataclass(frozen=True)
class Plan:
    config: Config
    model_config: RecognizerConfig  # With the direction, rotation and width that the data implies.
    packs: PackedData
    data: PreparedData
    model: Recognizer  # It is on the CPU, with its initial weights.
    sampler: Sampler
    joiner: Joiner | None
    steps: int
    parameters: int
    base: Checkpoint | None  # That of `train.init_from`, unless the run resumes.
    notes: list[str]  # What the user should know before training starts.

    def is_finished(self, progress: Progress) -> bool:
        return progress.step >= self.steps or bool(plateau(progress, self.config.train.patience))

    def loader(self, micro_batch_size: int, dist: DistributedContext) -> Loader:
        """Returns the loader of one rank's share of each batch."""
        longest = self.data.audit.longest_labels
        if self.joiner:  # Joined labels must not each need a CUDA graph of their own.
            longest = {canvas: 2 * length + 1 for canvas, length in longest.items()}
        return Loader(
            self.data.train_images,
            self.data.audit.labels,
            self.sampler,
            self.joiner,
            micro_batch_size,
            longest,
            self.model.label_multiple if dist.on_gpu else 1,
            dist.device,
            dist.rank,
            dist.world_size,
            self.model_config.rehearses,
            PluginAugmentations(self.config),
        )


def make_plan(
    config: Config,
    packs: PackedData,
    resumed: Checkpoint | None = None,
    cache: WorkerCache | None = None,
) -> Plan:
    """Builds the model, checks the data against it, and counts the steps.

    Args:
        resumed: The run's newest checkpoint. With one, `train.init_from` is not loaded.
        cache: Its prepared data is used if it fits this model, and is replaced if not.

    Raises:
        InputError: The data cannot be trained on.
    """
    torch.manual_seed(config.seed)
    model_config = with_layout(config, packs.layout).model
    with blaming(model_config, "cannot be built"):
        model = model_config.build(packs.vocab)
    model.check_trainable()
    parameters = sum(parameter.numel() for parameter in model.parameters())

    cache = cache or WorkerCache()
    widen = resumed.config.model.image.widen if resumed else None
    data = prepare_data(model, model_config, packs, config.data.cache_gib, cache.data, widen)
    cache.data, model.image = data, data.image
    model_config = model_config.model_copy(update={"image": data.image})
    if not resumed:  # A run that has begun has the same data, which it was allowed to use.
        data.check_left_out(config.data.max_unreadable)

    images, labels, usable = data.train_images, data.audit.labels, data.audit.usable
    weights = images.dataset.weights()
    sampler = Sampler(usable, images.buckets, weights, config.train.batch_size, config.seed)
    joiner = None
    if model_config.rehearses:
        joiner = word_joiner(images, labels, usable, packs.vocab, model.too_long)
    steps = _count_steps(config.train, sampler.steps_per_epoch, len(data.real_rows))

    summary = (
        f"{model_config.name}, {parameters / 1e6:.2f} M parameters, {model.vocab.classes:,} "
        f"classes; {len(usable):,} samples to train on and {len(data.val_rows):,} to "
        f"validate; {steps:,} steps ({sampler.steps_per_epoch:,} per epoch)."
    )
    notes = [summary, *data.notes, *_layout_notes(config.model, model_config)]
    notes += unused_augmentations(config)
    if joiner:
        notes.append("The labels are single words. Some are joined, so the model keeps its spaces.")
    source = None if resumed else config.train.base
    if base := Checkpoint.find(source) if source else None:
        notes += [
            f"Starting from the weights of {config.train.init_from}.",
            *initialize_from(model, model_config, base),
        ]
        validated = data.val_images.dataset.column("fingerprint")[data.val_rows]
        if seen := SeenImages.of(base).count_trained_on(validated):
            notes.append(
                f"The base has trained on {seen:,} of the {len(validated):,} validation images, so "
                "the scores will be too high. Give lines that are new to it as data.val."
            )
    return Plan(
        config=config,
        model_config=model_config,
        packs=packs,
        data=data,
        model=model,
        sampler=sampler,
        joiner=joiner,
        steps=steps,
        parameters=parameters,
        base=base,
        notes=notes,
    )


def _count_steps(train: TrainConfig, per_epoch: int, samples: int) -> int:
    if train.steps != "auto":
        return train.steps or train.epochs * per_epoch
    epochs = AUTO_SAMPLES / max(samples, 1) ** (2 / 3)
    return math.ceil(max(epochs, AUTO_FEWEST_EPOCHS) * per_epoch)


def _layout_notes(given: RecognizerConfig, resolved: RecognizerConfig) -> list[str]:
    """Says which settings the data has given an unusual value."""
    notes = []
    if given.direction == "auto" and resolved.direction == "rtl":
        notes.append("The labels run from right to left, so model.direction is rtl.")
    if given.image.rotate_tall == "auto" and (ratio := resolved.image.rotation_ratio):
        notes.append(f"There are vertical lines, so model.image.rotate_tall is {ratio:g}.")
    if (widen := resolved.image.widen) != given.image.widen:
        notes.append(f"The letters are narrow for their lines, so model.image.widen is {widen:g}.")
    return notes
