"""Gives a run the labels of its `data.unlabelled`: it trains the teacher, and has it label them."""

import hashlib
import logging
from collections.abc import Callable

import torch

from raytrain_ocr.config import Config, build_config
from raytrain_ocr.config.schema import FINE_TUNING, SYNTHETIC, TrainConfig
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import Pack
from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.exported_engine import ExportedEngine
from raytrain_ocr.labelling.pseudo_labels import new_lines, write_pseudo_labels
from raytrain_ocr.networks.opening import locate_pretrained
from raytrain_ocr.orchestration.tracking.results import RunResult
from raytrain_ocr.reader import Reader
from raytrain_ocr.runs.identity import TEACHER_LABELS

log = logging.getLogger(__name__)

MADE_FROM = "made-from.txt"  # It is written last, and holds a hash of what decided the labels.
# The teacher learns from the same files as its student.
_SHARED_KEYS = ("val", "root", "format", "columns", "encoding", "corrections", "max_unreadable")


def same_teacher(config: Config) -> dict[str, str]:
    """Returns the overrides that give another run this run's teacher, without training it again."""
    adapted = Location.of(config.storage) / _run_name(config)
    if adapted.exists():
        return {"train.teacher": str(adapted), "train.adapt_teacher": "false"}
    return {"train.teacher": _teacher_of(config.train)}


def _run_name(student: Config) -> str:
    return f"{student.name[:72]}-teacher"


def _teacher_of(train: TrainConfig) -> str:
    return train.teacher or train.init_from or FINE_TUNING["train.init_from"]


def taught_pack(
    config: Config,
    labelled: PackedData,
    unlabelled: list[Pack],
    run: Location,
    begun: bool,
    train: Callable[[Config], RunResult],
) -> Pack:
    """Returns the teacher's labels. They are made once, and are kept in the run's folder.

    Args:
        config: The student's.
        labelled: The student's other data.
        unlabelled: The packs of `data.unlabelled`.
        run: The folder of the run or the search.
        begun: Whether it has trained already, so that its data can no longer change.
        train: Trains another run on the same cluster.
    """
    folder, settings = run / TEACHER_LABELS, config.train
    decided_by = (
        [pack.digest() for pack in (*labelled.train, *labelled.val, *unlabelled)],
        (settings.teacher, settings.adapt_teacher, settings.teacher_confidence),
    )
    key = hashlib.sha256(repr(decided_by).encode()).hexdigest().encode()
    if not (folder / MADE_FROM).exists() or (folder / MADE_FROM).read() != key:
        if begun:
            raise InputError(
                f"{run} holds work that this config cannot carry on: its data or its teacher has "
                f"changed, or {folder} is gone. Put that back to resume, or start a new run with "
                "another name=."
            )
        lines = new_lines(Dataset(unlabelled), labelled, config.data.max_unreadable)
        teacher, name = _open_teacher(_teacher_of(settings), config, labelled, train)
        folder.delete()
        log.info(f"Labelling {len(lines.rows):,} lines with {teacher.checkpoint}.")
        write_pseudo_labels(teacher, name, lines, labelled, settings.teacher_confidence, folder)
        (folder / MADE_FROM).write(key)
        del teacher
        torch.cuda.empty_cache()  # The workers may need this GPU.
    return Pack(str(folder), folder, is_taught=True)


def _open_teacher(
    source: str, config: Config, labelled: PackedData, train: Callable[[Config], RunResult]
) -> tuple[Reader, str]:
    """Returns the teacher, fine-tuned if it is to be, and the name that marks its labels."""
    device = ["cluster.device=cpu"] if config.cluster.device == "cpu" else []
    teacher = Reader(source, device)
    if (teacher.config.model.tokenizer == "latex") != (config.model.tokenizer == "latex"):
        raise InputError(
            f"Only one of the teacher, {source}, and the model writes formulas. Set train.teacher "
            "to a model of the same kind."
        )
    adapts = config.train.adapt_teacher
    if adapts == "auto":
        is_export = isinstance(teacher.engine, ExportedEngine)
        adapts = bool(labelled.has_real_labels and not is_export and locate_pretrained(source))
    if not adapts:
        return teacher, source
    name = _run_name(config)
    log.info(f"First, the run {name} adapts the teacher to your labels.")
    try:
        result = train(_teachers_config(config, name, source))
    except InputError as error:
        folder = Location.of(config.storage) / name
        raise InputError(
            f"The teacher cannot be trained. If {folder} began with other labels or another base, "
            f"delete it, or give another name=. Its own message is: {error}"
        ) from None
    if result.status != "finished" or not result.best_checkpoint:
        raise RunError(f"The run {name} has {result.status}: {result.reason}.")
    scores = f"{result.metrics['accuracy']:.1%} exact, CER {result.metrics['cer']:.1%}"
    log.info(f"On the validation data, the teacher scores {scores}.")
    return Reader(result.best_checkpoint, device), name


def _teachers_config(student: Config, name: str, source: str) -> Config:
    values = student.model_dump(include={"storage", "seed", "cluster", "tracking", "data"})
    values["data"] = {key: values["data"][key] for key in _SHARED_KEYS}
    sources = [given.model_dump() for given in student.data.train if given.path != SYNTHETIC]
    # Its batches are too small to divide among workers.
    own = {"name": name, "train.init_from": source, "data.train": sources, "cluster.workers": 1}
    return build_config(values, FINE_TUNING | own)
