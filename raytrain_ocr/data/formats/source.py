"""A place that holds labels, and what the user has said of it."""

import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.images import SUFFIXES
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location, read_text

log = logging.getLogger(__name__)

IMAGE_SUFFIX = f"(?i:{'|'.join(map(re.escape, SUFFIXES))})"
# A formula may hold a stray CR. Among LFs, one ends a line only if an image's name follows.
_STRAY_LINE_END = re.compile(rf"\r(?=[^\r\n]*?{IMAGE_SUFFIX})")

# Column names, in lower case and without spaces or punctuation.
_IMAGE_COLUMNS = {
    kind + ending
    for kind in ("image", "img", "file", "imagefile", "picture", "crop")
    for ending in ("", "s", "name", "path")
} | {"path"}
_LABEL_COLUMNS = {
    *("text", "label", "labels", "words", "word", "transcription", "transcript", "gt", "truth"),
    *("groundtruth", "latex", "formula", "caption", "identity", "annotation", "sentence"),
}


@dataclass(frozen=True)
class Source:
    place: Location
    format: str | None = None
    root: Location | None = None
    encoding: str = "utf-8"
    columns: tuple[str, str] | None = None

    @classmethod
    def of(cls, given: SourceConfig, data: DataConfig) -> "Source":
        root = given.root or data.root
        return cls(
            Location.of(given.path),
            given.format or data.format,
            Location.of(root) if root else None,
            data.encoding,
            data.columns,
        )

    def text(self, file: Location | None = None) -> str:
        text = read_text(file or self.place, self.encoding, "data.encoding")
        return text if "\n" in text.rstrip() else re.sub(r"\r\n?", "\n", text)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Those that are not blank, by number. Only LF, CRLF and CR end a line."""
        text = _STRAY_LINE_END.sub("\n", self.text())
        # Files that were joined keep the byte-order mark of each.
        for number, match in enumerate(re.finditer(r"\ufeff?([^\n]*)\n?", text), start=1):
            if match[1].strip():
                yield number, match[1].rstrip("\r")

    def tell(self, message: str, level: int = logging.INFO) -> None:
        """Only once, however often the source is read."""
        if message not in self._told:
            self._told.add(message)
            log.log(level, message)

    def warn(self, message: str) -> None:
        self.tell(message, logging.WARNING)

    @cached_property
    def _told(self) -> set[str]:
        return set()

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.place}, line {line}: {problem}")

    def find_columns(self, names: Sequence[str]) -> tuple[int, int] | None:
        """Which of these names are those of the image and of the label, if both are there."""
        plain = [_plain(name) for name in names]
        wanted = [_IMAGE_COLUMNS, _LABEL_COLUMNS]
        if self.columns:
            wanted = [{_plain(name)} for name in self.columns]
        images, labels = ([n for n, name in enumerate(plain) if name in known] for known in wanted)
        if not images or not labels:
            return None
        if len(images) > 1 or len(labels) > 1:
            rivals = " and ".join(repr(names[n]) for n in max(labels, images, key=len))
            raise InputError(
                f"{self.place} has both {rivals}. Choose, as in "
                f"'data.columns=[{names[images[0]]}, {names[labels[0]]}]'."
            )
        return images[0], labels[0]

    def columns_of(self, names: Sequence[str]) -> tuple[str, str]:
        if found := self.find_columns(names):
            return names[found[0]], names[found[1]]
        raise InputError(
            f"{self.place}: cannot tell the image and the label among {list(names)[:12]}. "
            "Name them with 'data.columns=[IMAGE, LABEL]'."
        )


def is_image(name: str) -> bool:
    return name.strip().lower().endswith(SUFFIXES)


def is_label_column(name: str) -> bool:
    return _plain(name) in _LABEL_COLUMNS


def stem_of(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
