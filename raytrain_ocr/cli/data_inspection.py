"""Checks and previews data for a given model, without training."""

import io
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch

from raytrain_ocr.config import Config
from raytrain_ocr.data.audit import Audit, audit, describe_overlap, overlap
from raytrain_ocr.data.layout import find_layout, with_layout
from raytrain_ocr.data.loading.augment import DRAWS, augment
from raytrain_ocr.data.loading.plugin_augment import PluginAugmentations
from raytrain_ocr.data.loading.store import ImageStore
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
from raytrain_ocr.training.init_from import inherit_model

CASES_PRINTED = 20


class CheckReport(NamedTuple):
    fields: dict[str, Any]  # What `--json` prints.
    text: str


def check_data(path: str, config: Config) -> CheckReport:
    """Finds the samples at `path` that the model cannot use, or that are also in `data.val`."""
    config, base = _with_base(config)
    with open_dataset(path, config, keep_images=False) as dataset:
        model, found = _build_model_and_audit(dataset, config, base)
        alphabet = model.vocab.tokens_in(dataset.labels())
        usable = f"{len(found.usable):,} are usable with model.name={config.model.name}"
        lines = [f"{found.samples:,} samples; {usable}.", *dataset.describe_marked()]
        marked = {"left_out": dataset.left_out(), "model_labelled": int(dataset.by_model().sum())}
        lines += [found.describe(found.problems, CASES_PRINTED)] if found.problems else []
        if found.problems.total() / found.samples > config.data.max_unreadable:
            limit = f"data.max_unreadable, {config.data.max_unreadable:g}"
            lines.append(f"More samples are unusable than training allows ({limit}).")
        if found.doubts:
            lines += [
                "These samples are usable, but should be checked:",
                found.describe(found.doubts, CASES_PRINTED),
            ]
        layout = {"direction": model.vocab.direction, "rotate_tall": model.image.rotation_ratio}
        if model.vocab.direction == "rtl":
            lines.append("Lines are read from right to left.")
        if ratio := model.image.rotation_ratio:
            lines.append(f"Crops at least {ratio:g} times as tall as wide are rotated.")
        if (widen := model.image.widen) != config.model.image.widen:
            lines.append(
                f"The letters are narrow for their lines, so model.image.widen is {widen:g}."
            )
        for source in config.data.val or ():
            with open_dataset(source, config, keep_images=False, validation=True) as val:
                repeated = overlap(dataset.whole(), val.whole())
                lines += describe_overlap(repeated, val.whole())
                found.problems += Counter(in_both_splits=len(repeated))
    joiner = "" if config.model.tokenizer == "characters" else " "
    lines.append(f"{len(alphabet):,} tokens: {joiner.join(alphabet[:500])!r}")
    values = {
        "samples": found.samples,
        "usable": len(found.usable),
        "problems": dict(found.problems),
        "doubts": dict(found.doubts),
    }
    details = {"cases": found.cases, "alphabet": list(alphabet)}
    return CheckReport(values | layout | {"widen": widen} | marked | details, "\n".join(lines))


def preview_data(path: str, config: Config, count: int, out: Location) -> None:
    """Writes a PNG of `count` usable samples after resizing, augmentation and normalisation."""
    from raytrain_ocr.data.preview import SHEET, contact_sheet

    check_file(out, SHEET)
    rng, tiles = np.random.default_rng(config.seed), []
    config, base = _with_base(config)
    with open_dataset(path, config) as dataset:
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
    file = io.BytesIO()
    contact_sheet(tiles).save(file, "PNG")
    out.write(file.getvalue())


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
