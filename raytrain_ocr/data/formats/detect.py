"""Detects a source's format from its name and content.

If two formats are possible, it raises an error that asks the user to choose, and does not guess.
"""

import posixpath
import re
from dataclasses import replace

from raytrain_ocr.data.formats import containers, folders, foreign, iam, json_records, tables
from raytrain_ocr.data.formats.folder_files import files_below
from raytrain_ocr.data.formats.image_paths import count_nearby
from raytrain_ocr.data.formats.lists import IMAGE_NAME, looks_like_pylaia
from raytrain_ocr.data.formats.names import no_labels_error
from raytrain_ocr.data.formats.pages import boxes, labelme, ppocrlabel, studio_exports, xml_files
from raytrain_ocr.data.formats.pages.box_columns import KNOWN_COLUMNS, box_names
from raytrain_ocr.data.formats.pages.box_table import has_box_columns, reject_boxes
from raytrain_ocr.data.formats.pages.label_studio import detect_studio_format
from raytrain_ocr.data.formats.pages.reading import PAGE_FILE_FORMATS, PAGE_FORMATS
from raytrain_ocr.data.formats.predictions import has_confidences, looks_like_predictions
from raytrain_ocr.data.formats.source import IMAGE_SUFFIX, Source, is_image
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

_FOLDER_ONLY_FORMATS = ("pairs", "names", "id_text")
_CONTAINER_FORMATS = ("lmdb", "parquet", "predicted_parquet")
_FOLDER_FORMATS = (*_CONTAINER_FORMATS, *PAGE_FILE_FORMATS, *_FOLDER_ONLY_FORMATS)
_SAMPLED_FILES = 10
_BY_SUFFIX = {".parquet": "parquet", ".mdb": "lmdb"}
_LABEL_FILE = re.compile(r"[^/]+\.(txt|tsv|csv|json|jsonl|ndjson|lst)", re.IGNORECASE)
_JSON_START = re.compile(r'(\[\s*)?\{\s*"')
_BOX_THEN_TEXT = re.compile(r"\S+[ \t](?=.*\d\d)(\d++[ ,]){4,}+.*[^\W\d]")
_BESIDE_PPOCRLABEL = {"Label.txt", "fileState.txt", "rec_gt.txt"}
_OTHER_TEXT = re.compile(r"readme|licen[cs]e|dataset_info|.*\.matching\.txt", re.IGNORECASE)


def detect(source: Source) -> Source:
    """Returns the source with its format set. A folder with one label file becomes that file."""
    if source.place.is_folder() and source.format not in _FOLDER_FORMATS:
        return _detect_folder(source)
    if not source.place.is_folder() and source.format in _FOLDER_ONLY_FORMATS:
        raise InputError(
            f"data.format={source.format} is for folders, but {source.place} is a file."
        )
    return source if source.format else _refined(replace(source, format=_detect_file(source)))


def _refined(source: Source) -> Source:
    """Looks at the columns of a detected format, which may declare boxes or `predict`'s table."""
    if source.format in ("table", "unquoted") and has_box_columns(source):
        return replace(source, format="box_table")
    if source.format == "parquet":
        if containers.is_predicted(schema := containers.parquet_schema(source)):
            return replace(source, format="predicted_parquet")
        reject_boxes(source, schema.names, "parquet")
    if source.format in ("json", "jsonl"):
        keys = re.findall(r'"(\w+)"\s*:', source.head())
        if box_names(list(dict.fromkeys(keys))):  # Only then is the whole file parsed.
            reject_boxes(source, json_records.first_keys(source), source.format)
    return source


def holds_pages(source: Source) -> bool:
    """Returns whether a folder or file is detected as annotated pages. It opens no image."""
    try:
        return detect(source).format in PAGE_FORMATS
    except InputError:
        return False


def _detect_folder(source: Source) -> Source:
    folder, files = source.place, files_below(source.place)
    images = list(filter(is_image, files))
    lists = list(filter(_is_list, files))
    if source.format is None and (found := _detect_whole_folder(source, files, images, lists)):
        return _refined(replace(source, format=found))
    if "Label.txt" in lists and _BESIDE_PPOCRLABEL.issuperset(lists):
        pages = source.at(folder / "Label.txt")
        if (source.format or _detect_file(pages)) == "ppocrlabel":
            return replace(pages, format="ppocrlabel")
    refusals: dict[str, InputError] = {}
    for name in lists[:_SAMPLED_FILES]:
        try:
            listed = detect(source.at(folder / name))
            if len(lists) == 1:
                return listed
            if listed.format == "json":  # Any JSON is detected as that.
                next(json_records.read_json(listed), None)
        except InputError as error:
            refusals[name] = error
    if len(refusals) < len(lists[:_SAMPLED_FILES]):
        names = ", ".join([name for name in lists if name not in refusals][:6])
        raise InputError(f"{folder} has several label files. Give one, such as {names}.")
    raise _unknown_folder_error(source, files, images, [*refusals.values()])


def _unknown_folder_error(
    source: Source, files: list[str], images: list[str], refusals: list[InputError]
) -> InputError:
    """Returns the error that says most, given why each of the folder's label files is refused."""
    if named := [error for error in refusals if isinstance(error, foreign.ForeignFormat)]:
        return named[0]
    beside = foreign.sidecar_error(source.place, files, images)
    if refusals and not beside:
        return refusals[0]
    if markup := xml_files.foreign_markup(_with_suffix(source, files, *xml_files.SUFFIXES)):
        return InputError(markup)
    below = [name for name in files if "/" in name and _is_list(posixpath.basename(name))]
    if below and not beside:
        advice = f"Give one, such as {', '.join(below[:6])}."
        return InputError(f"{source.place} has label files in subfolders. {advice}")
    return beside or no_labels_error(source, images)


def _is_list(name: str) -> bool:
    return bool(_LABEL_FILE.fullmatch(name)) and not _OTHER_TEXT.match(name)


def _detect_whole_folder(
    source: Source, files: list[str], images: list[str], lists: list[str]
) -> str | None:
    """Returns the format of a folder whose labels are spread over its files, or None."""
    for kind, ending in (("lmdb", "data.mdb"), ("parquet", ".parquet"), ("pairs", ".gt.txt")):
        if any(name.endswith(ending) for name in files):
            return kind
    texts = {name.removesuffix(".txt") for name in files if name.endswith(".txt")}
    paired = sum(posixpath.splitext(name)[0] in texts for name in images)
    paired = paired if paired > len(images) / 2 else 0
    found = _detect_page_files(source, files, lists, paired) or ("pairs" if paired else None)
    if found in ("boxes", "pairs"):
        suffixes = boxes.BOX_SUFFIXES if found == "boxes" else (".txt",)
        some = _with_suffix(source, files, *suffixes)[:_SAMPLED_FILES]
        names = [foreign.foreign_text(source.at(file).head()) for file in some]
        if (name := max(names, key=names.count)) and names.count(name) > len(names) / 2:
            raise foreign.foreign_error(source.place, name)
    return found


def _with_suffix(source: Source, files: list[str], *suffixes: str) -> list[Location]:
    return [source.place / name for name in files if name.lower().endswith(suffixes)]


def _detect_page_files(
    source: Source, files: list[str], lists: list[str], paired: int
) -> str | None:
    """Returns the format of a folder that has an annotation file for each page, or None."""
    markup, json = (_with_suffix(source, files, *own) for own in (xml_files.SUFFIXES, [".json"]))
    # A page's text may lie beside it. More texts than pages belong to crops.
    found = xml_files.detect_xml_format(markup) if paired <= len(markup) else None
    if not found and paired <= len(json) and labelme.looks_like_labelme(json):
        found, lists = "labelme", [name for name in lists if not name.lower().endswith(".json")]
    box_files = [] if found else _with_suffix(source, files, *boxes.BOX_SUFFIXES)
    count = boxes.count_boxes(source, box_files)
    if count == 1 and paired:
        raise InputError(
            f"Each text file in {source.place} has one row, which looks like a box. If it is one, "
            "set data.format=boxes. If it is the label of the whole image, set data.format=pairs."
        )
    found = "boxes" if count else found
    # A list of crops was made from the pages beside it, and may have been corrected since.
    rows = source.at(source.place / lists[0]).top_lines() if found and len(lists) == 1 else []
    return None if any(map(_separator, rows)) else found


def _detect_file(source: Source) -> str:
    """Returns a file's format, judged by its suffix and its first lines. The first match wins."""
    suffix = posixpath.splitext(source.place.name)[1].lower()
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if is_image(suffix) or suffix in (".xlsx", ".xls", ".ods", ".pkl", ".zip", ".gz", ".tar"):
        raise InputError(f"{source.place} is no label file. Unpack it, or save it as CSV.")
    if source.place.name.endswith(folders.MATCHING):
        raise InputError(f"{source.place} holds line numbers. Give the formulas file beside it.")
    if suffix in xml_files.SUFFIXES:
        if found := xml_files.detect_xml_format([source.place]):
            return found
        raise InputError(
            xml_files.foreign_markup([source.place]) or f"{source.place} is HTML, but not hOCR."
        )
    if studio_exports.looks_like_export(source):
        return detect_studio_format(source)
    if suffix == ".json" and labelme.looks_like_labelme([source.place]):
        return "labelme"
    if name := foreign.foreign_text(source.head()):
        raise foreign.foreign_error(source.place, name)
    boxes.reject_unknown_header(source)
    if boxes.count_boxes(source, [source.place]):
        return "boxes"
    lines = source.top_lines()
    if not lines:
        raise InputError(f"{source.place} holds no samples.")
    if all(map(is_image, lines)) and count_nearby(source, lines) > len(lines) / 2:
        raise InputError(
            f"{source.place} lists images, but no labels. Add a tab and the label to each line."
        )
    if ppocrlabel.looks_like_ppocrlabel(lines):
        return "ppocrlabel"
    if iam.looks_like_iam(source):
        return "iam"
    if looks_like_predictions(lines):
        layout = tables.find_table_layout(source, "\n".join(lines))
        if layout and layout.header:
            return "table"
        tables.reject_if_quoted(
            source, "predictions", "add a header row: image, text and confidence"
        )
        return "predictions"
    if suffix == ".csv":
        return tables.detect_table_format(source)
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match("".join(lines[:3])):
        one_per_line = len(lines) > 1 and all(line.lstrip().startswith("{") for line in lines)
        by_name = suffix in (".jsonl", ".ndjson") and not lines[0].startswith("[")
        return "jsonl" if one_per_line or by_name else "json"
    found = _detect_lines(source, lines, suffix)
    if found in ("tab", "space", None) and looks_like_pylaia(source, lines):
        return "pylaia"
    if found is None:
        raise InputError(
            f"Cannot tell the format of {source.place}, which begins {lines[0][:60]!r}. Expected "
            "an image path, a tab and the label; for other layouts, set data.format."
        )
    if found in ("tab", "space") and all(map(_BOX_THEN_TEXT.match, lines)):
        raise InputError(
            f"Each label of {source.place} begins with numbers, as in {lines[0][:60]!r}. If they "
            f"are a box, save a CSV file whose header names image, text, and {KNOWN_COLUMNS}. If "
            f"they belong to the labels, set data.format={found}."
        )
    if found == "tab" and has_confidences(source):  # Only its first rows have been checked.
        return "predictions"
    if found == "tab":
        tables.reject_if_quoted(source, "tab", "set data.format=table")
    return tables.detect_table_format(source) if found == "table" else found


def _detect_lines(source: Source, lines: list[str], suffix: str) -> str | None:
    """Returns a text file's format, judged by its header and by what follows an image's name."""
    separator = next(filter(None, map(_separator, lines)), "")
    layout = tables.find_table_layout(source, "\n".join(lines))
    # `word_1, "label"`, whose name has no suffix.
    if not separator and not layout and all(re.match(r'[^\t]+, ".*"$', line) for line in lines):
        return "icdar"
    # `a.png, "label"`
    if separator.startswith(", "):
        return "icdar"
    # `"a.png","label"`, as a spreadsheet quotes it.
    if separator == '"' or all(re.match(r'"[^"]*"\t', line) for line in lines):
        return "table"
    if layout and layout.delimiter == "\t":
        # `a.png<TAB>label`, under one header row at most, is a list and has no quoting. Other tab
        # layouts, with more columns or the label first, are tables.
        image_then_label = layout.image == 0 and layout.named == 2
        is_list = image_then_label and layout.skipped_rows <= 1
        return "tab" if is_list and not (layout.skipped_rows and suffix == ".tsv") else "table"
    # `a.png label`
    if separator == " ":
        return "space"
    # `a.png<TAB>label`, where no table layout was found.
    if separator.endswith("\t") or (not layout and all("\t" in line for line in lines[:2])):
        rows = [line for line in lines if "\t" in line]
        is_wide = len(rows) > 2 and all(row.count("\t") > 1 for row in rows)
        if is_wide and any(row.strip().count("\t") > 1 for row in rows):
            raise InputError(
                f"{source.place} has three columns or more. Give it a header row that names "
                "`image` and `text` or, if the tabs belong to the labels, set data.format=tab."
            )
        return "tab"
    # `a.png,label` or `a.png;label`
    if layout or separator:
        return "table"
    return _detect_without_suffixes(source, lines)


def _separator(line: str) -> str:
    """Returns the characters that follow the image's name in a line, or an empty string."""
    if re.match(rf'(?!")[^\t]+?{IMAGE_SUFFIX}("\s*\])? *\t', line):
        return "\t"
    # If the first name has an unusual suffix, an image's name inside the label must not match.
    found = re.match(rf'(?!\S+\t){IMAGE_NAME}( *\t|, +"|[,;"]| )|"[^"]+{IMAGE_SUFFIX}(")', line)
    return found[1] or found[2] if found else ""


def _detect_without_suffixes(source: Source, lines: list[str]) -> str | None:
    """Returns the format of a file in which no line has an image suffix.

    Either the images' names lack their suffixes, or the lines hold only labels.
    """
    is_numbered = not any(map(is_image, lines)) and folders.numbered_folders(source)
    for found, separator in (("tab", "\t"), ("space", " ")):
        names = {line.split(separator)[0] for line in lines if separator in line}
        if count_nearby(source, list(names)) > len(lines) / 2:
            ambiguous = is_numbered and all(name.isdecimal() for name in names)
            if ambiguous and not any("<space>" in line for line in lines):
                raise InputError(
                    f"If each line of {source.place} begins with its image's number, set "
                    f"data.format={found}. If it is only the label, set data.format=numbered."
                )
            return found
    return "numbered" if is_numbered else None
