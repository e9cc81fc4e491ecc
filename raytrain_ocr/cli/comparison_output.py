"""What `compare` prints."""

from typing import TYPE_CHECKING

from rich.box import SIMPLE_HEAD
from rich.table import Column, Table

if TYPE_CHECKING:
    from raytrain_ocr.evaluation.verdict import Comparison


def describe(result: "Comparison", report: str | None) -> list[str | Table]:
    from raytrain_ocr.evaluation.verdict import HEADINGS

    numbers = (Column(name, justify="right") for name in HEADINGS[1:])
    table = Table(HEADINGS[0], *numbers, box=SIMPLE_HEAD)
    for name, test in result.metrics.items():
        table.add_row(name, *test.cells())
    return [
        f"First:   {result.models[0]}",
        f"Second:  {result.models[1]}",
        table,
        f"They differ on {result.differing:,} of {result.samples:,} lines. Only the first is right "
        f"on {result.only_right[0]:,}, and only the second on {result.only_right[1]:,}.",
        *([f"See those lines in a browser:  {report}"] if report else []),
        result.verdict,
        *result.notes,
    ]
