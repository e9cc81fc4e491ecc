"""Measures the accuracy and the speed of exported files, and calibrates their confidence."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from raytrain_ocr.decoding.calibration import Calibration, features
from raytrain_ocr.decoding.decoded import Decoded
from raytrain_ocr.exporting.validation_lines import LabelledLine
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.exported_engine import ExportedEngine
from raytrain_ocr.reader import Reader
from raytrain_ocr.runtime.progress import track
from raytrain_ocr.text.metrics import Tally
from raytrain_ocr.text.vocab import Vocabulary

TURN = 64  # The files take turns after this many lines, so that other load slows them alike.
WARM_UP = 8

Predict = Callable[[list[bytes]], list[Decoded]]


@dataclass
class Candidate:
    """A file that may be written, and what has been measured of it."""

    content: bytes
    predict: Predict
    tally: Tally = field(default_factory=Tally)
    predictions: list[Decoded] = field(default_factory=list)
    correct: list[bool] = field(default_factory=list)
    seconds: float = 0.0

    def scores(self) -> dict[str, float]:
        rates = self.tally.rates()
        return {name: rates[name] for name in ("samples", "accuracy", "cer")} | {
            "bytes": len(self.content),
            "lines_per_cpu_second": len(self.predictions) / max(self.seconds, 1e-6),
        }

    def fit_calibration(self) -> Calibration:
        return Calibration.fit(features(self.predictions), self.correct)


def measure(candidates: Sequence[Candidate], lines: list[LabelledLine], vocab: Vocabulary) -> None:
    """Has each candidate predict every line, and records the results in it."""
    for candidate in candidates:
        candidate.predict([line.image for line in lines[:WARM_UP]])
    for start in track(range(0, len(lines), TURN), "Scoring", unit="batches"):
        images, labels = zip(*lines[start : start + TURN], strict=True)
        for candidate in candidates:
            began = time.process_time()
            found = candidate.predict(list(images))
            candidate.seconds += time.process_time() - began
            candidate.predictions += found
            candidate.correct += [
                candidate.tally.score(label, line.text, vocab).correct
                for label, line in zip(labels, found, strict=True)
            ]


def own_format(content: bytes, file: Location) -> Candidate:
    """Returns a file of this package's own format, to be run as `Reader` does."""
    reader = Reader(ExportedEngine(content, file))

    def predict(images: list[bytes]) -> list[Decoded]:
        found: dict[int, Decoded] = {}
        for _ in reader.stream(
            images,
            on_batch=lambda indices, _, lines: found.update(zip(indices, lines, strict=True)),
        ):
            pass
        return [found[index] for index in range(len(images))]

    return Candidate(content, predict)
