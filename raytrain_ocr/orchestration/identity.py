"""`run.json`: what a folder's run is, so that a changed config is applied or refused, out loud."""

import json
import logging
import uuid
from dataclasses import dataclass

import yaml

from raytrain_ocr.checkpoint import check_format
from raytrain_ocr.config import Config, flatten, load_config
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FILE = "run.json"

# Where and how a run is carried out. The data's files count by what they hold.
OPERATIONAL = (
    *("name", "storage", "cluster", "tracking", "tune.concurrency", "tune.trials"),
    *("data.train", "data.val", "data.root", "data.encoding", "data.dictionary", "data.space"),
    *("data.dictionary_encoding", "data.format", "data.columns", "data.max_unreadable"),
    *("train.micro_batch_size", "train.compile", "train.log_every"),
    *("train.validate_every", "train.checkpoint_minutes"),
)


@dataclass(frozen=True)
class Resumption:
    """What the work already in a folder allows."""

    begun: bool
    may_change: tuple[str, ...] = ()


def claim(run: Location, config: Config, digests: dict[str, str], resumption: Resumption) -> str:
    """Records the config as that of the folder, and returns the run's lasting id."""
    run_id = uuid.uuid4().hex
    if (run / FILE).exists():
        try:
            stored = json.loads((run / FILE).read())
        except ValueError:
            raise InputError(
                f"{run / FILE} is damaged. Restore it, or use another name=."
            ) from None
        check_format(stored, FORMAT_VERSION, run)
        before, after = flatten(load_config(stored["config"]).public()), flatten(config.public())
        changes = {
            key: f"{key} was {before.get(key)} and is now {value}"
            for key, value in after.items()
            if value != before.get(key)
        }
        free = OPERATIONAL + resumption.may_change
        refused = [change for key, change in changes.items() if not under(key, free)]
        refused += [f"{k} holds other data" for k, v in digests.items() if v != stored["data"][k]]
        if refused and resumption.begun:
            raise InputError(
                f"{run} holds work that this config cannot carry on: {'; '.join(refused[:4])}. "
                "Put that back to resume, or start afresh with another name=."
            )
        if refused:
            log.info(f"{run} holds no trained weights yet, so it starts afresh.")
        else:
            run_id = stored["id"]
            for change in changes.values():
                log.info(f"Applying a change: {change}.")
    record = {"format_version": FORMAT_VERSION, "id": run_id, "data": digests}
    (run / FILE).write(json.dumps(record | {"config": config.public()}, indent=1).encode())
    (run / "config.yaml").write(as_yaml(config).encode())
    return run_id


def under(key: str, sections: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def as_yaml(config: Config) -> str:
    return yaml.safe_dump(
        config.public(), sort_keys=False, allow_unicode=True, default_flow_style=None
    )
