"""An evaluation as one HTML file, whose size does not grow with the data."""

import base64
import heapq
import io
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from rapidfuzz.distance import Levenshtein

from raytrain_ocr.data.images import decode
from raytrain_ocr.inference.findings import Findings, Misreading
from raytrain_ocr.metrics import Interval, share_interval
from raytrain_ocr.outputs import FileKind
from raytrain_ocr.pages import render

SAMPLES_SHOWN = 40
CONFUSIONS_SHOWN = 24
CHARACTERS_SHOWN = 1000
THUMBNAIL = (720, 96)
CONFIDENT = 0.9
RANGES = 7
_CONFIDENCE_EDGES = np.array([0, 20, 40, 60, 80, 90, 99])  # In percent.
_FOOTER = b'<small class="faint">Written by raytrain-ocr eval --report.</small>'  # The template's.
REPORT = FileKind("report", (".html", ".htm"), lambda page: _FOOTER in page)


class Bar(NamedTuple):
    name: str
    samples: int
    accuracy: float
    interval: Interval
    confidence: float


def report_page(
    findings: Findings, rates: dict[str, float], model: str, data: str, protocol: str
) -> str:
    dataset, wrong = findings.dataset, findings.misreadings
    confident = [sample for sample in wrong if sample.confidence >= CONFIDENT]
    unreadable = np.flatnonzero(~dataset.readable)
    widths = dataset.column("width")

    def top(samples: list[Misreading], key: Callable[[Misreading], float]) -> list[dict[str, Any]]:
        return [_shown(findings, sample) for sample in heapq.nlargest(SAMPLES_SHOWN, samples, key)]

    return render(
        "evaluation.html",
        model=model,
        data=data,
        protocol=protocol,
        rates=rates,
        intervals=findings.intervals,
        unit="character" if findings.vocab.tokenizer == "characters" else "token",
        direction=findings.vocab.direction,
        by_length=_by_size(findings, findings.lengths),
        by_width=_by_size(findings, widths),
        by_confidence=_by_confidence(findings),
        confusions=[
            (_visible(truth), _visible(read), times)
            for (truth, read), times in findings.confusions.most_common(CONFUSIONS_SHOWN)
        ],
        wrong=len(wrong),
        worst=top(wrong, lambda sample: sample.edits),
        threshold=CONFIDENT,
        confident=len(confident),
        surest=top(confident, lambda sample: sample.confidence),
        unreadable=len(unreadable),
        faults=[
            f"{dataset.origin(row)}: the image {dataset.value('fault', row)}"
            for row in unreadable[:5]
        ],
    )


def _by_size(findings: Findings, sizes: NDArray[Any]) -> list[Bar]:
    """In ranges of about as many samples each."""
    shares = np.arange(RANGES) / RANGES
    starts = np.unique(np.quantile(sizes[findings.dataset.readable], shares, method="lower"))
    return [
        _bar(findings, members, "–".join(map(str, dict.fromkeys([own.min(), own.max()]))))
        for members in _ranges(findings, sizes, starts)
        if len(own := sizes[members])
    ]


def _by_confidence(findings: Findings) -> list[Bar]:
    ranges = _ranges(findings, 100 * findings.confidences, _CONFIDENCE_EDGES)
    ends = [*_CONFIDENCE_EDGES[1:], 100]
    return [
        _bar(findings, members, f"{start}–{end}%")
        for members, start, end in zip(ranges, _CONFIDENCE_EDGES, ends, strict=True)
        if members.any()
    ]


def _ranges(findings: Findings, values: NDArray[Any], starts: NDArray[Any]) -> list[NDArray[Any]]:
    places = np.digitize(values, starts) - 1
    return [(places == place) & findings.dataset.readable for place in range(len(starts))]


def _bar(findings: Findings, members: NDArray[np.bool_], name: str) -> Bar:
    right, samples = int(findings.right[members].sum()), int(members.sum())
    confidence = float(findings.confidences[members].mean())
    return Bar(name, samples, right / samples, share_interval(right, samples), confidence)


def _shown(findings: Findings, sample: Misreading) -> dict[str, Any]:
    dataset, vocab = findings.dataset, findings.vocab
    wanted, got = vocab.split(findings.truth(sample.row)), vocab.split(sample.text)
    stretches = Levenshtein.opcodes(wanted, got).as_list()

    def marked(tokens: list[str], spans: list[tuple[str, int, int]]) -> list[tuple[str, bool]]:
        """Pieces of the text, and whether each differs."""
        pieces, begun = list[tuple[str, bool]](), 0
        for kind, start, end in spans:
            if start == end:
                continue
            text = vocab.join(tokens[:end])  # From the first, for the spaces between tokens.
            pieces.append((text[begun:CHARACTERS_SHOWN], kind != "equal"))
            if (begun := len(text)) > CHARACTERS_SHOWN:
                return [*pieces, ("…", False)]
        return pieces

    line = dataset.value("line", sample.row)
    return sample._asdict() | {
        "image": _thumbnail(dataset.value("image", sample.row)),
        "place": dataset.value("name", sample.row)[-200:] + (f", line {line}" if line else ""),
        "truth": marked(wanted, [(kind, i, j) for kind, i, j, _, _ in stretches]),
        "read": marked(got, [(kind, i, j) for kind, _, _, i, j in stretches]),
    }


def _thumbnail(data: bytes) -> str:
    image, file = Image.fromarray(decode(data, channels=3)), io.BytesIO()
    image.thumbnail(THUMBNAIL)
    image.save(file, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def _visible(token: str) -> str:
    """A token that leaves no ink goes by its code."""
    if len(token) == 1 and token != " " and unicodedata.category(token)[0] in "CZ":
        return f"U+{ord(token):04X}"
    return token[:40]
