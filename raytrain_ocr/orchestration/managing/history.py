"""Reads where and with which config a run was started, from whichever of its files are whole."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from raytrain_ocr.config import flatten
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking import journal
from raytrain_ocr.orchestration.tracking.events import StartEvent, parse_event
from raytrain_ocr.orchestration.tracking.journal_copy import read_copy
from raytrain_ocr.runs import identity
from raytrain_ocr.runs.run_ids import INDEX

# Other errors, such as a denied permission, say nothing about the file and must stop a deletion.
_DAMAGE = (
    FileNotFoundError,
    NotADirectoryError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
)


class Start(NamedTuple):
    id: str  # The id in `run.json`. A copy of the folder has it too.
    config: dict[str, Any]  # By dotted key.
    folder: str | None = None  # Where the run or search was at that time.


def starts(run: Location) -> Iterator[Start]:
    """Yields the newest first. The journal is read only if more than the first is asked for."""
    with suppress(*_DAMAGE):
        record = json.loads((run / identity.FILE).read())
        if "format_version" in record:  # Other programs also write a `run.json`.
            yield Start(_id_in(record["id"]), flatten(record["config"]))
    for line in reversed(read_copy(run / journal.FILE).splitlines()):
        with suppress(*_DAMAGE):
            if b'"start"' in line and isinstance(event := parse_event(line), StartEvent):
                folder = None if event.parent else event.tags.get("folder")
                yield Start(_id_in(event.run), flatten(event.config), folder)
    for entry in (run / INDEX).children():
        with suppress(*_DAMAGE):
            yield Start(_id_in(entry.read().decode()), {})


def latest_start(run: Location) -> Start:
    return next(starts(run), Start("", {}))


def _id_in(key: str) -> str:
    """The key of a trial or of a later attempt begins with the id."""
    if not (found := re.match(r"[0-9a-f]{32}", key)):
        raise ValueError(key)
    return found[0]
