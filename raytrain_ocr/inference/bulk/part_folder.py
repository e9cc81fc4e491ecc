"""The folder of Parquet files that a job fills. Only the job's own command writes it.

Readers of Parquet skip names that begin with `_` or a dot, so they see the parts as one table.
Unreadable images have files of their own, and never count as done, so they are tried again.
"""

import base64
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrain_ocr.errors import InputError
from raytrain_ocr.files.format_version import check_format
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import is_partial
from raytrain_ocr.inference.bulk.parts import FinishedPart, Keys, Stamps

FORMAT_VERSION = 1
STATE, SETTINGS, UNFINISHED = "_job", "settings.json", "_UNFINISHED"
GROUP_BYTES = 2**20  # So that a few images can be read without the rest of their file.
_PART = re.compile(r"part-\d+-[0-9a-f]{16}\.parquet")
_UNREADABLE = re.compile(r"unreadable-\d+\.parquet")
_FOOTER_KEY, _STAMPS_KEY = b"raytrain_ocr", b"raytrain_ocr_stamps"


class Footer(NamedTuple):
    """What a part says of itself. It is in the same file as the rows, so the two always agree."""

    keys: Keys
    stamps: Stamps  # Of the images' files, before they were read.
    warnings: int


def encode_part(table: pa.Table, footer: Footer) -> bytes:
    keys, stamps = footer.keys.astype("<u8"), footer.stamps.astype("<u4")
    metadata = {
        _FOOTER_KEY: json.dumps([base64.b64encode(keys.tobytes()).decode(), footer.warnings]),
        _STAMPS_KEY: base64.b64encode(stamps.tobytes()),
    }
    file = pa.BufferOutputStream()
    with pq.ParquetWriter(file, table.schema, compression="zstd") as writer:
        writer.write_table(table, 1 + len(table) * GROUP_BYTES // max(table.nbytes, 1))
        writer.add_key_value_metadata(metadata)
    return bytes(file.getvalue())


def open_part(file: Location) -> pq.ParquetFile:
    filesystem, path = file.filesystem
    return pq.ParquetFile(path, filesystem=filesystem)


@dataclass(frozen=True)
class PartFolder:
    place: Location  # The user's OUT.
    parts: Location  # The same folder, or one in it.

    @property
    def state(self) -> Location:
        return self.place / STATE

    def check_is_ours(self) -> None:
        """Raises InputError unless the folder is new, empty, or from an earlier job."""
        if self.place.is_folder():
            others = (child for child in self.place.children() if child != self.state)
            if (self.state / SETTINGS).exists() or all(map(is_partial, others)):
                return
        if self.place.exists():
            raise InputError(f"{self.place} exists already. Give a new folder.")

    def claim(self, model: str, settings: Mapping[str, Any]) -> None:
        """Records what decides the results. Raises InputError if the parts have other settings."""
        file = self.state / SETTINGS
        if not file.exists() or not any(n.endswith(".parquet") for n in self.place.walk()):
            record = {"format_version": FORMAT_VERSION, "model": model, "settings": settings}
            file.write(json.dumps(record, indent=1).encode())
            return
        try:
            stored = json.loads(file.read())
            check_format(stored, FORMAT_VERSION, file)
            differing = [
                key
                for key in settings
                if stored["settings"].get(key, settings[key]) != settings[key]
            ]
            made_by = f"`{stored['settings']['command']}` with {stored['model']}"
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{file} is damaged. Give a new folder.") from None
        if differing:
            raise InputError(
                f"{self.place} holds results of {made_by}, and this command differs in: "
                f"{', '.join(differing)}. Repeat that command to resume it, or give a new folder."
            )

    def files(self) -> list[Location]:
        return [file for file in self.parts.children() if _PART.fullmatch(file.name)]

    def footers(self) -> dict[Location, Footer]:
        files = self.files()
        return dict(zip(files, self.parts.map(_stored_footer, files), strict=True))

    def begin(self) -> None:
        (self.place / UNFINISHED).write(b"Repeat the command to finish this folder.\n")
        for file in self.parts.children():
            if is_partial(file) or _UNREADABLE.fullmatch(file.name):
                file.delete()

    def add(self, part: FinishedPart) -> Footer:
        footer = _footer(pq.ParquetFile(pa.BufferReader(part.content)))
        if len(footer.keys):  # No other file has this key, whichever command wrote it.
            (self.parts / f"part-{part.name}-{footer.keys[0]:016x}.parquet").write(part.content)
        if part.unreadable:
            (self.parts / f"unreadable-{part.name}.parquet").write(part.unreadable)
        return footer

    def finish(self) -> None:
        (self.place / UNFINISHED).delete()


def _stored_footer(file: Location) -> Footer:
    try:
        return _footer(open_part(file))
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{file} is damaged. Delete it, and repeat the command to predict its images again."
        ) from None


def _footer(part: pq.ParquetFile) -> Footer:
    metadata = part.metadata.metadata
    stored_keys, warnings = json.loads(metadata[_FOOTER_KEY])
    keys = np.frombuffer(base64.b64decode(stored_keys), "<u8")
    stamps = base64.b64decode(metadata.get(_STAMPS_KEY, "")) or bytes(4 * len(keys))
    return Footer(keys, np.frombuffer(stamps, "<u4"), warnings)
