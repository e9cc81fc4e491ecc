"""Tells a source's format from its name and shape. Where that could go two ways, it asks."""

import posixpath
import re
from dataclasses import replace
from itertools import islice

from raytrain_ocr.data.formats.folders import MATCHING, looks_labelled, numbered_folders
from raytrain_ocr.data.formats.lists import IMAGE_NAME
from raytrain_ocr.data.formats.source import Source, files_below, is_image
from raytrain_ocr.data.formats.tables import find_layout
from raytrain_ocr.errors import InputError

_FOLDER_FORMATS = ("lmdb", "parquet", "pairs", "names")
_BY_SUFFIX = {".parquet": "parquet", ".mdb": "lmdb", ".csv": "table"}
_LABEL_FILE = re.compile(r"[^/]+\.(txt|tsv|csv|json|jsonl|ndjson|lst)", re.IGNORECASE)
_OTHER_TEXT = re.compile(r"readme|licen[cs]e|dataset_info|.*\.matching\.txt", re.IGNORECASE)


def detect(source: Source) -> Source:
    """With its format filled in and, for a folder with a label file, pointing at that file."""
    if not source.place.exists():
        raise InputError(f"{source.place} does not exist.")
    if source.place.is_folder() and source.format not in _FOLDER_FORMATS:
        return _in_folder(source)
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
        "names": not lists and looks_labelled(images),
    }
    if source.format is None and (found := next((k for k, v in shapes.items() if v), None)):
        return replace(source, format=found)
    if len(lists) == 1:
        return detect(replace(source, place=folder / lists[0]))
    if lists:
        raise InputError(f"{folder} has several label files ({', '.join(lists[:6])}). Give one.")
    raise InputError(
        f"{folder} holds no label file, LMDB, Parquet or .gt.txt files. If each image's name is "
        "its label, set data.format=names."
    )


def _of_file(source: Source) -> str:
    suffix = posixpath.splitext(source.place.name)[1].lower()
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if is_image(suffix) or suffix in (".xlsx", ".xls", ".ods", ".pkl", ".zip", ".gz", ".tar"):
        raise InputError(f"{source.place} is no label file. Unpack it, or save it as CSV.")
    if source.place.name.endswith(MATCHING):
        raise InputError(f"{source.place} holds line numbers. Give the formulas file beside it.")
    lines = [line[:5000] for _, line in islice(source.lines(), 20)]
    if not lines:
        raise InputError(f"{source.place} holds no samples.")
    if suffix in (".json", ".jsonl", ".ndjson") or lines[0].startswith('{"'):
        one_a_line = len(lines) > 1 and all(line.lstrip().startswith("{") for line in lines)
        by_name = suffix in (".jsonl", ".ndjson") and not lines[0].startswith("[")
        return "jsonl" if one_a_line or by_name else "json"
    return _of_lines(source, lines, suffix)


def _of_lines(source: Source, lines: list[str], suffix: str) -> str:
    """By what follows the first image's name, and by the header if there is one."""
    separators = (re.match(rf'{IMAGE_NAME}( *\t|, +"|[,;"]| )', line) for line in lines)
    separator = next((found[1] for found in separators if found), "")
    layout = find_layout(source, "\n".join(lines))
    if separator.startswith(", "):
        return "icdar"
    if separator == '"':
        return "table"
    if layout and layout.delimiter == "\t":
        # Two columns in the usual order are a list with a header row, and have no quoting.
        is_list = (layout.image, layout.named) == (0, 2) and layout.skipped_rows <= 1
        return "tab" if is_list and not (layout.skipped_rows and suffix == ".tsv") else "table"
    if separator == " ":
        return "space"
    if separator.endswith("\t") or (not layout and all("\t" in line for line in lines[:2])):
        if len(lines) > 2 and all(line.strip().count("\t") > 1 for line in lines):
            raise InputError(
                f"{source.place} has three columns or more. Give it a header row that names "
                "`image` and `text` or, if the tabs belong to the labels, set data.format=tab."
            )
        return "tab"
    if layout or separator:
        return "table"
    if not any(map(is_image, lines)) and numbered_folders(source):
        return "numbered"
    raise InputError(
        f"Cannot tell the format of {source.place}, which begins {lines[0][:60]!r}. Expected an "
        "image path, a tab and the label; for other layouts, set data.format."
    )
