"""The commands `eval`, `compare`, `label` and `export`."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any, Literal

import typer

import raytrain_ocr
from raytrain_ocr.cli import output
from raytrain_ocr.cli.arguments import (
    Cluster,
    Data,
    Json,
    Model,
    NewFolder,
    Overrides,
    Plugins,
    TrackingUri,
)
from raytrain_ocr.cli.output import Output

app = typer.Typer()

Protocol = Annotated[
    str,
    typer.Option(
        help="How to compare texts: strict, paddleocr (ignores spaces), openocr (also ignores "
        "case), or alphanumeric (also ignores everything but a-z and 0-9)."
    ),
]
_SCORE_NOTES = {
    "calibration_error": "the mean gap between confidence and accuracy",
    "accepted_share": "of the lines can be accepted unseen, within --max-error at 95% confidence",
    "lines_needed": "or more labelled lines could show a threshold; these are too few",
    "model_labelled": "labels that a model made, and no person has checked",
    "accepted_from": "the lowest confidence that is accepted",
}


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
    tracking_uri: TrackingUri = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Evaluate a model, with confidence intervals. By default, case and spaces count."""
    with output.command(as_json) as out:
        raytrain_ocr.evaluate(
            checkpoint,
            data,
            overrides or (),
            protocol=protocol,
            max_error=max_error,
            report=report,
            results=results,
            record=record,
            tracking_uri=tracking_uri,
            on_result=partial(_print_scores, out),
        )


def _print_scores(out: Output, scores: Mapping[str, Any]) -> None:
    out.json(scores)
    notes = {
        name: f"95% interval {low:.4g} to {high:.4g}"
        for name, (low, high) in scores["intervals"].items()
    } | _SCORE_NOTES
    for name, value in scores.items():
        if name != "intervals":
            out.text(f"{output.format_fields({name: value}):<29} {notes.get(name, '')}".rstrip())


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
            help="Decides the verdict: accuracy, cer, edit_distance, bleu, token_accuracy, or for "
            "formulas same_rendering."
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
        result = raytrain_ocr.compare(
            raytrain_ocr.Reader(first, [*(overrides or ()), *(for_first or ())]),
            raytrain_ocr.Reader(second, [*(overrides or ()), *(for_second or ())]),
            data,
            metric=metric,
            protocol=protocol,
            page_pattern=page_pattern,
            report=report,
        )
        found = asdict(result) | {"verdict": result.verdict, "notes": result.notes}
        out.json(found | {"report": report} if report else found)
        out.text(f"First:   {result.models[0]}", f"Second:  {result.models[1]}")
        headings = ("metric", "first", "second", "difference", "95% interval", "p-value")
        rows = ((name, *test.cells()) for name, test in result.metrics.items())
        out.table(headings, rows, right=headings[1:])
        out.text(
            f"They differ on {result.differing:,} of {result.samples:,} lines. Only the first is "
            f"right on {result.only_right[0]:,}, and only the second on {result.only_right[1]:,}."
        )
        if report:
            out.text(f"See those lines in a browser:  {report}")
        out.text(result.verdict, *result.notes)


@app.command()
def label(
    checkpoint: Model,
    images: Annotated[
        str, typer.Argument(help="A folder of images, a list of them, or annotated pages.")
    ],
    folder: NewFolder,
    overrides: Overrides = None,
    pick: Annotated[
        int | None,
        typer.Option(metavar="N", help="Label only the N most useful lines."),
    ] = None,
    cluster: Cluster = None,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Label images with a model, and write a page on which to check and correct the labels."""
    with output.command(as_json) as out:
        done = raytrain_ocr.label(
            checkpoint, images, folder, overrides or (), pick=pick, cluster=cluster
        )
        out.json(done._asdict())
        out.text(
            f"Labelled {done.labelled:,} of {done.images:,} images with {done.checkpoint}.",
            f"The model's labels:  {done.labels}",
            f"Check {done.to_review:,} of them in a browser:  {done.page}",
            "Then add the file that the page saves to data.train. Give it as data.corrections too, "
            "so that it replaces any older label of its lines.",
        )


@app.command()
def export(
    checkpoint: Annotated[
        str,
        typer.Argument(help="A checkpoint, the folder of a run or search, or an MLflow run id."),
    ],
    file: Annotated[str, typer.Argument(metavar="OUT", help="A new file, such as model.onnx.")],
    overrides: Overrides = None,
    format: Annotated[
        Literal["raytrain", "paddleocr"],
        typer.Option(help="raytrain for this package, or paddleocr for RapidOCR and PaddleOCR."),
    ] = "raytrain",
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantise, and report the cost on the validation data.")
    ] = False,
    data: Annotated[
        str | None,
        typer.Option(help="Labelled lines to score and calibrate on, instead of the run's own."),
    ] = None,
    max_loss: Annotated[
        float, typer.Option(help="By how much --int8 may lower the accuracy or raise the CER.")
    ] = 0.01,
    fingerprints: Annotated[
        bool, typer.Option(help="Store hashes of the training images, so that eval warns of them.")
    ] = True,
    replace: Annotated[bool, typer.Option("--replace", help="Replace OUT if it exists.")] = False,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Export a model as one ONNX file, and check its outputs against the checkpoint."""
    with output.command(as_json) as out:
        written = raytrain_ocr.export(
            checkpoint,
            file,
            overrides or (),
            replace,
            format=format,
            int8=int8,
            data=data,
            max_loss=max_loss,
            fingerprints=fingerprints,
        )
        _print_export(out, written)


def _print_export(out: Output, written: Mapping[str, Any]) -> None:
    out.json(written)
    out.text(
        f"Wrote {written['file']} ({written['bytes'] / 1e6:.1f} MB). In "
        f"{len(written['checked_shapes'])} test batches, the float32 network's outputs were within "
        f"{written['largest_difference']:.1g} of {written['checkpoint']}."
    )
    if "dictionary" in written:
        out.text(f"Wrote {written['dictionary']}, for programs that take a dictionary file.")
    if "settings" in written:
        out.text(f"Wrote {written['settings']}, which PaddleOCR needs beside it.")
    trial, scores = written.get("int8"), written.get("validation")
    if scores:
        rows = [_score_row("float32", trial["before"] if trial else scores)]
        rows += [_score_row(f"{trial['method']} int8", scores)] if trial else []
        lines = f"{scores['samples']:,} lines"
        out.table((lines, "accuracy", "CER", "MB", "lines per CPU second"), rows)
    if trial:
        out.text(f"On this machine, int8 runs at {trial['speedup']:.2f} times the speed.")
    if written.get("calibration") == "fitted":
        out.text("The confidence is calibrated on these lines.")


def _score_row(name: str, scores: dict[str, float]) -> list[str]:
    rates = (f"{scores[rate]:.2%}" for rate in ("accuracy", "cer"))
    return [name, *rates, f"{scores['bytes'] / 1e6:.1f}", f"{scores['lines_per_cpu_second']:,.1f}"]
