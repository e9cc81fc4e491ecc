"""Streams the results of `predict`, and prints them as they come."""

import json
import logging
from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TextIO

from raytrain_ocr.cli.output import Output
from raytrain_ocr.errors import InputError
from raytrain_ocr.files import spreadsheets

if TYPE_CHECKING:
    from raytrain_ocr.inference.prediction import ImageResult
    from raytrain_ocr.inference.reader import ProgressCallback, Reader

log = logging.getLogger(__name__)

COLUMNS = ("image", "text", "confidence")
LOCATED_COLUMNS = (*COLUMNS, "level", "left", "top", "right", "bottom")


def stream(
    reader: "Reader", paths: list[str], characters: bool, watch: "ProgressCallback"
) -> Generator["ImageResult"]:
    from raytrain_ocr.inference.fetching import Lines, cut_pages

    lines = Lines.of(paths, reader.config.data)
    total = lines.total
    return reader.stream(cut_pages(lines), lambda done, _: watch(done, total), characters)


def print_results(
    results: Iterable["ImageResult"], out: Output, model: str, as_csv: bool, characters: bool
) -> None:
    """Prints every result, and then raises InputError if any image was unreadable."""
    results = checked(results, model)
    if out.as_json:
        _print_json(results, model, out.stdout)
        return
    rows = (row for result in results for row in _rows(result))
    if as_csv:
        _print_csv(rows, LOCATED_COLUMNS if characters else COLUMNS, out.stdout)
        return
    for image, text, confidence, *place in rows:
        cells = (image, text, f"{confidence:.3f}", *("" if n is None else n for n in place))
        out.stdout.write("\t".join(map(str, cells)) + "\n")
        out.stdout.flush()


class UnreadableImages(InputError):
    """It is raised after the last result, so the output is complete."""


def checked(results: Iterable["ImageResult"], model: str) -> Iterator["ImageResult"]:
    """Yields the results. Then it logs their number, and names the unreadable images."""
    from raytrain_ocr.inference.reader import Messages

    errors, total = Messages(), 0
    for result in results:
        errors.add(result.error)
        total += 1
        yield result
    if total > errors.count:
        log.info(f"Read {total - errors.count:,} of {total:,} images with {model}.")
    if errors.count:
        raise UnreadableImages(str(errors))


def _print_json(results: Iterable["ImageResult"], model: str, file: TextIO) -> None:
    """Prints one object, on one line, piece by piece. If interrupted, it stays unclosed."""
    opening = f'{{"checkpoint": {json.dumps(model, ensure_ascii=False)}, "predictions": ['
    try:
        for number, result in enumerate(results):
            record = json.dumps(result.record(), ensure_ascii=False)
            file.write(f"{', ' if number else opening}{record}")
            file.flush()
    except UnreadableImages:
        print("]}", file=file, flush=True)
        raise
    print("]}", file=file, flush=True)


def _print_csv(rows: Iterable[tuple[Any, ...]], columns: tuple[str, ...], file: TextIO) -> None:
    """The rows wait until the end, because any of them may need a byte-order mark at the start."""
    cells = []
    try:
        for image, text, confidence, *place in rows:
            cells.append((image, text, round(confidence, 4), *place))
    finally:
        print(spreadsheets.as_csv(columns, cells), file=file, flush=True)


def _rows(result: "ImageResult") -> Iterator[tuple[Any, ...]]:
    """Yields the row of the line, and those of its words and characters if it has them."""
    if result.error:
        return
    line = result.image, result.text, result.confidence
    if result.box is None:
        yield line
        return
    yield *line, "line", *result.box
    for level, pieces in (("word", result.words), ("character", result.characters)):
        for text, confidence, box in pieces or ():
            yield result.image, text, confidence, level, *(box or (None,) * 4)
