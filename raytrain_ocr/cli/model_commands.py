"""The commands that use a trained model: `eval`, `predict` and `label`."""

import os
from typing import Annotated

import typer

from raytrain_ocr.cli import bulk_commands, output, prediction_output, predictions
from raytrain_ocr.cli.arguments import Data, Json, Overrides
from raytrain_ocr.errors import InputError

app = typer.Typer()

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
    protocol: Annotated[
        str,
        typer.Option(
            help="How to compare texts: strict, paddleocr (ignores spaces), openocr (also ignores "
            "case), or alphanumeric (also ignores everything but a-z and 0-9)."
        ),
    ] = "strict",
    max_error: Annotated[
        float,
        typer.Option(metavar="SHARE", help="The error rate allowed among lines accepted unseen."),
    ] = 0.01,
    as_json: Json = False,
) -> None:
    """Evaluate a model, with confidence intervals. By default, case and spaces count."""
    with output.command(as_json) as out:
        from raytrain_ocr import Reader

        reader = Reader(checkpoint, overrides or ())
        with prediction_output.progress() as watch:
            scores = reader.evaluate(data, protocol, True, report, watch, results, max_error)
        scores |= {"protocol": protocol, "checkpoint": reader.checkpoint}
        scores |= {key: file for key, file in [("report", report), ("results", results)] if file}
        out.result(scores, prediction_output.score_lines(scores))


@app.command()
def predict(
    checkpoint: Model,
    images: Annotated[
        list[str],
        typer.Argument(
            help="Images, folders of them, .npy arrays, a list of images, or annotated pages."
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
    as_json: Json = False,
) -> None:
    """Predict the text in images. Prints the file, text and confidence, separated by tabs."""
    with output.command(as_json) as out:
        if as_csv and as_json:
            raise InputError("Give --csv or --json, not both.")
        settings = {"model.beam": beam, "data.lexicon": lexicon}
        overrides = [f"{key}={value}" for key, value in settings.items() if value]
        if folder:
            if as_csv:
                raise InputError("Give --csv or --out, not both.")
            address = cluster or os.environ.get("RAY_ADDRESS")
            bulk_commands.predict(checkpoint, overrides, images, folder, characters, address, out)
            return
        if cluster:
            raise InputError("--cluster needs --out FOLDER, for the results.")
        from raytrain_ocr import Reader
        from raytrain_ocr.inference.sources import cut_pages, find_images

        reader = Reader(checkpoint, overrides)
        samples, total = find_images(images, reader.config.data)
        with prediction_output.progress() as watch:
            lines = cut_pages(samples)
            # The Reader gives a single image all cores, if it knows that there is only one.
            inputs = list(lines) if total == 1 else lines
            results = reader.stream(inputs, lambda done, _: watch(done, total or 0), characters)
            predictions.print_results(results, out, reader.checkpoint, as_csv, characters)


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
    as_json: Json = False,
) -> None:
    """Label images with a model, and write a page on which to check and correct the labels."""
    with output.command(as_json) as out:
        from raytrain_ocr import Reader
        from raytrain_ocr.labelling.prelabel import prelabel
        from raytrain_ocr.location import Location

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
            "Then add the file that the page saves to data.train.",
        ]
        out.result(done._asdict() | {"checkpoint": reader.checkpoint}, summary)
