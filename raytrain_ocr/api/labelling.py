"""The command `label`, on this machine or on a cluster."""

import logging
import os

from raytrain_ocr.config.loading import Overrides
from raytrain_ocr.data.memory import Data, as_place
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.bulk.part_folder import PartFolder
from raytrain_ocr.inference.bulk.part_predictor import PortableModel
from raytrain_ocr.inference.opening import open_engine
from raytrain_ocr.labelling.label_table import LAYOUT
from raytrain_ocr.labelling.labeller import PARTS, Labelled, label_images, review_parts
from raytrain_ocr.labelling.review import MAX_REVIEWED
from raytrain_ocr.orchestration.bulk import BulkJob

log = logging.getLogger(__name__)


def label(
    model: str | os.PathLike[str],
    images: Data,
    out: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    pick: int | None = None,
    cluster: str | None = None,
) -> Labelled:
    """Labels images with a model, and writes a page on which to check and correct the labels.

    Args:
        model: Any model that `Reader` opens.
        images: A folder of images, a list of them, annotated pages, or images in memory.
        out: The folder to create.
        overrides: As for `Reader`.
        pick: Labels only so many lines, the most useful ones. It is at most 5,000.
        cluster: A Ray cluster, as for `predict`. The labels are Parquet then, and the same call
            resumes an unfinished folder.

    Returns:
        The counts, and the paths of the labels and of the page.
    """
    if pick is not None and not 1 <= pick <= MAX_REVIEWED:
        raise InputError(f"--pick takes from 1 to {MAX_REVIEWED:,} lines, and not {pick:,}.")
    folder = Location.of(out)
    if not cluster:
        engine = open_engine(model, overrides)
        with as_place(images, engine.config.data, "images", labelled=False) as place:
            return label_images(engine, place, folder, pick)

    portable, engine = PortableModel.open(os.fspath(model), overrides)
    job = BulkJob(portable, engine, LAYOUT, PartFolder(folder, folder / PARTS), cluster)
    with (
        as_place(images, engine.config.data, "images", labelled=False) as place,
        job.run([place]) as tally,
    ):
        if tally.warnings:
            log.warning(f"Images that do not look like the model's lines: {tally.warnings:,}.")
        return review_parts(engine, job.folder, str(Location.of(place)), pick, tally.errors)
