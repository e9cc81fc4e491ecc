"""The commands that use a trained model: `eval`, `compare`, `predict` and `label`."""

import os
import re
from contextlib import closing
from dataclasses import asdict
from itertools import combinations
from typing import Annotated, Final

import typer

from raytrain_ocr.cli import (
    bulk_commands,
    comparison_output,
    output,
    prediction_output,
    predictions,
)
from raytrain_ocr.cli.arguments import Data, Json, Overrides, Plugins
from raytrain_ocr.cli.keys import keys_in
from raytrain_ocr.errors import InputError

app = typer.Typer()

_EXCLUSIVE = [
    *(("--csv", other) for other in ("--json", "--out")),
    *combinations(("--out", "--alto", "--page-xml"), 2),
]

Model = Annotated[
    str,
    typer.Argument(
        help="A checkpoint, the folder of a run or search, an MLflow run id, an ONNX file, or a "
        "pretrained model such as ppocrv6-small or hf://ORG/NAME."
    ),
]

Cluster = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Spread the work over a Ray cluster: HOST:PORT, auto for the running one, or local "
        "for all GPUs of this machine.",
    ),
]

Protocol = Annotated[
    str,
    typer.Option(
        help="How to compare texts: strict, paddleocr (ignores spaces), openocr (also ignores "
        "case), or alphanumeric (also ignores everything but a-z and 0-9)."
    ),
]


@app.command("eval")
def evaluate(
    checkpoint: Model,
    data: Data,
    overrides: Overrides = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Write an HTML report of the errors.")
    ] = None,
    results: Annotated[
        str | None,
        typer.Option(metavar="FILE.csv", help="Write every sample's result, as .csv or .jsonl."),
    ] = None,
    protocol: Protocol = "strict",
    max_error: Annotated[
        float,
        typer.Option(
            metavar="SHARE",
            help="The error rate allowed among lines accepted unseen, with 95% confidence.",
        ),
    ] = 0.01,
    record: Annotated[
        bool, typer.Option(help="Record the scores on the MLflow run that trained the model.")
    ] = True,
    tracking_uri: Annotated[
        str | None, typer.Option(help="The run's tracking.uri with its password, if it has one.")
    ] = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Evaluate a model, with confidence intervals. By default, case and spaces count."""
    with output.command(as_json) as out:
        from raytrain_ocr import Reader

        reader = Reader(checkpoint, overrides or ())
        with prediction_output.progress() as watch:
            scores = reader.evaluate(data, protocol, True, report, watch, results, max_error)
        scores |= {"checkpoint": reader.checkpoint}
        scores |= {key: file for key, file in [("report", report), ("results", results)] if file}
        out.result(scores, prediction_output.score_lines(scores))
        if record and reader.engine.stored_config:  # MLflow is slow to import, so this is last.
            from raytrain_ocr import record_scores

            record_scores(reader, data, scores, tracking_uri)


@app.command()
def compare(
    first: Model,
    second: Annotated[str, typer.Argument(help="The other model, of any of those kinds.")],
    data: Data,
    overrides: Overrides = None,
    report: Annotated[
        str | None,
        typer.Option(metavar="FILE.html", help="Write a page of the lines on which they differ."),
    ] = None,
    metric: Annotated[
        str,
        typer.Option(
            help="Decides the verdict: accuracy, cer, edit_distance, bleu or token_accuracy."
        ),
    ] = "accuracy",
    protocol: Protocol = "strict",
    page_pattern: Annotated[
        str | None,
        typer.Option(
            metavar="REGEX",
            help="Images whose paths give the same match are from one page. Without it, runs of "
            "neighbouring rows count as pages.",
        ),
    ] = None,
    for_first: Annotated[
        list[str] | None,
        typer.Option("--first", metavar="KEY=VALUE", help="An override for the first model only."),
    ] = None,
    for_second: Annotated[
        list[str] | None,
        typer.Option("--second", metavar="KEY=VALUE", help="One for the second model only."),
    ] = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Score two models on the same lines, and test whether one is really better."""
    with output.command(as_json) as out:
        from raytrain_ocr import Reader, compare

        with prediction_output.progress() as watch:
            result = compare(
                Reader(first, [*(overrides or ()), *(for_first or ())]),
                Reader(second, [*(overrides or ()), *(for_second or ())]),
                data,
                metric=metric,
                protocol=protocol,
                page_pattern=page_pattern,
                report=report,
                watch=watch,
            )
        found = asdict(result) | {"verdict": result.verdict, "notes": result.notes}
        found |= {"report": report} if report else {}
        out.result(found, comparison_output.describe(result, report))


@app.command()
def predict(
    checkpoint: Model,
    images: Annotated[
        list[str],
        typer.Argument(
            help="Images, folders of them, .npy arrays, a list of images, or annotated pages. "
            "KEY=VALUE overrides, such as data.root=images, may follow."
        ),
    ],
    beam: Annotated[int | None, typer.Option(help="Beam width; 1 is the fastest.")] = None,
    lexicon: Annotated[
        str | None, typer.Option(metavar="FILE", help="Predict only these words (CTC only).")
    ] = None,
    characters: Annotated[
        bool,
        typer.Option("--characters", help="Give each word and character a confidence and a box."),
    ] = False,
    as_csv: Annotated[
        bool, typer.Option("--csv", help="Print CSV that is safe to open in a spreadsheet.")
    ] = False,
    folder: Annotated[
        str | None,
        typer.Option(
            "--out", metavar="FOLDER", help="Write Parquet to this folder. Repeat it to resume."
        ),
    ] = None,
    cluster: Cluster = None,
    alto: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Write the pages as ALTO, with their text.")
    ] = None,
    page_xml: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Write the pages as PAGE XML.")
    ] = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Predict the text in images. Prints the file, text and confidence, separated by tabs."""
    with output.command(as_json) as out:
        given = {"--csv": as_csv, "--json": as_json, "--out": folder}
        given |= {"--alto": alto, "--page-xml": page_xml}
        for one, other in _EXCLUSIVE:
            if given[one] and given[other]:
                raise InputError(f"Give {one} or {other}, not both.")
        settings = {"model.beam": beam, "data.lexicon": lexicon}
        overrides = [f"{key}={value}" for key, value in settings.items() if value]
        overrides += filter(_is_override, images)
        if not (images := [path for path in images if not _is_override(path)]):
            raise InputError("Give at least one image, folder or list.")
        if "data.corrections" in keys_in(overrides) and not (alto or page_xml):
            raise InputError(
                "`predict` uses data.corrections only with --alto or --page-xml. Leave it out."
            )
        if folder:
            # An http:// address is for submitting jobs from outside the cluster.
            address = cluster or re.sub(r"^\w+://.*", "", os.environ.get("RAY_ADDRESS", ""))
            bulk_commands.predict(checkpoint, overrides, images, folder, characters, address, out)
            return
        if cluster:
            raise InputError("--cluster needs --out FOLDER, for the results.")
        from raytrain_ocr import Reader

        reader = Reader(checkpoint, overrides)
        with prediction_output.progress() as watch:
            if pages := alto or page_xml:
                from raytrain_ocr.inference.xml_output import write_pages

                xml_format: Final = "alto" if alto else "page_xml"
                results = write_pages(reader, images, pages, xml_format, characters, watch)
            else:
                results = predictions.stream(reader, images, characters, watch)
            # Closing the generator lets it clean up at once, if printing fails or is interrupted.
            with closing(results):
                predictions.print_results(results, out, reader.checkpoint, as_csv, characters)


def _is_override(argument: str) -> bool:
    from raytrain_ocr.config import Config

    key = re.match(r"(\w+)[\w.]*=", argument)
    return key is not None and key[1] in Config.model_fields and not os.path.exists(argument)


@app.command()
def label(
    checkpoint: Model,
    images: Annotated[
        str, typer.Argument(help="A folder of images, a list of them, or annotated pages.")
    ],
    folder: Annotated[str, typer.Argument(metavar="OUT", help="The folder to create.")],
    overrides: Overrides = None,
    pick: Annotated[
        int | None,
        typer.Option(min=1, max=5000, metavar="N", help="Label only the N most useful lines."),
    ] = None,
    cluster: Cluster = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Label images with a model, and write a page on which to check and correct the labels."""
    with output.command(as_json) as out:
        from raytrain_ocr import Reader
        from raytrain_ocr.files.location import Location
        from raytrain_ocr.labelling.prelabel import prelabel

        if cluster:
            reader, done = bulk_commands.label(
                checkpoint, overrides or (), images, folder, pick, cluster
            )
        else:
            reader = Reader(checkpoint, overrides or ())
            with prediction_output.progress() as watch:
                done = prelabel(reader, images, Location.of(folder), pick, watch)
        summary = [
            f"Labelled {done.labelled:,} of {done.images:,} images with {reader.checkpoint}.",
            f"The model's labels:  {done.labels}",
            f"Check {done.to_review:,} of them in a browser:  {done.page}",
            "Then add the file that the page saves to data.train. Give it as data.corrections too, "
            "so that it replaces any older label of its lines.",
        ]
        out.result(done._asdict() | {"checkpoint": reader.checkpoint}, summary)
