"""What ALTO and PAGE XML have in common when they are written."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Self

from lxml.etree import _Element as Element

from raytrain_ocr.data.formats.pages.model_note import without_lines
from raytrain_ocr.inference.xml_output.content import Shape, Size, Text
from raytrain_ocr.inference.xml_output.tree import UniqueNames, ids_in

SOFTWARE = "raytrain-ocr"
SOFTWARE_VERSION = version(SOFTWARE)


class Document(ABC):
    """The user's own document or a new one, and the elements of its lines by their index."""

    def __init__(self, root: Element, lines: Mapping[int, Element]) -> None:
        self.root, self.lines = root, lines
        self.ids = UniqueNames(ids_in(root))
        self.now = datetime.now(UTC).isoformat(timespec="seconds")

    def replace_texts(self, texts: dict[int, Text]) -> None:
        """Replaces the text of the lines with these indices."""
        before = ids_in(self.root)
        for index in texts:
            self.clear(self.lines[index])
        left = ids_in(self.root)
        # This comes first, because a new word may get the id of an old one.
        self.drop_references(before - left)
        self.ids = UniqueNames(left)
        for index, text in texts.items():
            self.fill(self.lines[index], text)

    def mark_as_checked(self, lines: list[tuple[str, str]]) -> None:
        """Removes lines, given as id and text, from the notes of earlier predictions."""
        for element in self.root.iter("{*}processingStepDescription", "{*}Comments"):
            element.text = element.text and without_lines(element.text, lines)
        for element in self.root.iterfind(".//{*}MetadataItem[@value]"):
            element.set("value", without_lines(element.get("value"), lines))

    @classmethod
    @abstractmethod
    def new(cls, size: Size, shapes: Mapping[int, Shape], frame: int) -> Self:
        """Returns a document with these lines in one region, and without text."""

    @abstractmethod
    def clear(self, line: Element) -> None:
        """Removes a line's text, and whatever describes that text."""

    @abstractmethod
    def drop_references(self, ids: set[str]) -> None:
        """Removes what refers to these words and glyphs."""

    @abstractmethod
    def fill(self, line: Element, text: Text) -> None:
        """Gives a cleared line its text."""

    @abstractmethod
    def finish(self, image: str, note: str) -> None:
        """Names the image, and records the model's note in the metadata."""


def format_confidence(confidence: float) -> str:
    """PAGE 2013 allows neither 0 nor 1."""
    return f"{min(max(confidence, 0.0001), 0.9999):.4f}"
