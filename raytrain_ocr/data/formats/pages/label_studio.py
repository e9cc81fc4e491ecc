"""Reads Label Studio's annotations of pages, and of cropped lines."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any
from urllib.parse import unquote

from raytrain_ocr.data.formats.image_paths import first_spelling
from raytrain_ocr.data.formats.pages.lines import ILLEGIBLE_TAG, PageLine, from_pairs, to_points
from raytrain_ocr.data.formats.pages.studio_exports import Task, load_tasks
from raytrain_ocr.data.formats.source import Source, is_image, is_label_column
from raytrain_ocr.data.sample import Region, Sample, rectangle
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import S3

_BOX = ("x", "y", "width", "height")
_TAG_KEYS = ("labels", "rectanglelabels", "polygonlabels", "choices")
_UNPAIRED = (
    "cannot be matched with its text, as the counts differ. Export as JSON, which links them"
)


def detect_studio_format(source: Source) -> str:
    """Returns "label_studio" if any task has a box or a polygon, and else "label_studio_crops"."""
    for task in load_tasks(source):
        values = [result.get("value") for result in task.results or []]
        if any(map(_is_shape, values)) or _shape_lists(task):
            return "label_studio"
    return "label_studio_crops"


def parse_pages(source: Source) -> Iterator[tuple[str, list[PageLine]]]:
    """Reads tasks whose images are pages, with a box or a polygon around each line."""
    return _read(source, _page_lines)


def read_crops(source: Source) -> Iterator[Sample]:
    """Reads tasks whose images are single lines."""
    for name, (line,) in _read(source, _crop_line):
        sample = Sample(name, line.text, line.number, fault=line.fault)
        if line.illegible or not line.text.strip():
            sample = replace(sample, left_out="illegible" if line.illegible else "untranscribed")
        yield sample


def _read(
    source: Source, lines_of: Callable[[Task, str], list[PageLine]]
) -> Iterator[tuple[str, list[PageLine]]]:
    tasks = load_tasks(source)
    keys = _image_keys(source, tasks)
    text_key = _text_key(source, tasks, keys)
    images = [image for task in tasks for image in _by_image(source, task, keys)]
    names = _image_names(source, [url for url, _ in images])
    for name, (_, task) in zip(names, images, strict=True):
        try:
            yield name, lines_of(task, text_key)
        except ValueError as error:
            raise InputError(f"{source.place}, {task.where}: {error}.") from None


def _image_keys(source: Source, tasks: list[Task]) -> dict[str | None, str]:
    """Maps each image of the labelling interface, by its `to_name`, to its field in the tasks.

    An export does not say which field an image shows, unless they have the same name.
    """
    values = [
        (k, url) for task in tasks for k, value in task.fields.items() for url in _urls(value)
    ]
    images = [(key, url) for key, url in values if is_image(_spellings(url)[0])]
    # Beside a URL, a bare file name is only a note.
    fields = [key for key, url in images if "/" in url] or [key for key, _ in images]
    fields = list(dict.fromkeys(fields or (key for key, _ in values if key in ("image", "ocr"))))
    shown = {_shown_in(result) for task in tasks for result in _annotated(task)} - {None}
    if len(shown) > 1 and shown <= {*fields}:
        return {name: name for name in fields if name in shown}
    if len(shown) > 1 and len(fields) > 1:
        raise InputError(
            f"{source.place} annotates the images {sorted(map(str, shown))}, but does not say "
            f"which of the fields {fields} each one shows. Name each field like its image."
        )
    if source.columns:
        return {None: source.columns[0]}
    if len(fields := [key for key in fields if key in shown] or fields) != 1 and tasks:
        raise InputError(
            f"{source.place}: cannot tell the image among {(fields or [*tasks[0].fields])[:12]}. "
            "Name it with 'data.columns=[IMAGE, LABEL]'."
        )
    return {None: "".join(fields)}


def _by_image(
    source: Source, task: Task, keys: dict[str | None, str]
) -> Iterator[tuple[str, Task]]:
    """Yields the URL of each image of a task, with a task that has only that image's results."""
    where = f"{source.place}, {task.where}"
    if not all(urls := [_urls(task.fields.get(key)) for key in keys.values()]):
        raise InputError(
            f"{where}: it has no image in {[*keys.values()]}, but the fields {[*task.fields][:12]}."
        )
    if task.results is None:
        if len(urls[0]) > 1:
            raise InputError(
                f"{where}: it has several images, and only the full JSON export says which one a "
                "text belongs to. Export as JSON."
            )
        yield urls[0][0], task
        return
    results: dict[tuple[str | None, str], list[dict[str, Any]]] = {
        (name, str(index)): []
        for name, own in zip(keys, urls, strict=True)
        for index in range(len(own))
    }
    # A region's text may lack the index that its box has.
    indices = {str(r["id"]): r["item_index"] for r in task.results if {"id", "item_index"} <= {*r}}
    for result in _annotated(task):
        name = None if None in keys else _shown_in(result)
        index = result.get("item_index", indices.get(str(result.get("id"))))
        is_only = index is None and (name, "1") not in results
        if (place := (name, "0" if is_only else str(index).removesuffix(".0"))) not in results:
            raise InputError(f"{where}: the result {result.get('id')!r} is on none of its images.")
        results[place].append(result)
    for url, own in zip(chain(*urls), results.values(), strict=True):
        yield url, task._replace(results=own)


def _annotated(task: Task) -> list[dict[str, Any]]:
    """Returns the results that are about a line: all but relations and tags of several images."""
    results = [r for r in task.results or [] if isinstance(r.get("value"), dict)]
    is_one = all(len(_urls(value)) < 2 for value in task.fields.values())
    return [
        result
        for result in results
        if is_one
        or "item_index" in result
        or "text" in result["value"]
        or _is_shape(result["value"])
    ]


def _shown_in(result: dict[str, Any]) -> str | None:
    return str(result["to_name"]) if result.get("to_name") else None


def _urls(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return values if all(isinstance(url, str) for url in values) else []


def _image_names(source: Source, urls: list[str]) -> list[str]:
    """Returns the paths of the images. One spelling holds for all, as in `locate_images`."""
    spellings = list(map(_spellings, urls))
    best = first_spelling(source, spellings)
    # Two uploads may have had the same name, and a file of that name is only one of them.
    uses = Counter(name for _, name in {(names[0], names[best]) for names in spellings})
    return [names[best if uses[names[best]] == 1 else 0] for names in spellings]


def _spellings(url: str) -> list[str]:
    """Returns the paths at which the image of this URL may be, the most exact first."""
    path = re.sub(r"^https?://[^/]*", "", url.strip())  # Nothing is ever downloaded.
    if served := re.match(r"/data/local-files/?\?d=([^&]*)|/data/(upload/[^?]*)", path):
        path = unquote(served[1] or served[2] or "")
    elif path != url.strip():
        path = unquote(path.partition("?")[0]).lstrip("/")
    if path.startswith(S3):
        return [path] * 5
    name = posixpath.basename(path)
    # An upload's name gains a prefix, and underscores in place of spaces.
    original = re.sub(r"^[0-9a-f]{8}-", "", name)
    return [path, path.partition("/")[2] or path, name, original, original.replace("_", " ")]


def _page_lines(task: Task, text_key: str) -> list[PageLine]:
    if task.results is None:
        return _flat_lines(task, text_key)
    # The box, the tags and the text of a region are separate results with one id.
    regions: dict[str, dict[str, Any]] = {}
    for index, result in enumerate(task.results, start=1):
        if isinstance(value := result.get("value"), dict):
            region = regions.setdefault(str(result.get("id") or index), {})
            texts = _texts(region.get("text")) + _texts(value.get("text"))
            region |= value | {"text": texts}
    return [_line(key, region, task) for key, region in regions.items() if _is_shape(region)]


def _flat_lines(task: Task, text_key: str) -> list[PageLine]:
    """Pairs shapes with texts by their order, because a flat export has no ids for regions."""
    listed = task.fields.get(text_key)
    texts = listed if isinstance(listed, list) else [listed] if listed else []
    lists = _shape_lists(task)
    distinct: dict[str, dict[str, Any]] = {}
    # The longest list comes first, because it has the order of the texts if any list does.
    for shape in (shape for shapes in sorted(lists, key=len, reverse=True) for shape in shapes):
        place = str([shape.get(key) for key in (*_BOX, "points")])
        distinct.setdefault(place, {}).update(shape)
    shapes = list(distinct.values()) or [{}] * len(texts)  # A text without a box is reported too.
    is_paired = len(texts) == len(shapes) and any(len(own) == len(texts) for own in lists)
    if is_paired:
        shapes = [shape | {"text": text} for shape, text in zip(shapes, texts, strict=True)]
    lines = [_line(str(index), shape, task) for index, shape in enumerate(shapes, start=1)]
    return lines if is_paired or not texts else [line._replace(fault=_UNPAIRED) for line in lines]


def _crop_line(task: Task, text_key: str) -> list[PageLine]:
    if task.results is None:
        return [_line("", {"text": task.fields.get(text_key)}, task)]
    values = [r["value"] for r in task.results if isinstance(r.get("value"), dict)]
    tags = [value.get("choices") for value in values]
    texts = [text for value in values for text in _texts(value.get("text"))]
    return [_line("", {"text": texts, "choices": tags}, task)]


def _text_key(source: Source, tasks: list[Task], image_keys: dict[str | None, str]) -> str:
    """Returns the field of a flat export that has the texts. Each project names it freely."""
    candidates = {
        key: None
        for task in tasks
        for key, value in (task.fields.items() if task.results is None else ())
        if key not in image_keys.values()
        and not (isinstance(value, list) and all(map(_is_shape, value)))
    }
    wanted = source.columns[1] if source.columns else "transcription"
    if wanted in candidates or not candidates:
        return wanted
    keys = list(filter(is_label_column, candidates)) or list(candidates)
    if len(keys) > 1 or source.columns:
        raise InputError(
            f"{source.place}: cannot tell the text among {list(candidates)[:12]}. Name it with "
            "'data.columns=[IMAGE, LABEL]'."
        )
    return keys[0]


def _line(name: str, value: dict[str, Any], task: Task) -> PageLine:
    texts = list(dict.fromkeys(filter(str.strip, _texts(value.get("text")))))
    fault = "has several transcriptions. Keep one" if len(texts) > 1 else None
    illegible = bool(ILLEGIBLE_TAG.search(str([value.get(key) for key in _TAG_KEYS])))
    return PageLine(name, texts[0] if texts else "", _region(value), task.line, illegible, fault)


def _region(value: dict[str, Any]) -> Region:
    if not _is_shape(value):
        return Region(())
    if "points" in value:
        return Region(from_pairs(value["points"]), in_percent=True)
    numbers = [*(value[key] for key in _BOX), value.get("rotation") or 0, 0]
    (x, y), (width, height), (rotation, _) = to_points(numbers)
    outline = rectangle(x, y, x + width, y + height)
    return Region(outline, ordered=True, in_percent=True, rotation=rotation)


def _texts(value: Any) -> list[str]:
    value = value.get("text") if isinstance(value, dict) else value
    texts = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"expected text, but found {str(value)[:60]}")
    return texts


def _shape_lists(task: Task) -> list[list[dict[str, Any]]]:
    fields = task.fields.values() if task.results is None else ()
    lists = (value for value in fields if isinstance(value, list))
    return [shapes for value in lists if (shapes := list(filter(_is_shape, value)))]


def _is_shape(value: Any) -> bool:
    return isinstance(value, dict) and ("points" in value or value.keys() >= {*_BOX})
