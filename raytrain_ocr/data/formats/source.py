"""`Source`, which is what a format's reader gets, and helpers for image and column names."""

import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.images import SUFFIXES
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location, read_text

log = logging.getLogger(__name__)

TOP_ROWS = 20  # A title, a `sep=` hint and empty rows may come before the header.
IMAGE_SUFFIX = f"(?i:{'|'.join(map(re.escape, SUFFIXES))})"
# A formula may hold a stray CR. So in a file with LF line ends, a CR ends a line only if an image's
# name follows it.
_STRAY_LINE_END = re.compile(rf"\r(?=[^\r\n]*?{IMAGE_SUFFIX})")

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
    """A label file or a folder, with the settings that say how to read it.

    Its `repr` is hashed into the name of its cached pack, so the fields must keep their names.
    """

    place: Location
    format: str | None = None  # None until it has been detected.
    root: Location | None = None  # Where image paths start, if not beside the label file.
    encoding: str = "utf-8"
    columns: tuple[str, str] | None = None  # The names of the image column and the label column.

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

    def at(self, file: Location) -> "Source":
        """Returns another file or folder, with the same settings."""
        return replace(self, place=file)

    def head(self) -> str:
        """Returns the beginning of the file, whatever it holds."""
        return head_of(self.place).decode(self.encoding, "replace").removeprefix("\ufeff")

    def text(self, file: Location | None = None) -> str:
        """Returns the decoded text of `file`, which is by default the label file."""
        text = read_text(file or self.place, self.encoding, "data.encoding")
        return text if "\n" in text.rstrip() else re.sub(r"\r\n?", "\n", text)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yields each line that is not blank, with its number from 1.

        Only LF, CRLF and CR end a line.
        """
        text = _STRAY_LINE_END.sub("\n", self.text())
        # Concatenated files have a byte-order mark at the start of each part.
        for number, match in enumerate(re.finditer(r"\ufeff?([^\n]*)\n?", text), start=1):
            if match[1].strip():
                yield number, match[1].rstrip("\r")

    def top_lines(self) -> list[str]:
        """Returns the beginnings of the first lines, by which a format is detected."""
        return [line[:5000] for _, line in islice(self.lines(), TOP_ROWS)]

    def log_once(self, message: str, level: int = logging.INFO) -> None:
        """Logs a message only the first time, because packing reads a source twice."""
        if message not in self._logged:
            self._logged.add(message)
            log.log(level, message)

    def warn_once(self, message: str) -> None:
        self.log_once(message, logging.WARNING)

    def warn_of(self, what: str, names: Sequence[str]) -> None:
        """Counts these files or rows, if there are any, and names the first ones."""
        if names:
            self.warn_once(f"{what}: {len(names):,}, such as {', '.join(names[:5])}.")

    @cached_property
    def _logged(self) -> set[str]:
        return set()

    def error(self, line: int, problem: str) -> InputError:
        """Returns an exception, for the caller to raise, that names the file and the line."""
        return InputError(f"{self.place}, line {line}: {problem}")

    @cached_property
    def _column_names(self) -> list[set[str]]:
        """The names that the image column and the label column may have."""
        if self.columns:
            return [{normalize_column(name)} for name in self.columns]
        return [_IMAGE_COLUMNS, _LABEL_COLUMNS]

    def is_image_column(self, name: str) -> bool:
        return normalize_column(name) in self._column_names[0]

    def is_label_column(self, name: str) -> bool:
        return normalize_column(name) in self._column_names[1]

    def find_columns(self, names: Sequence[str]) -> tuple[int, int] | None:
        """Returns the indices of the image column and the label column, if both are there."""
        plain = list(map(normalize_column, names))
        images, labels = (
            [n for n, name in enumerate(plain) if name in known] for known in self._column_names
        )
        if not images or not labels:
            return None
        if len(images) > 1 or len(labels) > 1:
            ambiguous = " and ".join(repr(names[n]) for n in max(labels, images, key=len))
            raise InputError(
                f"{self.place} has both {ambiguous}. Choose, as in "
                f"'data.columns=[{names[images[0]]}, {names[labels[0]]}]'."
            )
        return images[0], labels[0]

    def require_columns(self, names: Sequence[str]) -> tuple[str, str]:
        """Returns the names of the image column and the label column, or raises InputError."""
        if found := self.find_columns(names):
            return names[found[0]], names[found[1]]
        raise InputError(
            f"{self.place}: cannot tell the image and the label among {list(names)[:12]}. "
            "Name them with 'data.columns=[IMAGE, LABEL]'."
        )


def head_of(file: Location) -> bytes:
    """Returns the first bytes of a file, or none if it cannot be read."""
    filesystem, path = file.filesystem
    with suppress(OSError, ValueError), filesystem.open_input_file(path) as stream:
        return bytes(stream.read(8192))
    return b""


def is_image(name: str) -> bool:
    return name.strip().lower().endswith(SUFFIXES)


def names_image(text: str) -> bool:
    return bool(re.search(rf"{IMAGE_SUFFIX}\b", text))


def is_label_column(name: str) -> bool:
    return normalize_column(name) in _LABEL_COLUMNS


def split_in(path: str) -> str | None:
    """Returns the first split that a path names. So `train/real/COCO/val` is training data."""
    found = re.search(r"(?<![a-z])(train|val|test)", path.lower())
    return found[1] if found else None


def stem_of(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]


def normalize_column(name: str) -> str:
    """Returns a column's name in lower case, and without spaces or punctuation."""
    return re.sub(r"[\W_]", "", name).lower()
