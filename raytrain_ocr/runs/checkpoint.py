"""Saves, finds and loads checkpoints.

A checkpoint is a folder with everything that prediction and resuming need. Nothing in it is
pickled.
"""

import json
import logging
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

import safetensors.numpy
from numpy.typing import NDArray

from raytrain_ocr.config import Config, RecognizerConfig
from raytrain_ocr.config.stored import stored_config
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.format_version import check_format
from raytrain_ocr.files.location import PARTIAL, Location
from raytrain_ocr.runs.run_ids import resolve_run_folder
from raytrain_ocr.text.vocab import Vocabulary

# PyTorch is imported only to read or write weights, so that an export can be used without it.
if TYPE_CHECKING:
    from torch import Tensor

    from raytrain_ocr.networks.recognizer import Recognizer

log = logging.getLogger(__name__)

FORMAT_VERSION = 4
MANIFEST = "checkpoint.json"
WEIGHTS = "model.safetensors"
OPTIMIZER = "optimizer.safetensors"
LANGUAGE = "language.safetensors"  # It exists if the model has n-grams or a lexicon.
CALIBRATION = "calibration.safetensors"  # It exists if the checkpoint has been validated.
TRAINED_ON = "trained_on.safetensors"  # See `data/trained_on.py`.
TENSOR_FILES = (WEIGHTS, OPTIMIZER, LANGUAGE, CALIBRATION, TRAINED_ON)
RECORDS = "records.json"  # In the folder of a run. See `training/recent_metrics.py`.
WINNER = "best-trial.txt"  # It names the best trial, in the folder of a search.
BASES = ".bases"  # The folder in the storage that holds the converted pretrained models.

Arrays = dict[str, NDArray[Any]]
# Maps a file name, such as WEIGHTS, to its tensors or arrays. A file with none is left out.
Files = Mapping[str, Mapping[str, Any]]


class DamagedCheckpoint(InputError):
    """A file of the checkpoint is missing, or is not what was written."""


@dataclass(frozen=True)
class Progress:
    """How far a run has come, and its best validation result so far."""

    step: int = 0
    micro_batch_size: int | None = None
    best_step: int | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    # The scores of `train.init_from`, which is saved as the checkpoint of step 0.
    base_metrics: dict[str, float] = field(default_factory=dict)
    # For `train.patience`: the run's own lowest error and loss, and the validations since then.
    lowest: dict[str, float] = field(default_factory=dict)
    without_gain: int = 0


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's manifest. Its tensors are read and verified on demand."""

    folder: Location
    config: Config
    vocab: Vocabulary
    progress: Progress
    checksums: dict[str, int]  # The CRC-32 of each tensor file, by name.
    # Files that are in memory: those that `latest_valid_checkpoint` has verified, so that resuming
    # reads them only once, or those of a checkpoint that has not been written.
    contents: dict[str, bytes] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def in_memory(
        cls, folder: Location, config: Config, vocab: Vocabulary, progress: Progress, files: Files
    ) -> "Checkpoint":
        """Nothing is written."""
        return cls(folder, config, vocab, progress, {}).with_files(files)

    @classmethod
    def open(cls, folder: Location) -> "Checkpoint":
        """Reads the manifest in `folder`. Raises DamagedCheckpoint if it is missing or invalid."""
        try:
            manifest = json.loads((folder / MANIFEST).read())
            check_format(manifest, FORMAT_VERSION, folder)
            config = stored_config(manifest["config"])
            vocab = config.model.vocabulary(manifest["tokens"])
            progress = Progress(**manifest["progress"])
            return cls(folder, config, vocab, progress, manifest["checksums"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise DamagedCheckpoint(f"{folder / MANIFEST} is missing or damaged.") from None

    @classmethod
    def find(cls, place: str | os.PathLike[str]) -> "Checkpoint":
        """Finds the checkpoint that a user means.

        Args:
            place: A checkpoint's folder, or the folder or MLflow run id of a run, a trial or a
                finished search.

        Returns:
            That checkpoint, or the best one of the run or search. For a run that has no best
            checkpoint yet, the newest one.
        """
        folder = resolve_run_folder(place)
        if folder.name in (MANIFEST, WEIGHTS):
            folder = folder.parent
        if not (folder / "checkpoints").exists() and (folder / "search").exists():
            folder /= "search"
        elif (folder / "search" / WINNER).exists():
            log.info(f"{folder} stands for its run. For its search's winner, give {folder}/search.")
        if (folder / WINNER).exists():
            folder /= (folder / WINNER).read().decode().strip()
        if (folder / MANIFEST).exists() or (folder / WEIGHTS).exists():
            return cls.open(folder)
        for step in reversed(saved_steps(folder)):
            try:
                newest = cls.open(step_folder(folder, step))
            except DamagedCheckpoint as error:
                log.warning(f"{error} Trying the previous checkpoint.")
                continue
            best = newest.progress.best_step
            return cls.open(step_folder(folder, step if best is None else best))
        raise InputError(
            f"There is no checkpoint at {folder}. Give a folder that holds {MANIFEST}, "
            "or the folder or MLflow run id of a run, a trial or a finished search."
        )

    def with_files(self, files: Files) -> "Checkpoint":
        """Returns a copy in which these files are replaced, in memory."""
        import safetensors.torch
        import torch

        new = {
            name: safetensors.torch.save({key: torch.as_tensor(v) for key, v in content.items()})
            for name, content in files.items()
            if content
        }
        checksums = {name: value for name, value in self.checksums.items() if name not in files}
        checksums |= {name: zlib.crc32(data) for name, data in new.items()}
        return replace(self, checksums=checksums, contents=self.contents | new)

    def tensors(self, name: str) -> "dict[str, Tensor]":
        """Returns the tensors of one file, such as WEIGHTS, on the CPU."""
        import safetensors.torch

        return safetensors.torch.load(self.read(name))

    def network(self, config: RecognizerConfig | None = None) -> "Recognizer":
        """Returns the network, ready to predict. `config` may replace the `model` section."""
        model = (config or self.config.model).build(self.vocab).eval()
        model.load_state_dict(self.tensors(WEIGHTS))
        return model

    def arrays(self, name: str) -> Arrays:
        """Returns the arrays of an optional file, such as LANGUAGE. If it is absent, none."""
        return safetensors.numpy.load(self.read(name)) if name in self.checksums else {}

    def read(self, name: str) -> bytes:
        """Returns the bytes of one file. Raises DamagedCheckpoint if its checksum is wrong."""
        if name in self.contents:
            return self.contents[name]
        file = self.folder / name
        data = file.read() if file.exists() else None
        if data is None or zlib.crc32(data) != self.checksums[name]:
            raise DamagedCheckpoint(f"{file} is missing, cut short or altered.")
        return data

    def save(self) -> None:
        """Writes the checkpoint into its own folder."""
        files = {name: self.read(name) for name in self.checksums}
        manifest = {
            "format_version": FORMAT_VERSION,
            "progress": asdict(self.progress),
            "checksums": self.checksums,
            "config": self.config.public(with_definition=True),
            "tokens": self.vocab.tokens,
        }
        self.folder.write_folder(files | {MANIFEST: json.dumps(manifest, indent=1).encode()})

    def write(self, folder: Location, progress: Progress) -> None:
        """Writes a copy without the optimizer's state, which is enough to predict or start from."""
        light = self.with_files({OPTIMIZER: {}})
        contents = {name: light.read(name) for name in light.checksums}
        replace(light, folder=folder, progress=progress, contents=contents).save()


def save(
    folder: Location, config: Config, vocab: Vocabulary, progress: Progress, files: Files
) -> None:
    Checkpoint.in_memory(folder, config, vocab, progress, files).save()


def step_folder(run: Location, step: int) -> Location:
    return run / "checkpoints" / f"step-{step:08d}"


def saved_steps(run: Location) -> list[int]:
    """Returns the steps of a run's checkpoints, without those whose upload was interrupted."""
    steps = begun_steps(run)
    return [s for s in steps if (step_folder(run, s) / MANIFEST).exists()] if run.remote else steps


def begun_steps(run: Location) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", child.name) for child in (run / "checkpoints").folders())
    return sorted(int(name[1]) for name in names if name)


def latest_valid_checkpoint(
    run: Location, verify: bool = True
) -> tuple[Checkpoint | None, list[str]]:
    """Finds the checkpoint to resume from.

    Args:
        run: The run's folder.
        verify: If False, only the manifests are read, and no checksum is checked.

    Returns:
        The newest undamaged checkpoint, or None if the run has none yet, and an error message for
        each newer one that is damaged.

    Raises:
        InputError: If the run has checkpoints and all of them are damaged.
    """
    errors: list[str] = []
    # Step 0 is a copy of `train.init_from`. A run that has nothing else starts from the beginning.
    for step in filter(None, reversed(saved_steps(run))):
        try:
            checkpoint = Checkpoint.open(step_folder(run, step))
            for name in checkpoint.checksums if verify else ():
                checkpoint.contents[name] = checkpoint.read(name)
            return checkpoint, errors
        except DamagedCheckpoint as error:
            errors.append(str(error))
    if errors:
        raise InputError(
            f"No checkpoint of {run} is whole: {' '.join(errors)} "
            "Restore one, or start a new run under another name=."
        )
    return None, []


def keep_only(run: Location, steps: set[int | None]) -> None:
    """Deletes the run's checkpoints except those of `steps`, and any unfinished ones."""
    for step in set(begun_steps(run)) - steps:
        step_folder(run, step).delete()
    for child in (run / "checkpoints").children():
        if child.name.startswith(PARTIAL):
            child.delete()
