"""Writes rows as a source, with their images, and reads them back."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain_ocr import load_config
from raytrain_ocr.api import result_rows
from raytrain_ocr.config.schema import SourceConfig
from raytrain_ocr.data.formats import open_source, read_samples
from raytrain_ocr.data.sample import rectangle
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.prediction import ImageResult
from support import draw, encoded
from support.label_files import WRITERS, saved, write_lmdb
from support.pages import rows as scanned
from support.pages import samples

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


SIDES = [(30, 20, 308, 60), (30, 80, 352, 120), (40, 140, 301, 180)]
CELLS = ["Salt, 7 barrels", "12,50", '5" nail']
OUTLINED = [(text, rectangle(*box)) for text, box in zip(CELLS, SIDES, strict=True)]


def outlined(path, **settings):
    return [(sample.label, sample.region.outline) for sample in samples(path, **settings)]


def images_of(folder, path, **settings):
    """The images of a source from `folder` on, with None for a missing one."""
    found = (sample.image for sample in samples(folder / path, **settings))
    return [str(i.real.local.relative_to(folder)) if i.exists() else None for i in found]


LABELS = [
    "007",
    "1e3",
    "NA",
    "null",
    "=1+1",
    'a, "b"; c',
    '"q"',
    "é e\u0301 漢 हि",
    "x\u2028\x0cy",
    "\\",
]
IMAGES = [encoded(draw(str(number))) for number in range(len(LABELS))]
CLEAN = list(zip(IMAGES, LABELS, strict=True))


def read_back(path, **settings):
    data = load_config({"data": settings}).data
    samples = read_samples(open_source(SourceConfig(path=str(path)), data))
    return [
        (s.image.read() if isinstance(s.image, Location) else s.image, s.label) for s in samples
    ]


def usable(path, **settings):
    """The labels, with None for a sample whose image is named as unreadable."""
    return [None if row["fault"] else row["label"] for row in scanned(path, **settings)]


def written(folder, kind, rows):
    """`rows` of a name and a label as a source, where `folder` holds the images that exist."""
    images = [(folder / n).read_bytes() if (folder / n).exists() else b"" for n, _ in rows]
    labels = [label for _, label in rows]
    if kind == "lmdb":
        write_lmdb(folder / "db", zip(images, labels, strict=True), len(rows))
        return folder / "db"
    if kind == "parquet":
        pq.write_table(pa.table({"image": images, "text": labels}), folder / "a.parquet")
        return folder / "a.parquet"
    if kind == "pairs":
        for name, label in rows:
            saved(folder, str(Path(name).with_suffix(".gt.txt")), label + "\n")
        return folder
    return saved(folder, kind, (WRITERS | MORE_WRITERS)[kind](rows))
