"""`run.json` records a folder's config and data, so that a change is reported or refused."""

import json
import logging
import shlex
import uuid
from dataclasses import dataclass
from typing import Any

import yaml

from raytrain_ocr.config import Config, DataConfig, flatten, with_values
from raytrain_ocr.config.loading import SPACE, changes_from_preset
from raytrain_ocr.config.stored import stored_config
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.format_version import check_format
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import is_partial
from raytrain_ocr.plugins.importing import findable

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
FILE = "run.json"
SEARCH = "search"
TEACHER_LABELS = "teacher-labels"
# A run's folder may hold these files before it holds `run.json`.
_BEFORE_THE_RECORD = (".lock", ".replay.lock", ".holder", "lease.json", TEACHER_LABELS)
# `runs rm` leaves the first marker until it is done. It leaves the second if the user's own files
# remain, so that a new run may still use the folder.
REMOVING, REMOVED = ".raytrain-ocr-removing", ".raytrain-ocr-removed"

# These keys say where and how a run is carried out, so they may change when it resumes. The paths
# of the data are among them, because the data is compared by its content.
OPERATIONAL = (
    *("name", "storage", "plugins", "cluster", "tracking", "tune.concurrency", "tune.trials"),
    *("data.train", "data.val", "data.root", "data.encoding", "data.dictionary", "data.space"),
    *("data.dictionary_encoding", "data.format", "data.columns", "data.max_unreadable"),
    *("data.cache_gib", "data.corpus", "data.lexicon", "data.synthetic_fonts", "train.graph"),
    *("data.keep_dictionary", "train.micro_batch_size", "train.compile", "train.log_every"),
    *("train.validate_every", "train.checkpoint_minutes", "data.unlabelled", "data.corrections"),
)


@dataclass(frozen=True)
class Resumption:
    """The changes that the work already in a folder allows."""

    begun: bool  # If nothing has been trained yet, any key may change.
    may_change: tuple[str, ...] = ()  # In addition to the OPERATIONAL keys.


def possible_runs(storage: Location) -> list[Location]:
    """Returns each folder of the storage where a run or a search may be. It need not exist."""
    return [run for top in storage.folders() for run in (top, top / SEARCH)]


def check_folder(run: Location) -> None:
    """Refuses a folder that holds other files, because a run writes and deletes in its folder."""
    if run.is_folder() and (run / REMOVING).exists():
        raise InputError(f"{run} is half removed. Repeat its `runs rm`, or give another name=.")
    if not _is_ours(run):
        raise InputError(
            f"{run} exists already, and is not the folder of a run. Give another name= or storage=."
        )
    read_record(run)


def _is_ours(folder: Location) -> bool:
    if not folder.is_folder():
        return not folder.exists()
    return any((folder / name).exists() for name in (FILE, REMOVED)) or all(
        child.name in _BEFORE_THE_RECORD
        or is_partial(child)
        or (child.name == SEARCH and _is_ours(child))
        for child in folder.children()
    )


def claim(run: Location, config: Config, digests: dict[str, str], resumption: Resumption) -> str:
    """Writes `run.json` and `config.yaml`, unless the run in the folder cannot take this config.

    Returns:
        The run's id, which stays the same each time that it resumes.
    """
    stored = read_record(run)
    run_id = uuid.uuid4().hex
    if stored and _resumes(run, stored, config, digests, resumption):
        run_id = stored["id"]
    record = {"format_version": FORMAT_VERSION, "id": run_id, "data": digests}
    record["storage"] = str(Location.of(config.storage))  # The config's may be a relative path.
    (run / FILE).write(json.dumps(record | {"config": config.public()}, indent=1).encode())
    (run / "config.yaml").write(as_yaml(config).encode())
    return run_id


def _resumes(
    run: Location,
    stored: dict[str, Any],
    config: Config,
    digests: dict[str, str],
    resumption: Resumption,
) -> bool:
    """Returns False if the run starts afresh, and raises InputError if that would lose work."""
    before, after = flatten(stored_config(stored["config"]).public()), flatten(config.public())
    # A plugin's augmentation has a key only while it is set.
    after = {key: 0 for key in before if under(key, ("data.augment_strength",))} | after
    changes = {
        key: f"{key} was {before.get(key)} and is now {value}"
        for key, value in after.items()
        if value != before.get(key)
    }
    fixed = [key for key in changes if not under(key, OPERATIONAL + resumption.may_change)]
    refused = [changes[key] for key in fixed]
    refused += [f"{key} holds other data" for key, v in stored["data"].items() if v != digests[key]]
    if not refused:
        for change in changes.values():
            log.info(f"Applying a change: {change}.")
        return True
    if not resumption.begun:
        log.info(f"{run} holds no trained weights yet, so it starts afresh, at step 0.")
        return False
    # Overrides add to a search space, so none of them brings back an earlier one.
    overrides = [_override(key, before[key]) for key in fixed if key in before and key != SPACE]
    how = f" (add {shlex.join(overrides)})" if overrides else ""
    raise InputError(
        f"{run} holds work that this config cannot carry on: {'; '.join(refused[:4])}. "
        f"Put that back to resume{how}, or start a new run with another name=."
    )


def _override(key: str, value: object) -> str:
    return f"{key}={value if isinstance(value, str) else json.dumps(value)}"


def with_split_of(run: Location, config: Config) -> Config:
    """A run keeps the rule that held out its validation lines, or it would train on them."""
    stored = read_record(run)
    if not stored or config.data.hold_out != DataConfig().hold_out:
        return config
    return with_values(config, {"data.hold_out": stored_config(stored["config"]).data.hold_out})


def stored_model(run: Location) -> dict[str, Any]:
    """Returns the run's `model` section. Unlike a checkpoint's, it still has each `auto`."""
    stored = read_record(run)
    return stored_config(stored["config"]).public()["model"] if stored else {}


def read_record(run: Location) -> dict[str, Any] | None:
    """Returns the content of `run.json`, or None if it is missing."""
    try:
        stored = json.loads((run / FILE).read())
        check_format(stored, FORMAT_VERSION, run)
        if stored["format_version"] < 3:  # `stored_config` cannot tell these from 0.3.0.
            stored["config"]["data"].setdefault("hold_out", "images")
        return {"id": stored["id"]} | stored  # Without an id, it is damaged.
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{run / FILE} is damaged, or is not that of a run. Restore it, or use another name=."
        ) from None


def under(key: str, sections: tuple[str, ...]) -> bool:
    """Returns whether the dotted key is one of `sections`, or lies inside one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def as_yaml(config: Config, brief: bool = False) -> str:
    """With `brief`, leaves out the preset's own values, so that `model.name` can be edited."""
    values = config.public() | ({"model": changes_from_preset(config.model)} if brief else {})
    values["plugins"] = list(map(findable, config.plugins))
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=None)
