"""Trains the models that judge labels. By cross-validation, none has seen what it judges."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from raytrain_ocr.config import Config, CtcConfig, with_values
from raytrain_ocr.data.hold_out import line_fingerprints
from raytrain_ocr.data.splits import PackedData, pack_splits
from raytrain_ocr.data.storage.dataset import Rows, Split
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.data.vocabulary import build_vocabulary
from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.inference.opening import open_engine
from raytrain_ocr.inference.torch_engine import choose_device
from raytrain_ocr.runs.checkpoint import Checkpoint, step_folder
from raytrain_ocr.training.base_model import with_base
from raytrain_ocr.training.display import showing_reports
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.plan import make_plan
from raytrain_ocr.training.trainer import fit

# A judge takes the last step's weights. The loop needs validation data all the same.
_VALIDATION_LINES = 8
# With more of `train.steps: auto`, a judge finds no more mistakes, and learns the wrong labels.
AUTO_STEPS_SHARE = 1 / 3


def train_judges(
    lines: Split, config: Config, folds: int, scratch: Location
) -> Iterator[tuple[Engine, Rows]]:
    """Yields a judge for each fold, with the rows that it has not trained on.

    Args:
        lines: The readable lines.
        config: Says how a judge is trained. Its sources are replaced.
        scratch: A folder for the packs and the checkpoints.
    """
    dataset, parts = lines.dataset, _divide(lines, folds)
    config = _judges_config(config, scratch, folds)
    if config.train.base:
        record = SeenImages.of(Checkpoint.find(config.train.base))
        if seen := record.count_trained_on(dataset.column("fingerprint")[lines.rows]):
            raise InputError(
                f"train.init_from has trained on {seen:,} of these lines, so it would agree with "
                "their wrong labels. Give a pretrained model, or one that has not seen them."
            )
    for source, rows in zip(config.data.train, parts, strict=True):
        Split(dataset, rows).save(Location.of(source.path))
    Split(dataset, lines.rows[:_VALIDATION_LINES]).save(scratch / "val")
    needed = build_vocabulary(dataset, config).tokens
    dist = DistributedContext(choose_device(config.cluster.device))
    for fold, rows in enumerate(parts):
        name = f"judge {fold + 1} of {folds}"
        others = [source.path for n, source in enumerate(config.data.train) if n != fold]
        own = with_values(config, {"data.train": others})
        packs = _with_tokens(pack_splits(own, scratch / "packs"), needed)
        reports = fit(_shortened(own, packs), packs, scratch / name, dist, validate_base=False)
        with showing_reports(own) as show:
            for report in reports:
                training = {k: v for k, v in report.metrics.items() if not k.startswith("val/")}
                show(name, replace(report, metrics=training))
        if report.status == "diverged":
            raise RunError(f"The {name} diverged: {report.reason}. Try a lower optim.lr.")
        device = f"cluster.device={config.cluster.device}"
        yield open_engine(str(step_folder(scratch / name, report.step)), [device]), rows


def _with_tokens(packs: PackedData, needed: tuple[str, ...]) -> PackedData:
    """A judge must be able to spell the labels of its own fold too."""
    vocab = packs.vocab
    missing = tuple(token for token in needed if token not in vocab.ids)
    return replace(packs, vocab=replace(vocab, tokens=vocab.tokens + missing)) if missing else packs


def _shortened(config: Config, packs: PackedData) -> Config:
    if config.train.steps != "auto":
        return config
    steps = math.ceil(AUTO_STEPS_SHARE * make_plan(config, packs).steps)
    return with_values(config, {"train.steps": steps})


def _divide(lines: Split, folds: int) -> list[Rows]:
    """Returns the rows of each fold. Copies and variants of a line are in the same fold."""
    dataset, rows = lines
    distinct, index = np.unique(
        line_fingerprints(dataset, dataset.readable)[rows], return_inverse=True
    )
    if len(distinct) < folds:
        raise InputError(
            f"{folds} folds need as many different lines, and there are {len(distinct)}."
        )
    return [rows[index % folds == fold] for fold in range(folds)]


def _judges_config(config: Config, scratch: Location, folds: int) -> Config:
    config = with_base(
        with_values(
            config,
            {
                "storage": str(scratch),
                "data.train": [str(scratch / f"fold-{fold}") for fold in range(folds)],
                "data.val": str(scratch / "val"),
                "data.corrections": None,  # The folds have been corrected already.
                "data.max_unreadable": 1,  # Dirty labels are what the command is for.
                "train.validate_every": 10**9,
            },
        )
    )
    # A label is compared with what the image shows, and not with what other labels make likely.
    return with_values(config, {"model.ngram": 0} if isinstance(config.model, CtcConfig) else {})
