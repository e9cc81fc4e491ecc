"""The events of a journal. Each is stored as one line of JSON: its `kind`, then its fields.

Journals of earlier releases must still replay. So never rename a kind or a field, and give every
new field a default.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self

MlflowStatus = Literal["FINISHED", "FAILED", "KILLED"]
Tags = dict[str, Any]

PATH_TAGS = ("folder", "best_checkpoint", "last_checkpoint")  # The tags whose value is a path.


@dataclass(frozen=True)
class Event:
    """The fields that all events have."""

    kind: ClassVar[str]
    path_fields: ClassVar[tuple[str, ...]] = ()

    run: str  # Our own key for the run, since MLflow may not have given it an id yet.
    time: int  # Milliseconds since the Unix epoch.

    def to_line(self) -> bytes:
        return json.dumps({"kind": self.kind, **vars(self)}).encode() + b"\n"

    def map_paths(self, convert: Callable[[str], str]) -> Self:
        """Returns a copy with `convert` applied to each path in the fields and in the tags."""

        def converted(values: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
            return {name: convert(values[name]) for name in names if values.get(name)}

        changes = converted(vars(self), self.path_fields)
        if isinstance(self, TaggedEvent):
            changes["tags"] = self.tags | converted(self.tags, PATH_TAGS)
        return replace(self, **changes)


@dataclass(frozen=True)
class StartEvent(Event):
    """A run starts or resumes."""

    kind = "start"

    name: str
    parent: str | None = None  # For a trial, the key of its search.
    config: dict[str, Any] = field(default_factory=dict)
    tags: Tags = field(default_factory=dict)


@dataclass(frozen=True)
class LogEvent(Event):
    """A run reports metrics, tags or both."""

    kind = "log"

    step: int
    metrics: dict[str, float] = field(default_factory=dict)
    tags: Tags = field(default_factory=dict)


@dataclass(frozen=True)
class EndEvent(Event):
    """A run ends."""

    kind = "end"
    path_fields = ("checkpoints",)

    status: MlflowStatus
    tags: Tags = field(default_factory=dict)
    checkpoints: str | None = None  # The folder of the run, if its checkpoints are to be uploaded.


@dataclass(frozen=True)
class SamplesEvent(Event):
    """Asks for an image of a checkpoint's predictions on a few validation samples."""

    kind = "samples"
    path_fields = ("checkpoint",)

    checkpoint: str
    train: list[str]  # The folders of the packs, as in `val`.
    val: list[str]


@dataclass(frozen=True)
class ModelEvent(Event):
    """Asks for a checkpoint to be logged as an MLflow model."""

    kind = "model"
    path_fields = ("checkpoint",)

    checkpoint: str


@dataclass(frozen=True)
class ViewEvent(Event):
    """Asks for a saved view in MLflow's UI that compares the trials of a search."""

    kind = "view"

    keys: list[str]  # The searched config keys.
    metric: str


@dataclass(frozen=True)
class FileEvent(Event):
    """Asks for a file to be uploaded as an artifact."""

    kind = "file"
    path_fields = ("file",)

    file: str


@dataclass(frozen=True)
class EvaluationEvent(Event):
    """`eval` has scored the run's checkpoint of `step`."""

    kind = "evaluation"

    step: int
    prefix: str  # The start of the metrics' names.
    scores: dict[str, float]
    name: str  # Of the data, as are the source and the digest.
    source: str
    digest: str
    settings: str = ""  # The protocol and the decoding, where they are not the plain ones.


TaggedEvent = StartEvent | LogEvent | EndEvent
_TYPE_OF_KIND = {cls.kind: cls for cls in Event.__subclasses__()}


def parse_event(line: bytes) -> Event:
    """Returns the event in one line of a journal.

    A later release may have written the line. So unknown fields are dropped, and an unknown kind
    gives a plain `Event`, which is not sent to MLflow.

    Raises:
        ValueError: The line is not an event.
    """
    record = json.loads(line)
    try:
        cls = _TYPE_OF_KIND.get(record["kind"], Event)
        return cls(**{f.name: record[f.name] for f in fields(cls) if f.name in record})
    except (KeyError, TypeError) as error:
        raise ValueError(f"a line of the journal is not an event: {error}") from None
