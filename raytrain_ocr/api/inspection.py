"""Checks and previews data for a given model, without training."""

import io
import os
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL.Image import Image

from raytrain_ocr.config import Config, load_config
from raytrain_ocr.config.loading import ConfigLike
from raytrain_ocr.data.audit import Audit, audit, describe_overlap, overlap
from raytrain_ocr.data.layout import find_layout, with_layout
from raytrain_ocr.data.loading.augment import DRAWS, augment
from raytrain_ocr.data.loading.plugin_augment import PluginAugmentations
from raytrain_ocr.data.loading.store import ImageStore
from raytrain_ocr.data.memory import Data, as_place
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.vocabulary import build_vocabulary
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import check_file
from raytrain_ocr.networks.ctc.widening import widened
from raytrain_ocr.networks.opening import open_model
from raytrain_ocr.networks.recognizer import Recognizer
from raytrain_ocr.text.vocab import Vocabulary
from raytrain_ocr.training.base_model import inherit_model

CASES_PRINTED = 20


@dataclass(frozen=True)
class DataCheck:
    """What `check_data` finds. Printing it gives the report of `data check`.

    Attributes:
        samples: The number of samples.
        usable: How many of them the model can train on.
        problems: How many are unusable, by the kind of problem. `in_both_splits` counts the images
            of `data.val` that are in this data too.
        doubts: How many are usable but should be checked, by the kind of doubt.
        direction: The direction in which lines are read.
        rotate_tall: Crops at least so many times as tall as wide are rotated.
        widen: The factor by which lines are stretched.
        left_out: The lines that their source marks as no samples, by the reason.
        model_labelled: The number of labels that a model made, and no person has checked.
        cases: Every affected sample, by the kind of problem or doubt.
        alphabet: The tokens of the labels.
        text: The report.
    """

    samples: int
    usable: int
    problems: dict[str, int]
    doubts: dict[str, int]
    direction: str
    rotate_tall: float | None
    widen: float
    left_out: dict[str, list[str]] = field(repr=False)
    model_labelled: int
    cases: dict[str, list[str]] = field(repr=False)
    alphabet: list[str] = field(repr=False)
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


def check_data(data: Data, config: ConfigLike | None = None) -> DataCheck:
    """Finds the samples that training would skip, and those that are also in `data.val`.

    Args:
        data: Labelled data: a place in any format that training accepts, or rows in memory.
        config: As for `train`. It names the model, and says how to read the data.

    Returns:
        The counts, every affected sample, and the settings that are detected from the data.
    """
    config, base = _with_base(load_config(config))
    with (
        as_place(data, config.data) as path,
        open_dataset(path, config, keep_images=False) as dataset,
    ):
        model, found = _build_model_and_audit(dataset, config, base)
        lines, problems = _describe(dataset, found, model, config), found.problems.copy()
        for source in config.data.val or ():
            with open_dataset(source, config, keep_images=False, validation=True) as val:
                repeated = overlap(dataset.whole(), val.whole())
                lines += describe_overlap(repeated, val.whole())
                problems += Counter(in_both_splits=len(repeated))
        alphabet = list(model.vocab.tokens_in(dataset.labels()))
        joiner = "" if config.model.tokenizer == "characters" else " "
        lines.append(f"{len(alphabet):,} tokens: {joiner.join(alphabet[:500])!r}")
        return DataCheck(
            samples=found.samples,
            usable=len(found.usable),
            problems=dict(problems),
            doubts=dict(found.doubts),
            direction=model.vocab.direction,
            rotate_tall=model.image.rotation_ratio,
            widen=model.image.widen,
            left_out=dataset.left_out(),
            model_labelled=int(dataset.by_model().sum()),
            cases=found.cases,
            alphabet=alphabet,
            text="\n".join(lines),
        )


def _describe(dataset: Dataset, found: Audit, model: Recognizer, config: Config) -> list[str]:
    usable = f"{len(found.usable):,} are usable with model.name={config.model.name}"
    lines = [f"{found.samples:,} samples; {usable}.", *dataset.describe_marked()]
    if found.problems:
        lines.append(found.describe(found.problems, CASES_PRINTED))
    if found.problems.total() / found.samples > config.data.max_unreadable:
        limit = f"data.max_unreadable, {config.data.max_unreadable:g}"
        lines.append(f"More samples are unusable than training allows ({limit}).")
    if found.doubts:
        lines.append("These samples are usable, but should be checked:")
        lines.append(found.describe(found.doubts, CASES_PRINTED))
    if model.vocab.direction == "rtl":
        lines.append("Lines are read from right to left.")
    if ratio := model.image.rotation_ratio:
        lines.append(f"Crops at least {ratio:g} times as tall as wide are rotated.")
    if (widen := model.image.widen) != config.model.image.widen:
        lines.append(f"The letters are narrow for their lines, so model.image.widen is {widen:g}.")
    return lines


def preview_data(
    data: Data,
    config: ConfigLike | None = None,
    out: str | os.PathLike[str] = "preview.png",
    count: int = 48,
) -> Image:
    """Draws samples exactly as the model sees them in training, each with its label.

    Args:
        data: As for `check_data`.
        config: As for `check_data`.
        out: The PNG file to write.
        count: The number of samples, from 1 to 500.

    Returns:
        The picture, which a notebook shows.
    """
    # This import is here because it loads fonts, which `check_data` does not need.
    from raytrain_ocr.data.preview import SHEET, contact_sheet

    if not 1 <= count <= 500:
        raise InputError(f"A preview shows from 1 to 500 samples, and not {count:,}.")
    check_file(Location.of(out), SHEET)
    config, base = _with_base(load_config(config))
    rng, tiles = np.random.default_rng(config.seed), []
    with as_place(data, config.data) as path, open_dataset(path, config) as dataset:
        model, found = _build_model_and_audit(dataset, config, base)
        if not len(found.usable):
            raise InputError(f"No sample is usable.\n{found.describe(found.problems)}")
        store = ImageStore(dataset, model.image)
        plugins = PluginAugmentations(config)
        for number, row in enumerate(rng.permutation(found.usable)[:count]):
            draws = torch.from_numpy(np.hstack([rng.random((1, DRAWS)), *plugins.draws(number, 1)]))
            images = plugins(store.gather(row[None]), draws[:, DRAWS:].float(), number)
            seen = model.normalize(augment(images, draws.float(), config.data.strength))[0]
            shown = (seen / seen.abs().max().clamp(min=1) + 1) * 127.5  # 0 is mid-grey.
            tiles.append((shown.round().byte().numpy(), dataset.value("label", row)))
    sheet, file = contact_sheet(tiles), io.BytesIO()
    sheet.save(file, "PNG")
    Location.of(out).write(file.getvalue())
    return sheet


def _with_base(config: Config) -> tuple[Config, Vocabulary | None]:
    """Returns the config with the network of `train.init_from`, and that model's vocabulary."""
    if not config.train.init_from:
        return config, None
    base = open_model(config.train.init_from)
    return inherit_model(config, base.config.model.model_dump()), base.vocab


def _build_model_and_audit(
    dataset: Dataset, config: Config, base: Vocabulary | None
) -> tuple[Recognizer, Audit]:
    config = with_layout(config, find_layout(dataset, [], config.model.tokenizer))
    model = config.model.build(build_vocabulary(dataset, config, base))
    model.image = widened(model, dataset.whole())
    return model, audit(dataset.whole(), model.vocab, model.image, model.too_long, name_all=True)
