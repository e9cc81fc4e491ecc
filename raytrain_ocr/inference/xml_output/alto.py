"""Writes ALTO: version 4.3 for a new document, and otherwise that of the user's."""

import re
from collections.abc import Mapping
from itertools import chain
from typing import Self

from lxml import etree
from lxml.etree import _Element as Element

from raytrain_ocr.inference.prediction import Box, union
from raytrain_ocr.inference.xml_output import tree
from raytrain_ocr.inference.xml_output.content import (
    Polygon,
    Shape,
    Size,
    Text,
    bounds,
)
from raytrain_ocr.inference.xml_output.document import (
    SOFTWARE,
    SOFTWARE_VERSION,
    Document,
    format_confidence,
)
from raytrain_ocr.inference.xml_output.tree import UniqueNames, add, children, move_after

_VERSION_4 = "http://www.loc.gov/standards/alto/ns-v4#"
_SCHEMA = "http://www.loc.gov/standards/alto/v4/alto-4-3.xsd"
_BOX = ("HPOS", "VPOS", "WIDTH", "HEIGHT")


class Alto(Document):
    @classmethod
    def new(cls, size: Size, shapes: Mapping[int, Shape], frame: int) -> Self:
        root = tree.new_root("alto", _VERSION_4, _SCHEMA)
        ids = UniqueNames(shape.id for shape in shapes.values())
        tag = ids.add("illegible")
        if any(shape.illegible for shape in shapes.values()):
            add(add(root, "Tags"), "OtherTag", ID=tag, LABEL="illegible")
        page = add(add(root, "Layout"), "Page", ID=ids.add("page"), PHYSICAL_IMG_NR=frame)
        page.attrib.update({"WIDTH": str(size[0]), "HEIGHT": str(size[1])})
        space = add(page, "PrintSpace", **_position((0, 0, *size)))
        if not shapes:
            return cls(root, {})
        boxes = [bounds(shape.outline) for shape in shapes.values()]
        block = add(space, "TextBlock", ID=ids.add("region"), **_position(union(boxes)))
        for shape, box in zip(shapes.values(), boxes, strict=True):
            line = add(block, "TextLine", ID=shape.id, **_position(box))
            if shape.baseline:
                line.set("BASELINE", _points(shape.baseline))
            if shape.illegible:
                line.set("TAGREFS", tag)
            add(add(line, "Shape"), "Polygon", POINTS=_points(shape.outline))
            add(line, "String", CONTENT="", **_position(box))  # The schema requires one.
        return cls(root, dict(zip(shapes, block, strict=True)))

    @property
    def _is_version_4(self) -> bool:
        return bool(etree.QName(self.root).namespace == _VERSION_4)

    def clear(self, line: Element) -> None:
        tree.remove_children(line, "String", "SP", "HYP")
        # These say that a person has corrected the old text, and how good that was.
        for element in (line, *line.iterancestors()):
            tree.remove_attributes(element, "CS", "PC", "ACCURACY")

    def drop_references(self, ids: set[str]) -> None:
        for element in self.root.findall("{*}ReadingOrder//*[@REF]"):
            if left := [name for name in element.get("REF").split() if name not in ids]:
                element.set("REF", " ".join(left))
            elif etree.QName(element).localname == "ElementRef":
                tree.prune(element, "ElementRef", "OrderedGroup", "UnorderedGroup")
            else:
                tree.remove_attributes(element, "REF")

    def fill(self, line: Element, text: Text) -> None:
        if not all(map(line.get, _BOX)) and not children(line, "Shape"):
            # Only the old words said where the line is.
            line.attrib.update(_position(bounds(text.outline)))
        stem, before = tree.as_id(line.get("ID", "line")), None
        for number, word in enumerate(text.parts or [text], start=1):
            box, name = bounds(word.outline), self.ids.add(f"{stem}_w{number}")
            if before:
                add(line, "SP", **_space(before, box))
            string, before = _add_part(line, "String", "WC", word, ID=name), box
            for glyph in word.parts if self._is_version_4 else ():
                _add_part(string, "Glyph", "GC", glyph)

    def finish(self, image: str, note: str) -> None:
        description = _child(self.root, "Description")
        unit = _child(description, "MeasurementUnit")
        unit.text = unit.text or "pixel"
        source = _child(description, "sourceImageInformation", "MeasurementUnit")
        tree.remove_children(source, "fileName")
        move_after(add(source, "fileName", image))

        name = self.ids.add("raytrain_ocr")
        declared = f"{self.root.get(tree.SCHEMA_LOCATION)} {self.root.get('SCHEMAVERSION')}"
        # Version 4.0 has `Processing` too, but its schema gives that element another content.
        if self._is_version_4 and not re.search(r"alto-4-0| 4\.0$", declared):
            step = add(description, "Processing", ID=name)
            add(step, "processingCategory", "contentGeneration")
        else:
            processing = add(description, "OCRProcessing", ID=name)
            move_after(processing, "sourceImageInformation", "OCRProcessing")
            step = add(processing, "ocrProcessingStep")
        add(step, "processingDateTime", self.now)
        add(step, "processingStepDescription", note)
        software = add(step, "processingSoftware")
        add(software, "softwareName", SOFTWARE)
        add(software, "softwareVersion", SOFTWARE_VERSION)


def _add_part(parent: Element, tag: str, confidence_key: str, part: Text, **more: str) -> Element:
    element = add(parent, tag, **more, CONTENT=part.text, **_position(bounds(part.outline)))
    element.set(confidence_key, format_confidence(part.confidence))
    return element


def _child(parent: Element, tag: str, *after: str) -> Element:
    """Returns the child with this tag, which is created if there is none."""
    return (children(parent, tag) or [move_after(add(parent, tag), *after)])[0]


def _position(box: Box) -> dict[str, str]:
    left, top, right, bottom = box
    return dict(zip(_BOX, map(str, (left, top, right - left, bottom - top)), strict=True))


def _space(first: Box, second: Box) -> dict[str, int]:
    """Places the gap between two words, in any direction. ALTO 2.0 gives it no height."""
    _, left, right, _ = sorted((*first[::2], *second[::2]))
    return {"HPOS": left, "VPOS": sorted((*first[1::2], *second[1::2]))[1], "WIDTH": right - left}


def _points(polygon: Polygon) -> str:
    return " ".join(map(str, chain.from_iterable(polygon)))
