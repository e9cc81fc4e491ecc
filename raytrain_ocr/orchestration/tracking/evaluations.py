"""Records the scores of `eval` on the MLflow run that trained the model.

Another process, even on another machine, may be writing the run's journal. So the event is first
stored as a file of its own in the run's folder, and whoever opens the journal next adds it there.
Only this one event is sent to MLflow, so nothing else about the run can change.
"""

import hashlib
import json
import logging
import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

from raytrain_ocr.config import Config, flatten
from raytrain_ocr.config.schema import SYNTHETIC
from raytrain_ocr.data.images import printable
from raytrain_ocr.data.text_files import read_corpus, read_lexicon
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.uris import check_tracking_uri
from raytrain_ocr.orchestration.tracking.destination import describe_mlflow_error, trusted_uri
from raytrain_ocr.orchestration.tracking.events import EvaluationEvent, StartEvent, parse_event
from raytrain_ocr.orchestration.tracking.journal import EVALUATIONS, FILE, Journal
from raytrain_ocr.orchestration.tracking.journal_copy import read_copy
from raytrain_ocr.runs import identity
from raytrain_ocr.runs.lock import locked_for_replay

if TYPE_CHECKING:
    from raytrain_ocr.data.memory import Data
    from raytrain_ocr.reader import Reader

log = logging.getLogger(__name__)

WAIT_SECONDS = 30.0


class _Origin(NamedTuple):
    """The run or trial that saved a checkpoint."""

    folder: Location  # It holds the journal. For a trial, it is that of the search.
    start: StartEvent
    step: int


def record_scores(
    reader: "Reader",
    data: "Data",
    scores: Mapping[str, Any],
    tracking_uri: str | None = None,
) -> bool:
    """Records `test/` scores on the MLflow run of a checkpoint that is still in its run's folder.

    Any failure is only a warning, since the scores themselves are good.

    Args:
        reader: The model.
        data: The data that it was scored on.
        scores: What `reader.evaluate` returned.
        tracking_uri: The run's `tracking.uri` with its password, which the run does not store.

    Returns:
        Whether MLflow has the scores now.
    """
    stored, sent, errors = threading.Event(), threading.Event(), list[str]()
    uri = tracking_uri

    def record() -> None:
        nonlocal uri
        try:
            if not (origin := _find_origin(reader.checkpoint)):
                return
            event = _store(_event(origin, reader, data, scores), origin.folder)
            stored.set()
            _add_to_journal(origin.folder)
            uri = uri or origin.start.config.get("tracking", {}).get("uri")
            if uri and not tracking_uri:
                uri = trusted_uri(uri, origin.folder)
            _send(event, origin, uri)
            sent.set()
            log.info(f"Recorded in MLflow as {event.prefix}/, at step {event.step:,}.")
        except Exception as error:  # Each store and driver has its own exceptions.
            errors.append(describe_mlflow_error(error, uri))

    # On a thread, a server or an S3 that does not answer cannot hold the command for minutes.
    thread = threading.Thread(target=record, name="mlflow", daemon=True)
    thread.start()
    thread.join(WAIT_SECONDS)
    for cause in [f"no answer in {WAIT_SECONDS:.0f} s"] if thread.is_alive() else errors:
        if not stored.is_set():
            log.warning(f"The scores were not recorded with the run ({cause}).")
            continue
        log.warning(
            f"The scores are kept in the run's folder, but MLflow lacks them ({cause}). To send "
            f"them, repeat the command{'' if uri else ' or start `raytrain-ocr ui`'}."
        )
    return sent.is_set()


def _find_origin(checkpoint: str) -> _Origin | None:
    """Returns None for an export, a pretrained model, and a checkpoint outside of its run."""
    given = Location(checkpoint)
    for place in dict.fromkeys([given, given.real]):
        step, run = re.fullmatch(r"step-(\d+)", place.name), place.parent.parent
        if not step or place.parent.name != "checkpoints":
            continue
        is_trial = not (run / identity.FILE).exists()
        folder = run.parent if is_trial else run
        for start in reversed(_starts(folder)):  # The folder holds the latest attempt.
            trial = start.parent and PurePath(start.tags.get("folder", "")).name
            if trial == (run.name if is_trial else None):
                return _Origin(folder, start, int(step[1]))
    return None


def _starts(folder: Location) -> list[StartEvent]:
    """Reads the journal without `Journal`, which only the run's one writer may open."""
    *lines, _unfinished = read_copy(folder / FILE).split(b"\n")
    events = (parse_event(line) for line in lines if b'"start"' in line)
    return [event for event in events if isinstance(event, StartEvent)]


def _event(
    origin: _Origin, reader: "Reader", data: "Data", scores: Mapping[str, Any]
) -> EvaluationEvent:
    """Names the metrics after the data, and after any setting that changes the scores."""
    name, source, digest = "rows", "rows in memory", scores["data_digest"]
    if isinstance(data, str | os.PathLike):
        source = SYNTHETIC if data == SYNTHETIC else printable(Location.of(data).uri)
        name = _as_name(PurePath(source).stem) or "data"
    settings = {} if scores["protocol"] == "strict" else {"protocol": scores["protocol"]}
    settings |= _changed_decoding(reader.engine.stored_config, reader.config)
    variant = "_".join(_as_name(f"{key.split('.')[-1]}-{value}") for key, value in settings.items())
    numbers = {
        name: float(value)
        for name, value in scores.items()
        # What can be accepted unseen depends on --max-error.
        if isinstance(value, int | float) and not name.startswith("accepted_")
    }
    return EvaluationEvent(
        run=origin.start.run,
        time=int(time.time() * 1000),
        step=origin.step,
        prefix=f"test/{name}-{digest[:8]}/{variant}".rstrip("/"),
        scores=numbers,
        name=name,
        source=source,
        digest=digest,
        settings=" ".join(f"{key}={value}" for key, value in settings.items()),
    )


def _changed_decoding(stored: Config | None, used: Config) -> dict[str, Any]:
    """Returns the overrides that change predictions. A file is known by a hash of its content."""
    assert stored
    before, after = flatten(stored.public()), flatten(used.public())
    changed = {k: v for k, v in after.items() if k.startswith("model.") and v != before.get(k)}
    texts = {"data.lexicon": read_lexicon(used.data), "data.corpus": read_corpus(used.data)}
    return changed | {key: _hash(lines)[:8] for key, lines in texts.items() if lines}


def _as_name(text: str) -> str:
    """Returns the text as part of a metric's name, in which MLflow allows few characters."""
    return re.sub(r"[^\w.]+|\.\.+", "-", text)[:32].strip(".-")


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _store(event: EvaluationEvent, folder: Location) -> EvaluationEvent:
    """Writes the event, or returns an equal earlier one, whose time MLflow knows already."""
    file = folder / EVALUATIONS / f"{_hash([event.run, event.prefix, event.step])}.json"
    with suppress(FileNotFoundError, ValueError):
        earlier = replace(event, time=parse_event(line := file.read()).time)
        if earlier.to_line() == line:
            return earlier
    file.write(event.to_line())
    return event


def _add_to_journal(folder: Location) -> None:
    if not folder.remote:  # In S3, only the holder of the lease may write the journal.
        with locked_for_replay(folder) as free:
            if free:
                Journal(folder, abandoned=False)


def _send(event: EvaluationEvent, origin: _Origin, uri: str | None) -> None:
    from raytrain_ocr.orchestration.tracking.store.database import connect_as_it_is
    from raytrain_ocr.orchestration.tracking.store.writer import send_evaluation

    check_tracking_uri(uri)
    top = origin.folder.parent if origin.start.parent else origin.folder
    config = origin.start.config
    experiment = config.get("tracking", {}).get("experiment") or config.get("name", "")
    send_evaluation(connect_as_it_is(uri, top.parent), experiment, event)
