"""Label lists: one `image<TAB>label` a line, with no quoting."""

import re
from collections.abc import Iterator

from raytrain_ocr.config import DataConfig
from raytrain_ocr.data.images import SUFFIXES
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location, read_text


def read_label_list(file: Location, data: DataConfig) -> Iterator[Sample]:
    root = Location.of(data.root) if data.root else file.parent
    text = read_text(file, data.encoding, "data.encoding")
    if "\r" in text.rstrip() and "\n" not in text.rstrip():
        raise InputError(f"{file} ends its lines with CR alone. Save it with LF or CRLF.")
    first = True
    for number, match in enumerate(re.finditer(r"([^\n]*)\n?", text), start=1):
        line = match[1].rstrip("\r")
        if not line.strip():
            continue
        name, tab, label = line.partition("\t")
        if not tab:
            raise InputError(
                f"{file}, line {number}: expected an image path, a tab and the label, "
                f"but found {line[:60]!r}."
            )
        name = name.strip().replace("\\", "/")
        is_header = first and not name.lower().endswith(SUFFIXES) and not (root / name).exists()
        first = False
        if not is_header:
            yield Sample(root / name, label, name, number)
