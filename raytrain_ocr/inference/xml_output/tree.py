"""Edits an XML document. A new element gets its parent's namespace."""

import re
from collections.abc import Iterable

from lxml import etree
from lxml.etree import _Element as Element

_XSI = "http://www.w3.org/2001/XMLSchema-instance"
SCHEMA_LOCATION = f"{{{_XSI}}}schemaLocation"
_FORBIDDEN = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class UniqueNames:
    """Hands out names that differ in more than case, which some file systems ignore."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._last_numbers = dict.fromkeys(map(str.casefold, taken), 1)

    def add(self, wanted: str) -> str:
        name, key = wanted, wanted.casefold()
        while name.casefold() in self._last_numbers:
            self._last_numbers[key] += 1
            name = f"{wanted}_{self._last_numbers[key]}"
        self._last_numbers[name.casefold()] = 1
        return name


def as_id(name: str) -> str:
    """Returns the name of a line as a valid XML id."""
    name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    return name if re.match(r"[A-Za-z_]", name) else f"line_{name}"


def xml_text(text: str) -> str:
    """Puts U+FFFD in place of each character that XML cannot hold, not even as an escape."""
    return _FORBIDDEN.sub("\ufffd", text)


def new_root(tag: str, namespace: str, schema: str) -> Element:
    location = {SCHEMA_LOCATION: f"{namespace} {schema}"}
    return etree.Element(f"{{{namespace}}}{tag}", location, {None: namespace, "xsi": _XSI})


def add(parent: Element, tag: str, text: str | None = None, /, **attributes: object) -> Element:
    """Appends a new element."""
    values = {key: xml_text(str(value)) for key, value in attributes.items()}
    element = etree.SubElement(parent, etree.QName(etree.QName(parent).namespace, tag), values)
    element.text = text and xml_text(text)
    return element


def move_after(element: Element, *tags: str) -> Element:
    """Moves an element behind the last sibling that has one of these tags, or else to the start."""
    parent = element.getparent()
    earlier = (e for e in children(parent, *tags)[::-1] if e is not element)
    if (last := next(earlier, None)) is None:
        parent.insert(0, element)
    else:
        last.addnext(element)
    return element


def children(parent: Element, *tags: str) -> list[Element]:
    return list(parent.iterchildren(*(f"{{*}}{tag}" for tag in tags))) if tags else []


def remove_children(parent: Element, *tags: str) -> None:
    for child in children(parent, *tags):
        parent.remove(child)


def remove_attributes(element: Element, *keys: str) -> None:
    for key in keys:
        element.attrib.pop(key, None)


def prune(element: Element, *members: str) -> None:
    """Removes an element, and each group above it that has none of these members left.

    It stops at the page and at the root.
    """
    while (parent := element.getparent()) is not None:
        parent.remove(element)
        if children(parent, *members) or etree.QName(parent).localname in ("Page", "alto"):
            return
        element = parent


def ids_in(root: Element) -> set[str]:
    return set(root.xpath("//@ID | //@id | /*/@pcGtsId", smart_strings=False))


def serialize(root: Element) -> bytes:
    # Around a comment or an instruction inside a text, indenting would add to that text.
    inside = root.xpath("//*[not(*)]/node()[self::comment() or self::processing-instruction()]")
    texts = [(node, node.getparent().text, node.tail) for node in inside]
    etree.indent(root)
    for node, text, tail in texts:
        node.getparent().text, node.tail = text, tail
    data = etree.tostring(root.getroottree(), encoding="UTF-8", xml_declaration=True)
    return bytes(data) + b"\n"
