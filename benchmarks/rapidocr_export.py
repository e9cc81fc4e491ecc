"""A checkpoint beside its `--format paddleocr` export in the real RapidOCR, on labelled lines.

python benchmarks/rapidocr_export.py CHECKPOINT DATA
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from rapidocr import RapidOCR
from rapidocr.ch_ppocr_rec import TextRecInput

from raytrain_ocr import Reader
from raytrain_ocr.data.images import decode
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.exporting.export import export
from raytrain_ocr.text.metrics import Tally

PAGE = 50  # RapidOCR gets this many lines at a time, as it would from one page.


def in_rapidocr(checkpoint: str, overrides: list[str]) -> Callable[[list[bytes]], list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        file = export(checkpoint, Path(scratch, "model.onnx"), overrides, format="paddleocr")[
            "file"
        ]
        engine = RapidOCR(params={"Rec.model_path": file, "Global.log_level": "error"})
        engine(np.zeros((48, 48, 3), np.uint8), use_det=False, use_cls=False)  # This loads it.

    def read(images: list[bytes]) -> list[str]:
        lines = [decode(image, 3)[..., ::-1] for image in images]
        pages = (TextRecInput(img=lines[n : n + PAGE]) for n in range(0, len(lines), PAGE))
        return [text for page in pages for text in engine.text_rec(page).txts]

    return read


def compare(checkpoint: str, data: str) -> None:
    reader = Reader(checkpoint, ["cluster.device=cpu"])
    with open_dataset(data, reader.config, validation=True) as dataset:
        rows = np.flatnonzero(dataset.readable)
        images, labels = ([dataset.value(key, row) for row in rows] for key in ("image", "label"))
    ways = {
        "The checkpoint": lambda images: [found.text for found in reader.read(images)],
        "RapidOCR with the export": in_rapidocr(checkpoint, []),
        "The same without n-grams": in_rapidocr(checkpoint, ["model.ngram=0"]),
    }
    print(f"| {len(rows):,} lines | Accuracy | CER | Lines per second |\n|---|---|---|---|")
    for name, read in ways.items():
        read(images[:PAGE])
        began, tally = time.perf_counter(), Tally()
        texts = read(images)
        speed = len(texts) / (time.perf_counter() - began)
        for label, text in zip(labels, texts, strict=True):
            tally.score(label, text, reader.vocab)
        rates = tally.rates()
        print(
            f"| {name} | {rates['accuracy']:.2%} | {rates['cer']:.2%} | {speed:,.0f} |", flush=True
        )


if __name__ == "__main__":
    compare(*sys.argv[1:])
