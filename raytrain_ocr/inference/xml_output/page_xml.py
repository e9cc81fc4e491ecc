"""Writes PAGE XML: the version of 2019 for a new document, and otherwise that of the user's."""

import re
from collections.abc import Iterable, Mapping
from typing import Self

from lxml import etree
from lxml.etree import _Element as Element

from raytrain_ocr.data.formats.pages.page_xml import text_of
from raytrain_ocr.data.sample import rectangle
from raytrain_ocr.inference.xml_output import tree
from raytrain_ocr.inference.xml_output.content import Shape, Size, Text, bounds
from raytrain_ocr.inference.xml_output.document import (
    SOFTWARE,
    SOFTWARE_VERSION,
    Document,
    format_confidence,
)
from raytrain_ocr.inference.xml_output.tree import UniqueNames, add, children, move_after

_NAMESPACE = "http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15"
# Transkribus tags parts of a text by their position, as in `person {offset:4; length:9;}`.
_TAG_OF_TEXT = re.compile(r"(?<![^\s}])[^\s{}]++\s*+\{(?=[^{}]*\boffset:)[^{}]*+\}\s*")
_GROUP_MEMBERS = (
    *("Relation", "Layer", "RegionRef", "RegionRefIndexed"),
    *("OrderedGroup", "OrderedGroupIndexed", "UnorderedGroup", "UnorderedGroupIndexed"),
)


class PageXml(Document):
    def __init__(self, root: Element, lines: Mapping[int, Element]) -> None:
        super().__init__(root, lines)
        found = re.search(r"/(\d{4})-", etree.QName(root).namespace or "")
        self._year = int(found[1]) if found else 2019

    @classmethod
    def new(cls, size: Size, shapes: Mapping[int, Shape], frame: int) -> Self:
        root = tree.new_root("PcGts", _NAMESPACE, f"{_NAMESPACE}/pagecontent.xsd")
        page = add(root, "Page", imageFilename="", imageWidth=size[0], imageHeight=size[1])
        if not shapes:
            return cls(root, {})
        ids = UniqueNames(shape.id for shape in shapes.values())
        region = add(page, "TextRegion", id=ids.add("region"))
        box = bounds([point for shape in shapes.values() for point in shape.outline])
        add(region, "Coords", points=_points(rectangle(*box)))
        for shape in shapes.values():
            line = add(region, "TextLine", id=shape.id)
            add(line, "Coords", points=_points(shape.outline))
            if shape.baseline:
                add(line, "Baseline", points=_points(shape.baseline))
            if shape.illegible:
                line.set("custom", "structure {type:illegible;}")
        return cls(root, dict(zip(shapes, children(region, "TextLine"), strict=True)))

    def replace_texts(self, texts: dict[int, Text]) -> None:
        """Also updates the regions, which repeat the text of their lines."""
        super().replace_texts(texts)
        for region in {parent for index in texts for parent in self.lines[index].iterancestors()}:
            self.clear(region)
            if lines := children(region, "TextLine"):
                text = "\n".join(map(text_of, lines))
                move_after(self._add_text(region, text), "TextLine")

    def clear(self, line: Element) -> None:
        tree.remove_children(line, "Word", "TextEquiv")
        custom, removed = _TAG_OF_TEXT.subn("", line.get("custom", ""))
        if removed:
            line.set("custom", custom.strip())

    def drop_references(self, ids: set[str]) -> None:
        for reference in self.root.findall(".//*[@regionRef]"):
            if reference.get("regionRef") in ids:
                relation = next(reference.iterancestors("{*}Relation"), reference)
                tree.prune(relation, *_GROUP_MEMBERS)

    def fill(self, line: Element, text: Text) -> None:
        stem = tree.as_id(line.get("id", "line"))
        # A region without lines is read as one line, but it cannot hold words.
        is_line = etree.QName(line).localname == "TextLine"
        for number, word in enumerate(text.parts if is_line else (), start=1):
            self._add_part(line, "Word", f"{stem}_w{number}", word)
        self._add_text(line, text.text, text.confidence)
        # The schema has the style after the text, and in a line also these other elements.
        line.extend(children(line, "TextStyle", *(("UserDefined", "Labels") if is_line else ())))

    def finish(self, image: str, note: str) -> None:
        for page in self.root.iter("{*}Page"):
            page.set("imageFilename", tree.xml_text(image))
        if not children(self.root, "Metadata"):
            metadata = move_after(add(self.root, "Metadata"))
            add(metadata, "Creator", SOFTWARE)
            add(metadata, "Created", self.now)
        metadata = children(self.root, "Metadata")[0]
        tree.remove_children(metadata, "LastChange")
        move_after(add(metadata, "LastChange", self.now), "Creator", "Created")
        if self._year >= 2018:
            step = {"type": "processingStep", "name": "recognition/text-recognition"}
            item = add(metadata, "MetadataItem", **step, value=note, date=self.now)
            add(add(item, "Labels"), "Label", type=SOFTWARE, value=SOFTWARE_VERSION)
        else:
            earlier = [comments.text or "" for comments in children(metadata, "Comments")]
            tree.remove_children(metadata, "Comments")
            move_after(add(metadata, "Comments", "\n".join([*earlier, note]).strip()), "LastChange")

    def _add_part(self, parent: Element, tag: str, name: str, part: Text) -> None:
        element = add(parent, tag, id=(name := self.ids.add(name)))
        coords = add(element, "Coords")
        if self._year >= 2013:
            coords.set("points", _points(part.outline))
        else:
            for x, y in part.outline:
                add(coords, "Point", x=x, y=y)
        for number, glyph in enumerate(part.parts, start=1):
            self._add_part(element, "Glyph", f"{name}_g{number}", glyph)
        self._add_text(element, part.text, part.confidence)

    def _add_text(self, parent: Element, text: str, confidence: float | None = None) -> Element:
        element = add(parent, "TextEquiv")
        if self._year < 2013:
            add(element, "PlainText", text)
        elif confidence is not None:
            element.set("conf", format_confidence(confidence))
        add(element, "Unicode", text)
        return element


def _points(polygon: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in polygon)
