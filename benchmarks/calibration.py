"""The expected calibration error of a model's confidence, on lines that did not fit it.

python benchmarks/calibration.py MODEL DATA [--folds N]

If DATA is the model's own validation data, give --folds. Each fold then gets a calibration that is
fitted on the others.
"""

import argparse

import numpy as np

from raytrain_ocr import Reader
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.decoding.calibration import Calibration, features
from raytrain_ocr.evaluation.reliability import calibration_error
from raytrain_ocr.inference.fetching import samples_of
from raytrain_ocr.text.metrics import score_sample


def measure(model: str, data: str, folds: int) -> None:
    reader, decoded, rng = Reader(model), {}, np.random.default_rng(0)
    with open_dataset(data, reader.config, validation=True) as dataset:
        stream = reader.stream(
            samples_of(dataset.whole()),
            on_batch=lambda rows, _, lines: decoded.update(zip(rows, lines, strict=True)),
        )
        texts = zip(dataset.labels(), (result.text for result in stream), strict=True)
        correct = np.array([score_sample(*pair, reader.vocab).correct for pair in texts])
    lines, correct = [decoded[row] for row in sorted(decoded)], correct[sorted(decoded)]

    confidences = np.array(reader.engine.calibration(lines))
    fold_of = rng.permutation(len(lines)) % max(folds, 1)
    for own in (fold_of == fold for fold in range(folds)):
        fitted = Calibration.fit(features(lines)[~own], correct[~own])
        confidences[own] = np.array(fitted(lines))[own]

    raw = calibration_error(np.array([line.probability for line in lines]), correct)
    # Even a perfect confidence shows an error on so few lines. These outcomes are drawn from it.
    drawn = (rng.random(len(lines)) < confidences for _ in range(200))
    perfect = np.mean([calibration_error(confidences, outcomes) for outcomes in drawn])
    near = abs(confidences - 0.9) <= 0.05
    print(
        f"{len(lines):,} lines, {correct.mean():.1%} right. Uncalibrated: {raw:.3f}. Calibrated: "
        f"{calibration_error(confidences, correct):.3f}. Perfect: {perfect:.3f}. "
        f"From 0.85 to 0.95, {correct[near].sum()} of {near.sum()} lines are right."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--folds", type=int, default=0)
    measure(**vars(parser.parse_args()))
