"""Packs any source into shards, and caches the pack until the source changes.

A cached pack's folder name is a hash of its source's state. That state includes the `repr` of
`Source`, `Location` and `Sample`, so renaming one of them or its fields invalidates the caches.
"""

import functools
import hashlib
import json
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from raytrain_ocr.config.schema import SYNTHETIC, DataConfig, SourceConfig
from raytrain_ocr.data import shards
from raytrain_ocr.data.formats import Source
from raytrain_ocr.data.formats.containers import container_files
from raytrain_ocr.data.formats.labels import clean_samples
from raytrain_ocr.data.images import CANNOT_OPEN
from raytrain_ocr.data.sample import RENDERED, Sample
from raytrain_ocr.data.sources import Labels, Samples, find_samples, is_pack, with_file_states
from raytrain_ocr.data.storage.corrections import Corrections, corrections_for, read_corrections
from raytrain_ocr.data.storage.scan import scan
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import new_folder
from raytrain_ocr.text.unicode import has_right_to_left
from raytrain_ocr.text.vocab import Vocabulary

log = logging.getLogger(__name__)

MAX_SYNTHETIC_VALIDATION = 1000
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
    opened: Samples | None = field(default=None, compare=False, repr=False)  # See `pack_into`.

    def digest(self) -> str:
        """Returns a string that identifies the images and their corrected labels."""
        stored: str = shards.read_manifest(self.folder)["digest"]
        return stored + (_hash(repr(sorted(self.corrections.items()))) if self.corrections else "")


class SyntheticTextSpec(NamedTuple):
    """The text that synthetic lines are made from."""

    vocab: Vocabulary = Vocabulary(())  # It gives the text direction and normalisation, not tokens.
    dictionary: list[str] | None = None
    texts: Sequence[str] = ()
    packs: Sequence[Pack] = ()  # The real data whose labels are among the texts.


EMPTY_SPEC = SyntheticTextSpec()


class _OpenSource(NamedTuple):
    name: str
    samples: Iterable[Sample]
    state: Callable[[], str]  # Returns a string that changes whenever the source changes.


def cached_pack(
    given: SourceConfig,
    data: DataConfig,
    cache: Location,
    validation: bool = False,
    spec: SyntheticTextSpec = EMPTY_SPEC,
    unlabelled: bool = False,
) -> Pack:
    """Packs a source into `cache`, unless it is there already and none of its files has changed.

    Args:
        given: The source. If it is a pack already, it is used where it is.
        data: The `data` section of the config.
        cache: The folder that holds the cached packs.
        validation: If True, `synthetic` renders fewer lines, from another seed.
        spec: The text for `synthetic`. Other sources ignore it.
        unlabelled: If True, the source needs no labels, and any that it has are ignored.

    Returns:
        The pack, with the source's weight.
    """
    if _is_packed(given):
        return Pack(given.path, Location.of(given.path), given.weight)
    if unlabelled:  # `data.format` describes the labelled data.
        data = data.model_copy(update={"format": None})
    labels: Labels = "ignored" if unlabelled else "required"
    name, samples, get_state = _open(given, data, validation, spec, labels)
    role = " without labels" if unlabelled else ""
    folder = cache / _hash(f"{shards.FORMAT_VERSION} {get_state()}{role}")
    origins = {_hash(repr(Source.of(given, data)) + role): folder.name}
    if name == SYNTHETIC:
        origins = {source: state for pack in spec.packs for source, state in pack.origins}
    # This file is written first, so that an interrupted pack can also be found and deleted.
    if read_origins(folder) != origins:
        (folder / ORIGINS).write(json.dumps(origins).encode())
    if not (folder / shards.MANIFEST).exists() or _had_open_errors(folder):
        if name != SYNTHETIC:
            log.info(f"Checking and packing {name}.")
        _write_pack(samples, folder, name, data)
    return Pack(name, folder, given.weight, origins=tuple(origins.items()))


def with_corrections(pack: Pack, corrections: Corrections) -> Pack:
    """Returns the pack with those corrections that are for its images."""
    if not corrections:
        return pack
    table = shards.map_shards(pack.folder)
    return replace(pack, corrections=corrections_for(table, corrections, pack.source))


def warn_of_unused(corrections: Corrections, packs: Sequence[Pack]) -> None:
    marked = (
        shards.read_manifest(pack.folder)["illegible_images"] for pack in packs if corrections
    )
    if unused := set(corrections).difference(*(pack.corrections for pack in packs), *marked):
        log.warning(
            f"{len(unused):,} of the {len(corrections):,} checked lines in data.corrections match "
            "no image of this data. To train on new lines, list the file in data.train."
        )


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
        if any(states.get(source, state) != state for source, state in read_origins(folder).items())
    ]


def delete_pack(folder: Location) -> None:
    """Deletes a pack's manifest first and its ORIGINS file last.

    If the command is killed, what remains is not taken for a complete pack, and `outdated_packs`
    still finds it.
    """
    (folder / shards.MANIFEST).delete()
    for file in folder.children():
        if file.name != ORIGINS:
            file.delete()
    folder.delete()


def read_origins(folder: Location) -> dict[str, str]:
    return dict(json.loads((folder / ORIGINS).read())) if (folder / ORIGINS).exists() else {}


def pack_into(
    source: SourceConfig | str,
    data: DataConfig,
    folder: Location,
    keep_images: bool = True,
    validation: bool = False,
    spec: SyntheticTextSpec = EMPTY_SPEC,
    unlabelled: bool = False,
) -> Pack:
    """Packs a source into a new folder, and leaves nothing behind if that fails.

    A source that is a pack already is not copied. Without `keep_images`, the images are checked but
    not stored. If `unlabelled`, it keeps any labels but needs none. The result keeps the opened
    source. The other arguments are those of `cached_pack`.
    """
    given = SourceConfig.model_validate(source)
    if _is_packed(given):
        return Pack(given.path, Location.of(given.path))
    labels: Labels = "optional" if unlabelled else "required"
    name, samples, _ = _open(given, data, validation, spec, labels)
    with new_folder(folder, shards.FILES):
        _write_pack(samples, folder, name, data, keep_images)
    return Pack(name, folder, opened=samples if isinstance(samples, Samples) else None)


def _write_pack(
    samples: Iterable[Sample],
    folder: Location,
    source: str,
    data: DataConfig,
    keep_images: bool = True,
) -> None:
    """Packs the samples, and those untranscribed lines that `data.corrections` gives a text."""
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
            if any(kept):
                yield batch if all(kept) else batch.filter(kept)

    shards.write_shards(batches(), folder, source, skipped)


def _may_be_corrected(sample: Sample, data: DataConfig) -> bool:
    return sample.left_out == "untranscribed" and bool(data.corrections)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _is_packed(given: SourceConfig) -> bool:
    return given.path != SYNTHETIC and is_pack(Location.of(given.path))


def _open(
    given: SourceConfig,
    data: DataConfig,
    validation: bool,
    spec: SyntheticTextSpec,
    labels: Labels,
) -> _OpenSource:
    """Opens a source lazily: no image is read or rendered until its samples are iterated."""
    if given.path != SYNTHETIC:
        found = find_samples(given, data, labels)
        if labels == "ignored":  # `predict` takes any name of a file, but Arrow cannot store it.
            read, source = found.read, found.source
            found = replace(found, read=lambda: clean_samples(read(), source))
        return _OpenSource(str(found.source.place), found, lambda: _source_state(found, data))
    from raytrain_ocr.data.synth import fonts, render_lines  # matplotlib is slow to import.

    count = data.synthetic_samples
    count = min(count, MAX_SYNTHETIC_VALIDATION) if validation else count
    vocab, tokens, texts = spec.vocab, spec.dictionary, list(spec.texts)
    # System fonts are left out, so that installing one does not change the data of a started run.
    places = [place for place in data.synthetic_fonts if place != "system"]
    font_files = [file.name for place in places for file in fonts.files_in(place)]
    style = (data.synthetic_style, data.synthetic_fonts, font_files, vocab.direction, data.space)
    state = repr((data.synthetic_samples, validation, tokens, texts, style))
    if vocab.bidi and any(map(has_right_to_left, [*texts, *(tokens or ())])):
        state += " bidi"
    lines = render_lines(count, int(validation), data, tokens, texts, vocab)
    return _OpenSource(SYNTHETIC, lines, lambda: state)


def _had_open_errors(folder: Location) -> bool:
    """Returns whether any image could not be opened when the pack was made.

    Such a pack is made again, because fixing a permission or a mount changes no file's size or
    time.
    """
    return bool(pc.any(pc.starts_with(shards.map_shards(folder)["fault"], CANNOT_OPEN)).as_py())


def _source_state(found: Samples, data: DataConfig) -> str:
    """Returns a hash of the labels and of each file's size and time. It reads no image."""
    digest = hashlib.sha256(repr((DECODING_VERSION, found.source)).encode())
    files, may_be_corrected = container_files(found.source), False
    samples = [Sample("", "", image=file) for file in files] if files else found
    for sample, state in with_file_states(samples):
        digest.update(ascii((sample, state)).encode())
        may_be_corrected |= _may_be_corrected(sample, data)
    if may_be_corrected:
        digest.update(repr(sorted(read_corrections(data))).encode())
    return digest.hexdigest()
