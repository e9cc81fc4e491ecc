"""Renders a comparison as one HTML file, whose size does not grow with the data."""

import heapq
from collections.abc import Sequence

from raytrain_ocr.evaluation.pairing import Pairing
from raytrain_ocr.evaluation.report import SAMPLES_SHOWN, describe_line, page_kind
from raytrain_ocr.evaluation.verdict import HEADINGS, Comparison
from raytrain_ocr.templates import render

COMPARISON = page_kind("compare")
# The sections of the page, by whether each model is right.
_SECTIONS = {
    (True, False): ("first", "Only the first is right"),
    (False, True): ("second", "Only the second is right"),
    (False, False): ("neither", "Both are wrong, differently"),
}


def render_comparison(
    result: Comparison, pairing: Pairing, data: str, protocol: str, warnings: Sequence[str]
) -> str:
    """Returns the HTML of the report. `data` is the name of the data."""
    sections, images = [], pairing.dataset.column("fingerprint")
    for right, (anchor, title) in _SECTIONS.items():
        lines = [d for d in pairing.disagreements if tuple(e == 0 for e in d.edits) == right]
        distinct = {(images[line.row], line.edits): line for line in lines}.values()
        shown = heapq.nlargest(SAMPLES_SHOWN, distinct, lambda d: abs(d.edits[0] - d.edits[1]))
        described = [
            describe_line(pairing.dataset, row, pairing.truth(row), list(texts), pairing.rules)
            for row, texts, _ in shown
        ]
        sections.append({"anchor": anchor, "title": title, "total": len(lines), "shown": described})
    return render(
        "comparison.html",
        result=result,
        headings=HEADINGS,
        sections=sections,
        data=data,
        protocol=protocol,
        unit="character" if pairing.rules.tokenizer == "characters" else "token",
        warnings=warnings,
    )
