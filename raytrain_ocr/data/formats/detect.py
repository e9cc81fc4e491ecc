"""Tells a source's format from its name and shape. Where that could go two ways, it asks."""

import posixpath
import re
from dataclasses import replace
from itertools import islice

from raytrain_ocr.data.formats.folders import MATCHING, numbered_folders
from raytrain_ocr.data.formats.listing import files_below
from raytrain_ocr.data.formats.lists import IMAGE_NAME, look_like_pylaia
from raytrain_ocr.data.formats.locate import count_nearby
from raytrain_ocr.data.formats.names import format_of_names, no_labels_error
from raytrain_ocr.data.formats.predictions import look_like_predictions
from raytrain_ocr.data.formats.source import IMAGE_SUFFIX, Source, is_image
from raytrain_ocr.data.formats.tables import find_layout, format_of_table, refuse_if_quoted
from raytrain_ocr.data.formats.titles import TOP_ROWS
from raytrain_ocr.errors import InputError

_ONLY_FOLDERS = ("pairs", "names", "id_text")
_FOLDER_FORMATS = ("lmdb", "parquet", *_ONLY_FOLDERS)
_BY_SUFFIX = {".parquet": "parquet", ".mdb": "lmdb"}
_LABEL_FILE = re.compile(r"[^/]+\.(txt|tsv|csv|json|jsonl|ndjson|lst)", re.IGNORECASE)
_JSON_START = re.compile(r'(\[\s*)?\{\s*"')
_OTHER_TEXT = re.compile(r"readme|licen[cs]e|dataset_info|.*\.matching\.txt", re.IGNORECASE)


def detect(source: Source) -> Source:
    """With its format filled in and, for a folder with a label file, pointing at that file."""
    if not source.place.exists():
        raise InputError(f"{source.place} does not exist.")
    if source.place.is_folder() and source.format not in _FOLDER_FORMATS:
        return _in_folder(source)
    if not source.place.is_folder() and source.format in _ONLY_FOLDERS:
        raise InputError(
            f"data.format={source.format} is for folders, but {source.place} is a file."
        )
    return replace(source, format=source.format or _of_file(source))


def _in_folder(source: Source) -> Source:
    folder, files = source.place, files_below(source.place)
    images = list(filter(is_image, files))
    lists = [name for name in files if _LABEL_FILE.fullmatch(name) and not _OTHER_TEXT.match(name)]
    texts = {name.removesuffix(".txt") for name in files if name.endswith(".txt")}
    paired = sum(posixpath.splitext(name)[0] in texts for name in images)
    shapes = {
        "lmdb": any(name.endswith("data.mdb") for name in files),
        "parquet": any(name.endswith(".parquet") for name in files),
        "pairs": paired > len(images) / 2 or any(name.endswith(".gt.txt") for name in files),
    }
    if source.format is None and (found := next((k for k, v in shapes.items() if v), None)):
        return replace(source, format=found)
    if source.format is None and not lists and (found := format_of_names(images)):
        return replace(source, format=found)
    if len(lists) == 1:
        return detect(replace(source, place=folder / lists[0]))
    if lists:
        raise InputError(f"{folder} has several label files ({', '.join(lists[:6])}). Give one.")
    raise no_labels_error(source, images)


def _of_file(source: Source) -> str:
    suffix = posixpath.splitext(source.place.name)[1].lower()
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if is_image(suffix) or suffix in (".xlsx", ".xls", ".ods", ".pkl", ".zip", ".gz", ".tar"):
        raise InputError(f"{source.place} is no label file. Unpack it, or save it as CSV.")
    if source.place.name.endswith(MATCHING):
        raise InputError(f"{source.place} holds line numbers. Give the formulas file beside it.")
    lines = [line[:5000] for _, line in islice(source.lines(), TOP_ROWS)]
    if not lines:
        raise InputError(f"{source.place} holds no samples.")
    if look_like_predictions(lines):
        layout = find_layout(source, "\n".join(lines))
        if layout and layout.header:
            return "table"
        refuse_if_quoted(source, "predictions", "add a header row: image, text and confidence")
        return "predictions"
    if suffix == ".csv":
        return format_of_table(source)
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match("".join(lines[:3])):
        one_a_line = len(lines) > 1 and all(line.lstrip().startswith("{") for line in lines)
        by_name = suffix in (".jsonl", ".ndjson") and not lines[0].startswith("[")
        return "jsonl" if one_a_line or by_name else "json"
    found = _of_lines(source, lines, suffix)
    if found in ("tab", "space", None) and look_like_pylaia(source, lines):
        return "pylaia"
    if found is None:
        raise InputError(
            f"Cannot tell the format of {source.place}, which begins {lines[0][:60]!r}. Expected "
            "an image path, a tab and the label; for other layouts, set data.format."
        )
    if found == "tab":
        refuse_if_quoted(source, "tab", "set data.format=table")
    return format_of_table(source) if found == "table" else found


def _of_lines(source: Source, lines: list[str], suffix: str) -> str | None:
    """By what follows the first image's name, and by the header if there is one."""
    separator = next(filter(None, map(_separator, lines)), "")
    layout = find_layout(source, "\n".join(lines))
    if not separator and not layout and all(re.match(r'[^\t]+, ".*"$', line) for line in lines):
        return "icdar"
    if separator.startswith(", "):
        return "icdar"
    if separator == '"' or all(re.match(r'"[^"]*"\t', line) for line in lines):
        return "table"
    if layout and layout.delimiter == "\t":
        # Two columns in the usual order are a list with a header row, and have no quoting.
        is_list = (layout.image, layout.named) == (0, 2) and layout.skipped_rows <= 1
        return "tab" if is_list and not (layout.skipped_rows and suffix == ".tsv") else "table"
    if separator == " ":
        return "space"
    if separator.endswith("\t") or (not layout and all("\t" in line for line in lines[:2])):
        rows = [line for line in lines if "\t" in line]
        is_wide = len(rows) > 2 and all(row.count("\t") > 1 for row in rows)
        if is_wide and any(row.strip().count("\t") > 1 for row in rows):
            raise InputError(
                f"{source.place} has three columns or more. Give it a header row that names "
                "`image` and `text` or, if the tabs belong to the labels, set data.format=tab."
            )
        return "tab"
    if layout or separator:
        return "table"
    return _of_bare_names(source, lines)


def _separator(line: str) -> str:
    if re.match(rf'(?!")[^\t]+?{IMAGE_SUFFIX}("\s*\])? *\t', line):
        return "\t"
    # After a name with a strange suffix, an image's name in the label must not count.
    found = re.match(rf'(?!\S+\t){IMAGE_NAME}( *\t|, +"|[,;"]| )|"[^"]+{IMAGE_SUFFIX}(")', line)
    return found[1] or found[2] if found else ""


def _of_bare_names(source: Source, lines: list[str]) -> str | None:
    """No line has an image's suffix: either the names lack one, or the lines hold only labels."""
    is_numbered = not any(map(is_image, lines)) and numbered_folders(source)
    for found, separator in (("tab", "\t"), ("space", " ")):
        names = {line.split(separator)[0] for line in lines if separator in line}
        if count_nearby(source, list(names)) > len(lines) / 2:
            doubtful = is_numbered and all(name.isdecimal() for name in names)
            if doubtful and not any("<space>" in line for line in lines):
                raise InputError(
                    f"If each line of {source.place} begins with its image's number, set "
                    f"data.format={found}. If it is only the label, set data.format=numbered."
                )
            return found
    return "numbered" if is_numbered else None
