"""Gives each line that is to be reviewed an image file, so that the saved review is a source."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from raytrain_ocr.config import DataConfig
from raytrain_ocr.data.formats import PAGE_FORMATS
from raytrain_ocr.data.formats.containers import container_files
from raytrain_ocr.data.storage.corrections import last_decisions, read_decisions
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.files.location import Location
from raytrain_ocr.labelling.review import Record, ReviewLine, Rounds, decided_record

MAX_REVIEWED = 5000  # The most lines on one page.
CROP_FILE = r"[0-9a-f]{16}\.\w+"


class LineFiles:
    """Makes the `ReviewLine` of a row.

    Args:
        dataset: The lines of one source.
        crops: The folder for the lines that have no file, such as those of a page or an LMDB.
    """

    def __init__(self, dataset: Dataset, crops: Location) -> None:
        self._dataset, self._crops = dataset, crops
        opened, self._files, reviewed = dataset.packs[0].opened, {}, []
        # A pack does not store where its images were, so the source is read once more.
        if (
            opened
            and opened.source.format not in PAGE_FORMATS
            and not container_files(opened.source)
        ):
            for sample in opened:
                self._files[sample.name] = sample.image
                if sample.review:
                    reviewed.append((opened.source, sample))
        self._decided = last_decisions(reviewed)

    def line(self, row: int, text: str, **fields: Any) -> ReviewLine:
        """`fields` are the other fields of `ReviewLine` that do not follow from the row."""
        name, line, fingerprint, page = (
            self._dataset.value(key, row) for key in ("name", "line", "fingerprint", "page")
        )
        image = self._dataset.value("image", row)
        file = self._files.get(name) or write_crop(image, fingerprint, self._crops)
        origin = describe_origin(name, line)
        return ReviewLine(str(file), text, fingerprint, page, origin=origin, **fields)

    def rounds(self, data: DataConfig, old_records: Sequence[Record]) -> Rounds:
        """Returns the decisions in the source and in `data.corrections`, with today's paths."""
        decisions = self._decided | read_decisions(data)
        images = self._dataset.column("fingerprint")
        rows = np.flatnonzero(np.isin(images, np.array(list(decisions), np.uint64)))
        files = {int(images[row]): self.line(row, "").image for row in rows.tolist()}
        records = [decided_record(sample, files.get(image)) for image, sample in decisions.items()]
        return Rounds(self._dataset.packs[0].source, map(int, images), records, old_records)


def describe_origin(name: str, line: int | None) -> str:
    return f"{name}, line {line}" if line else name


def write_crop(content: bytes, fingerprint: int, folder: Location) -> Location:
    """The name follows from the pixels, so no file is ever replaced by another image."""
    suffix = str(Image.open(io.BytesIO(content)).format).lower()
    file = folder / f"{fingerprint:016x}.{suffix}"
    file.write(content)
    return file
