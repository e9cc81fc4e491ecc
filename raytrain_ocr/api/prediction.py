"""The commands `eval` and `predict`."""

import logging
import os
import re
import reprlib
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from raytrain_ocr.api.keys import keys_in
from raytrain_ocr.api.result_rows import as_csv
from raytrain_ocr.config.loading import Overrides, as_strings
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location, Place
from raytrain_ocr.inference.pipeline import Pipeline
from raytrain_ocr.inference.prediction import MAX_ERROR, ImageResult, Messages
from raytrain_ocr.reader import Reader

if TYPE_CHECKING:
    from raytrain_ocr.data.memory import Data
    from raytrain_ocr.evaluation.evaluate import Scores

log = logging.getLogger(__name__)


def evaluate(
    model: Place,
    data: "Data",
    overrides: Overrides = (),
    *,
    protocol: str = "strict",
    max_error: float = MAX_ERROR,
    report: Place | None = None,
    results: Place | None = None,
    record: bool = True,
    tracking_uri: str | None = None,
    on_result: "Callable[[Scores], None] | None" = None,
) -> "Scores":
    """Scores a model with confidence intervals, and records the scores on the run that trained it.

    Args:
        model: Any model that `Reader` opens.
        data: Labelled data: a place in any format that training accepts, or rows in memory.
        overrides: As for `Reader`.
        protocol: As for `Reader.evaluate`, and so are `max_error`, `report` and `results`.
        record: Whether MLflow gets the scores. `record_scores` says which models have a run.
        tracking_uri: The run's `tracking.uri` with its password, if it has one.
        on_result: Is called with the scores before MLflow has them, which takes seconds.

    Returns:
        The scores of `Reader.evaluate`, with the `checkpoint` and the files that were written.
    """
    reader = Reader(model, overrides)
    scores = reader.evaluate(data, protocol, True, report, results=results, max_error=max_error)
    scores["checkpoint"] = reader.checkpoint
    if report:
        scores["report"] = os.fspath(report)
    if results:
        scores["results"] = os.fspath(results)
    if on_result:
        on_result(scores)
    if record and reader.engine.stored_config:
        # This import is late because it loads MLflow.
        from raytrain_ocr.orchestration.tracking.evaluations import record_scores

        record_scores(reader, data, scores, tracking_uri)
    return scores


@dataclass(frozen=True)
class Predicted:
    """What `predict` returns.

    Attributes:
        checkpoint: The checkpoint or the file that was opened.
        images: The number of images.
        unreadable: How many of them could not be read.
        warnings: How many of them do not look like the model's lines.
        errors: A message that names the first unreadable images.
        predictions: The result of each image, in order. It is empty with `out` or `on_result`.
        out: The folder of Parquet files, if there is one.
        resumed: How many images that folder held already.
    """

    checkpoint: str
    images: int
    unreadable: int
    warnings: int
    errors: str
    predictions: list[ImageResult] = field(default_factory=list)
    out: str | None = None
    resumed: int = 0

    def __repr__(self) -> str:
        texts = reprlib.repr([each.text for each in self.predictions])
        counts = f"images={self.images}, unreadable={self.unreadable}, warnings={self.warnings}"
        return f"Predicted({counts}, {f'out={self.out!r}' if self.out else f'texts={texts}'})"

    def as_csv(self) -> str:
        """Returns the readable images as CSV that is safe to open in a spreadsheet."""
        return as_csv(self.predictions)


def predict(
    model: Place,
    images: "Data",
    overrides: Overrides = (),
    *,
    characters: bool = False,
    alto: Place | None = None,
    page_xml: Place | None = None,
    out: Place | None = None,
    cluster: str | None = None,
    on_result: Callable[[str, ImageResult], None] | None = None,
) -> Predicted:
    """Recognises the text in images. An unreadable image gets an `error`, and the rest go on.

    Args:
        model: Any model that `Reader` opens.
        images: One place or a list of them: images, folders, lists or annotated pages. Or images
            in memory, as a sequence or a table.
        overrides: As for `Reader`, such as `model.beam=4` or `data.lexicon=words.txt`.
        characters: Whether each word and character gets a confidence and a box.
        alto: A new folder, which gets the annotated pages as ALTO, with their text.
        page_xml: The same, as PAGE XML.
        out: A folder that gets the results as Parquet. The same call resumes an unfinished one.
        cluster: Spreads the work for `out` over Ray: `HOST:PORT`, `auto` for the running cluster,
            or `local` for all GPUs of this machine. The default is RAY_ADDRESS, if that is set.
        on_result: Is called with the checkpoint and each result as it comes. The results are not
            kept then, so memory does not grow with their number.

    Returns:
        The counts, and the result of each image.
    """
    overrides = as_strings(overrides)
    folders = {"--out": out, "--alto": alto, "--page-xml": page_xml}
    if len(given := [option for option, folder in folders.items() if folder]) > 1:
        raise InputError(f"Give {given[0]} or {given[1]}, not both.")
    if "data.corrections" in keys_in(overrides) and not (alto or page_xml):
        raise InputError(
            "`predict` uses data.corrections only with --alto or --page-xml. Leave it out."
        )
    if out:
        # An http:// address is for submitting jobs from outside the cluster.
        address = cluster or re.sub(r"^\w+://.*", "", os.environ.get("RAY_ADDRESS", ""))
        return _predict_into(Location.of(out), model, images, overrides, characters, address)
    if cluster:
        raise InputError("--cluster needs --out FOLDER, for the results.")

    reader = Reader(model, overrides)
    if places := _places(images):
        results = reader.predict(*places, characters=characters, alto=alto, page_xml=page_xml)
    elif alto or page_xml:
        raise InputError("--alto and --page-xml need annotated pages, and not images in memory.")
    else:
        from raytrain_ocr.data.memory import read_rows

        rows = read_rows(images, reader.config.data, "images", labelled=False)
        results = reader.stream(rows, characters=characters)
    kept, errors, total, warnings = list[ImageResult](), Messages(), 0, 0
    # Closing the generator lets it clean up at once, if the caller fails or is interrupted.
    with closing(results):
        for result in results:
            total, warnings = total + 1, warnings + bool(result.warning)
            errors.add(result.error)
            if on_result:
                on_result(reader.checkpoint, result)
            else:
                kept.append(result)
    if total > errors.count:
        log.info(f"Read {total - errors.count:,} of {total:,} images with {reader.checkpoint}.")
    return Predicted(reader.checkpoint, total, errors.count, warnings, str(errors), kept)


def _predict_into(
    out: Location,
    model: Place,
    images: "Data",
    overrides: list[str],
    characters: bool,
    cluster: str,
) -> Predicted:
    # These imports are here because they load Arrow, which a few images do not need.
    from raytrain_ocr.data.memory import as_place
    from raytrain_ocr.inference.bulk.part_folder import PartFolder
    from raytrain_ocr.inference.bulk.part_predictor import PortableModel, prediction_layout
    from raytrain_ocr.orchestration.bulk import BulkJob

    portable, engine = PortableModel.open(os.fspath(model), overrides)
    Pipeline(engine, with_characters=characters)  # It refuses a model that gives no characters.
    job = BulkJob(portable, engine, prediction_layout(characters), PartFolder(out, out), cluster)
    with ExitStack() as stack:
        places = _places(images) or [
            stack.enter_context(as_place(images, engine.config.data, "images", labelled=False))
        ]
        tally = stack.enter_context(job.run(places))
    counts = tally.images, tally.errors.count, tally.warnings
    return Predicted(engine.name, *counts, str(tally.errors), out=str(out), resumed=tally.resumed)


def _places(images: "Data") -> list[str]:
    """Returns the places that `images` names, or none if it holds images or rows."""
    given = images if isinstance(images, list | tuple) else [images]
    places = [os.fspath(each) for each in given if isinstance(each, str | os.PathLike)]
    return places if len(places) == len(given) else []
