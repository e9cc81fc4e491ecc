"""What the Reader returns."""

import logging
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

log = logging.getLogger(__name__)

MAX_ERROR = 0.01  # The default share of wrong lines among those that are accepted unseen.
MESSAGES_SHOWN = 20
# It is called with the number of images that are done, and the total, or 0 if that is unknown.
ProgressCallback = Callable[[int, int], None]
Box = tuple[int, int, int, int]  # Left, top, right and bottom, in the pixels of the user's image.


def union(boxes: Sequence[Box]) -> Box:
    left, top, right, bottom = zip(*boxes, strict=True)
    return min(left), min(top), max(right), max(bottom)


class Prediction(NamedTuple):
    text: str
    confidence: float  # The chance that the whole text is right.


class Piece(NamedTuple):
    """A character or a word. Only a CTC model knows where it is."""

    text: str
    confidence: float
    box: Box | None


class ImageResult(NamedTuple):
    """The result for one image. An unreadable image has an error and no text.

    `box`, `characters` and `words` are set only if they were asked for. For a line of a page, their
    boxes are on the page.
    """

    text: str | None = None
    confidence: float | None = None
    error: str | None = None
    warning: str | None = None
    image: str | None = None  # The image's name, if it has one.
    probability: float | None = None  # The network's own, from which `confidence` is calibrated.
    box: Box | None = None
    characters: list[Piece] | None = None  # In reading order. For formulas, they are tokens.
    words: list[Piece] | None = None

    def record(self) -> dict[str, Any]:
        """Returns the result as `predict --json` prints it."""
        record: dict[str, Any] = {
            key: getattr(self, key) for key in ("image", "text", "confidence")
        }
        record |= {key: v for key in ("error", "warning", "box") if (v := getattr(self, key))}
        for key, pieces in (("characters", self.characters), ("words", self.words)):
            if pieces is not None:
                record[key] = [piece._asdict() for piece in pieces]
        return record


class Messages:
    """Keeps the first MESSAGES_SHOWN messages, and counts them all."""

    def __init__(self, where: str = "; `predict --json` names them all") -> None:
        self.first, self.count, self._where = list[str](), 0, where

    def add(self, message: str | None) -> None:
        if message:
            self.count += 1
            self.first += [message] * (self.count <= MESSAGES_SHOWN)

    def __str__(self) -> str:
        more = self.count - len(self.first)
        rest = [f"There are {more:,} more{self._where}."] if more else []
        return "\n".join(self.first + rest)


def logging_warnings(results: Iterable[ImageResult]) -> Generator[ImageResult]:
    """Yields the results, and then logs their warnings as one."""
    warnings = Messages()
    for result in results:
        warnings.add(result.warning)
        yield result
    if warnings.count:
        log.warning(str(warnings))
