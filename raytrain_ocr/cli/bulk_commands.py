"""`predict --out` and `label --cluster`, which write Parquet and can be resumed."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from raytrain_ocr.cli.output import Output
from raytrain_ocr.cli.prediction_output import progress
from raytrain_ocr.errors import InputError

if TYPE_CHECKING:
    from raytrain_ocr.inference.reader import Reader
    from raytrain_ocr.labelling.prelabel import Prelabelled

log = logging.getLogger(__name__)


def predict(
    checkpoint: str,
    overrides: Iterable[str],
    images: list[str],
    folder: str,
    characters: bool,
    cluster: str | None,
    out: Output,
) -> None:
    """Prints a summary, and then raises InputError if any image was unreadable."""
    from raytrain_ocr.files.location import Location
    from raytrain_ocr.inference.bulk.part_folder import PartFolder
    from raytrain_ocr.inference.bulk.part_predictor import PortableModel, prediction_layout
    from raytrain_ocr.orchestration.bulk import BulkJob

    model, reader = PortableModel.open(checkpoint, overrides)
    reader.read_each([], characters=characters)  # It refuses a model that gives no characters.
    place = Location.of(folder)
    job = BulkJob(model, reader, prediction_layout(characters), PartFolder(place, place), cluster)
    with progress() as watch, job.run(images, watch) as tally:
        result = {
            "checkpoint": reader.checkpoint,
            "out": str(place),
            "images": tally.images,
            "resumed": tally.resumed,
            "unreadable": tally.errors.count,
            "warnings": tally.warnings,
        }
    read = tally.images - tally.errors.count
    summary = [f"Read {read:,} of {tally.images:,} images with {reader.checkpoint}."]
    summary += [f"Rows that have a warning: {tally.warnings:,}."] * bool(tally.warnings)
    out.result(result, [*summary, f"The results, as Parquet:  {place}"])
    if tally.errors.count:
        raise InputError(str(tally.errors))


def label(
    checkpoint: str,
    overrides: Iterable[str],
    images: str,
    folder: str,
    count: int | None,
    cluster: str,
) -> tuple["Reader", "Prelabelled"]:
    from raytrain_ocr.files.location import Location
    from raytrain_ocr.inference.bulk.part_folder import PartFolder
    from raytrain_ocr.inference.bulk.part_predictor import PortableModel
    from raytrain_ocr.labelling.label_parts import LAYOUT, PARTS, review_parts
    from raytrain_ocr.labelling.prelabel import PAGE, Prelabelled
    from raytrain_ocr.orchestration.bulk import BulkJob

    model, reader = PortableModel.open(checkpoint, overrides)
    place = Location.of(folder)
    job = BulkJob(model, reader, LAYOUT, PartFolder(place, place / PARTS), cluster)
    with progress() as watch, job.run([images], watch) as tally:
        if unreadable := tally.errors.count:
            log.warning(f"{tally.errors}\nUnreadable images are left out: {unreadable:,}.")
        if tally.warnings:
            log.warning(f"Images that do not look like the model's lines: {tally.warnings:,}.")
        shown = review_parts(reader, job.folder, str(Location.of(images)), count)
    counts = tally.images, unreadable, tally.images - unreadable, shown
    return reader, Prelabelled(*counts, str(place / PARTS), str(place / PAGE))
