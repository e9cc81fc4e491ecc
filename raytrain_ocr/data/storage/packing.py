"""Packs any source into shards, and caches the pack until the source changes.

A cached pack's folder name is a hash of its source's state. That state includes the `repr` of
`Source`, `Location` and `Sample`, so renaming one of them or its fields invalidates the caches.
"""

import functools
import hashlib
import json
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data import shards
from raytrain_ocr.data.formats import Source
from raytrain_ocr.data.formats.containers import container_files
from raytrain_ocr.data.formats.labels import clean_samples
from raytrain_ocr.data.images import CANNOT_OPEN
from raytrain_ocr.data.sample import RENDERED, Sample
from raytrain_ocr.data.sources import Samples, find_samples, is_pack, with_file_states
from raytrain_ocr.data.storage.corrections import Corrections, corrections_for, read_corrections
from raytrain_ocr.data.storage.scan import scan
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import new_folder
from raytrain_ocr.runtime.progress import Bar, track

log = logging.getLogger(__name__)

# Raising it makes every source pack again. Do that if the same file gives other pixels than before.
DECODING_VERSION = 2
# This file of a cached pack maps each source that the pack was made from to that source's state.
ORIGINS = "origins.json"


@dataclass(frozen=True)
class Pack:
    """A folder with the shards of one source."""

    source: str  # The name that messages show.
    folder: Location
    weight: float = 1.0  # How many times an epoch shows each sample.
    is_synthetic: bool = False  # True for lines added to real data. They are never held out.
    origins: tuple[tuple[str, str], ...] = ()  # The entries of its ORIGINS file.
    is_taught: bool = False  # True for the lines of `data.unlabelled`, with a teacher's labels.
    corrections: Corrections = field(default_factory=dict, hash=False)  # Applied when it is opened.
    opened: Samples | None = field(default=None, compare=False, repr=False)  # Of `pack_into`.

    def digest(self) -> str:
        """Returns a string that identifies the images and their corrected labels."""
        stored: str = shards.read_manifest(self.folder)["digest"]
        return stored + (_hash(repr(sorted(self.corrections.items()))) if self.corrections else "")

    def with_corrections(self, corrections: Corrections) -> "Pack":
        """Returns the pack with those corrections that are for its images."""
        if not corrections:
            return self
        table = shards.map_shards(self.folder)
        return replace(self, corrections=corrections_for(table, corrections, self.source))


def cached_pack(
    given: SourceConfig, data: DataConfig, cache: Location, unlabelled: bool = False
) -> Pack:
    """Packs a source into `cache`, unless it is there already and none of its files has changed.

    A source that is a pack is used where it is. If `unlabelled`, any labels are ignored.
    """
    if pack := _as_pack(given):
        return pack
    if unlabelled:  # `data.format` describes the labelled data.
        data = data.model_copy(update={"format": None})
    found = find_samples(given, data, "ignored" if unlabelled else "required")
    if unlabelled:  # `predict` takes any name of a file, but Arrow cannot store it.
        read, source = found.read, found.source
        found = replace(found, read=lambda: clean_samples(read(), source))
    name, role = str(found.source.place), " without labels" if unlabelled else ""
    state, total = _source_state(found, data)
    folder = cache_folder(cache, state + role)
    origins = {_hash(repr(Source.of(given, data)) + role): folder.name}
    if begin_pack(folder, origins):
        log.info(f"Checking and packing {name}.")
        write_pack(found, folder, name, data, total=total)
    return Pack(name, folder, given.weight, origins=tuple(origins.items()))


def cache_folder(cache: Location, state: str) -> Location:
    return cache / _hash(f"{shards.FORMAT_VERSION} {state}")


def begin_pack(folder: Location, origins: dict[str, str]) -> bool:
    """Records a cached pack's origins, and returns whether its shards must be written."""
    # This file is written first, so that an interrupted pack can also be found and deleted.
    if _read_origins(folder) != origins:
        (folder / ORIGINS).write(json.dumps(origins).encode())
    if not is_pack(folder):
        return True
    # Fixing a permission or a mount changes no file's size or time, so such a pack is made again.
    return bool(pc.any(pc.starts_with(shards.map_shards(folder)["fault"], CANNOT_OPEN)).as_py())


def is_synthetic_pack(pack: Pack) -> bool:
    """Returns whether the pack holds rendered lines, judged by up to 50 of its images."""
    images = shards.map_shards(pack.folder)["image"]
    rows = range(0, len(images), len(images) // 50 + 1)
    return all(RENDERED in (images[row].as_py() or b"")[:100] for row in rows)


def outdated_packs(cache: Location, current: Sequence[Pack]) -> list[Location]:
    """Returns the packs of earlier states of the sources in `current`, which no config can use."""
    states = dict(origin for pack in current for origin in pack.origins)
    return [
        folder
        for folder in cache.folders()
        if any(states.get(key, state) != state for key, state in _read_origins(folder).items())
    ]


def delete_pack(folder: Location) -> None:
    """Deletes a pack's manifest first and its ORIGINS file last.

    If the command is killed, what remains is not taken for a complete pack, and `outdated_packs`
    still finds it.
    """
    (folder / shards.MANIFEST).delete()
    folder.delete_files(folder.files().keys() - {ORIGINS})
    folder.delete()


def _read_origins(folder: Location) -> dict[str, str]:
    return dict(json.loads((folder / ORIGINS).read())) if (folder / ORIGINS).exists() else {}


def pack_into(
    source: SourceConfig | str, data: DataConfig, folder: Location, keep_images: bool = True
) -> Pack:
    """Packs a source into a new folder, and leaves nothing behind if that fails.

    A source that is a pack already is not copied. Without `keep_images`, the images are checked but
    not stored.
    """
    given = SourceConfig.model_validate(source)
    if pack := _as_pack(given):
        return replace(pack, weight=1.0)
    found = find_samples(given, data)
    name = str(found.source.place)
    with new_folder(folder, shards.FILES):
        write_pack(found, folder, name, data, keep_images, found.total or 0)
    return Pack(name, folder, opened=found)


def write_pack(
    samples: Iterable[Sample],
    folder: Location,
    source: str,
    data: DataConfig,
    keep_images: bool = True,
    total: int = 0,
) -> None:
    """Packs the samples, and those untranscribed lines that `data.corrections` gives a text.

    `total` is their number, if it is known.
    """
    skipped, scanning = shards.LeftOut(), deque[Sample]()
    corrected = functools.cache(lambda: read_corrections(data))

    def skip(sample: Sample) -> None:
        skipped.left_out.setdefault(str(sample.left_out), []).append(sample.name)
        if sample.review:
            skipped.illegible_images.append(sample.review.fingerprint)

    def candidates() -> Iterator[Sample]:
        for sample in samples:
            if sample.left_out and not _may_be_corrected(sample, data):
                skip(sample)
            else:
                scanning.append(sample)
                yield sample

    def is_kept(fingerprint: int) -> bool:
        sample = scanning.popleft()
        if is_skipped := bool(sample.left_out) and fingerprint not in corrected():
            skip(sample)
        return not is_skipped

    def batches() -> Iterator[pa.RecordBatch]:
        for batch in scan(candidates(), keep_images):
            kept = list(map(is_kept, batch["fingerprint"].to_pylist()))
            bar.advance(len(kept))
            if any(kept):
                yield batch if all(kept) else batch.filter(kept)

    with Bar("Packing" if keep_images else "Checking", total) as bar:
        shards.write_shards(batches(), folder, source, skipped)


def _as_pack(given: SourceConfig) -> Pack | None:
    """Returns a source that is a pack already. That of rows in memory has a name of its own."""
    if not is_pack(folder := Location.of(given.path)):
        return None
    return Pack(shards.read_manifest(folder).get("name", given.path), folder, given.weight)


def _may_be_corrected(sample: Sample, data: DataConfig) -> bool:
    return sample.left_out == "untranscribed" and bool(data.corrections)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _source_state(found: Samples, data: DataConfig) -> tuple[str, int]:
    """Returns a hash of the labels and of each file's size and time. It reads no image.

    The second value is the number of samples, or 0 if they are inside a container.
    """
    digest = hashlib.sha256(repr((DECODING_VERSION, found.source)).encode())
    files, may_be_corrected, count = container_files(found.source), False, 0
    samples = [Sample("", "", image=file) for file in files] if files else found
    for sample, state in track(with_file_states(samples), "Listing"):
        digest.update(ascii((sample, state)).encode())
        may_be_corrected |= _may_be_corrected(sample, data)
        count += not (files or sample.left_out)
    if may_be_corrected:
        digest.update(repr(sorted(read_corrections(data))).encode())
    return digest.hexdigest(), count
