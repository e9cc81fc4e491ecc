"""More writers of label files, and images for their rows."""

import json

from raytrain_ocr.api import result_rows
from raytrain_ocr.inference.prediction import ImageResult
from support import draw, encoded
from support.label_files import WRITERS

IMAGE = encoded(draw("a"))


def with_images(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(IMAGE)
    return folder


def predicted(rows):
    return [{"image": name, "text": text, "confidence": 0.98765} for name, text in rows]


def as_csv(records):
    return result_rows.as_csv([ImageResult(**record) for record in records]) + "\n"


MORE_WRITERS = {
    "predict.csv": lambda rows: as_csv(predicted(rows)),
    "predict.txt": lambda rows: "".join(f"{name}\t{text}\t0.988\n" for name, text in rows),
    "predict.json": lambda rows: json.dumps({"checkpoint": "a", "predictions": predicted(rows)}),
    "mac.txt": lambda rows: WRITERS["tab.txt"](rows).replace("\n", "\r"),
    "title.txt": lambda rows: "My labels\n" + WRITERS["tab.txt"](rows),
}
