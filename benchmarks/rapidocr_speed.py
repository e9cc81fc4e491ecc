"""Our Reader beside RapidOCR's recogniser, on the same PP-OCR file and the same decoded lines.

python benchmarks/rapidocr_speed.py MODEL.onnx DATA [LINES]

It needs the package `rapidocr`, and a file with its dictionary inside, such as RapidOCR's own.
"""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from rapidocr import RapidOCR
from rapidocr.ch_ppocr_rec import TextRecInput

from raytrain_ocr import Reader
from raytrain_ocr.data.images import decode
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.runtime.process import usable_cores
from raytrain_ocr.text.metrics import Tally

ROUNDS = 3
SINGLES = 200
OURS = "Our Reader"
# These are the settings of RapidOCR that change its speed on a CPU.
ARENA = {"EngineConfig.onnxruntime.enable_cpu_mem_arena": True}
UNBATCHED = ARENA | {"Rec.rec_batch_num": 1}
ONE_THREAD = {"EngineConfig.onnxruntime.intra_op_num_threads": 1}

Side = Callable[[range], list[str]]  # Reads the images with these indices.


def rapidocr(file: str, images: list[np.ndarray], settings: dict[str, Any]) -> Side:
    bgr = [image[..., ::-1].copy() for image in images]
    engine = RapidOCR(params={"Global.log_level": "error", "Rec.model_path": file} | settings)
    engine(bgr[0], use_det=False, use_cls=False)  # This loads the recogniser.
    return lambda rows: list(engine.text_rec(TextRecInput(img=[bgr[row] for row in rows])).txts)


def on_every_core(side: Side) -> Side:
    """RapidOCR has no such setting, but its user could write this."""
    pool = ThreadPoolExecutor(usable_cores())
    return lambda rows: [text for (text,) in pool.map(side, (range(r, r + 1) for r in rows))]


def lines_per_second(side: Side, calls: list[range]) -> float:
    time.sleep(0.5)  # The threads of the previous side may still be spinning.
    began = time.perf_counter()
    read = sum(len(side(rows)) for rows in calls)
    return read / (time.perf_counter() - began)


def compare(file: str, data: str, limit: str | None = None) -> None:
    reader = Reader(file, ["cluster.device=cpu"])
    with open_dataset(data, reader.config, validation=True) as dataset:
        rows = np.flatnonzero(dataset.readable)[: int(limit) if limit else None]
        images = [decode(dataset.value("image", row), 3) for row in rows]
        labels = [dataset.value("label", row) for row in rows]
    sides: dict[str, Side] = {
        OURS: lambda rows: [found.text for found in reader.read([images[row] for row in rows])],
        "RapidOCR, default settings": rapidocr(file, images, {}),
        "RapidOCR, memory arena": rapidocr(file, images, ARENA),
        "RapidOCR, memory arena, batches of 1": rapidocr(file, images, UNBATCHED),
        "The same, in a thread on each core": on_every_core(
            rapidocr(file, images, UNBATCHED | ONE_THREAD)
        ),
    }
    whole = range(len(images))
    texts = {name: side(whole) for name, side in sides.items()}  # This is a warm-up too.
    ways = [whole], [range(row, row + 1) for row in whole[:: max(len(whole) // SINGLES, 1)]]
    # The sides take turns, so that a busy moment does not fall on one alone.
    rounds = [
        [[lines_per_second(side, calls) for calls in ways] for side in sides.values()]
        for _ in range(ROUNDS)
    ]
    speeds = dict(zip(sides, np.median(rounds, axis=0), strict=True))

    print(
        f"{len(images):,} lines, {usable_cores()} cores. In brackets is how much faster ours is.\n"
    )
    print("| | Lines/s, as a list | Lines/s, singly | Accuracy | CER | Accuracy in any case |")
    print("|---|---|---|---|---|---|")
    for name, found in texts.items():
        strict, any_case = Tally(), Tally()
        for label, text in zip(labels, found, strict=True):
            strict.score(label, text.strip(), reader.vocab)
            any_case.score(label.upper(), text.strip().upper(), reader.vocab)
        pairs = zip(speeds[name], speeds[OURS], strict=True)
        cells = [f"{speed:,.1f} ({ours / speed:.2f})" for speed, ours in pairs]
        shares = strict.rates()["accuracy"], strict.rates()["cer"], any_case.rates()["accuracy"]
        print("|", " | ".join([name, *cells, *(f"{share:.2%}" for share in shares)]), "|")


if __name__ == "__main__":
    compare(*sys.argv[1:])
