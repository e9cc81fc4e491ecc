"""Turns any source into shards, once."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import pyarrow.compute as pc

from raytrain_ocr.config.schema import SYNTHETIC, DataConfig, SourceConfig
from raytrain_ocr.data.formats import Source, open_source, read_samples
from raytrain_ocr.data.formats.containers import container_files
from raytrain_ocr.data.images import CANNOT_OPEN
from raytrain_ocr.data.sample import RENDERED, Sample
from raytrain_ocr.data.storage import shards
from raytrain_ocr.data.storage.scan import scan
from raytrain_ocr.location import Location
from raytrain_ocr.outputs import new_folder
from raytrain_ocr.unicode_text import has_right_to_left
from raytrain_ocr.vocab import Vocabulary

log = logging.getLogger(__name__)

MAX_SYNTHETIC_VALIDATION = 1000
# In a cached pack: the state of each source that it was made from.
ORIGINS = "origins.json"


@dataclass(frozen=True)
class Pack:
    source: str  # As the user knows it.
    folder: Location
    weight: float = 1.0
    is_synthetic: bool = False  # Rendered to add to real data, and so never held out.
    origins: tuple[tuple[str, str], ...] = ()  # As in its ORIGINS.


class SyntheticTextSpec(NamedTuple):
    """What a synthetic source imitates."""

    vocab: Vocabulary = Vocabulary(())  # Only for the way that it writes text.
    dictionary: list[str] | None = None
    texts: Sequence[str] = ()
    packs: Sequence[Pack] = ()  # The real data whose labels are among the texts.


EMPTY_SPEC = SyntheticTextSpec()


def cached_pack(
    given: SourceConfig,
    data: DataConfig,
    cache: Location,
    validation: bool = False,
    spec: SyntheticTextSpec = EMPTY_SPEC,
) -> Pack:
    """Packs into `cache`, unless the source is there already and none of its files has changed."""
    if _is_packed(given):
        return Pack(given.path, Location.of(given.path), given.weight)
    name, samples, state_now = _open(given, data, validation, spec)
    folder = cache / _hashed(f"{shards.FORMAT_VERSION} {state_now()}")
    origins = {_hashed(repr(Source.of(given, data))): folder.name}
    if name == SYNTHETIC:
        origins = {source: state for pack in spec.packs for source, state in pack.origins}
    if origins_of(folder) != origins:  # First, so that a pack that was cut off can go too.
        (folder / ORIGINS).write(json.dumps(origins).encode())
    if not (folder / shards.MANIFEST).exists() or _had_passing_faults(folder):
        if name != SYNTHETIC:
            log.info(f"Checking and packing {name}.")
        shards.write_shards(scan(samples, name, keep_images=True), folder, name)
    return Pack(name, folder, given.weight, origins=tuple(origins.items()))


def is_synthetic_pack(pack: Pack) -> bool:
    """Whether it holds synthetic lines, such as those of `data synth`, going by a few of them."""
    images = shards.map_shards(pack.folder)["image"]
    rows = range(0, len(images), len(images) // 50 + 1)
    return all(RENDERED in (images[row].as_py() or b"")[:100] for row in rows)


def outdated_packs(cache: Location, current: Sequence[Pack]) -> list[Location]:
    """Those made from an earlier state of the sources of `current`. No config leads to them."""
    states = dict(origin for pack in current for origin in pack.origins)
    return [
        folder
        for folder in cache.folders()
        if any(states.get(source, state) != state for source, state in origins_of(folder).items())
    ]


def delete_pack(folder: Location) -> None:
    """In an order in which a killed command leaves neither a damaged pack nor an unknown one."""
    (folder / shards.MANIFEST).delete()
    for file in folder.children():
        if file.name != ORIGINS:
            file.delete()
    folder.delete()


def origins_of(folder: Location) -> dict[str, str]:
    return dict(json.loads((folder / ORIGINS).read())) if (folder / ORIGINS).exists() else {}


def pack_into(
    source: SourceConfig | str,
    data: DataConfig,
    folder: Location,
    keep_images: bool = True,
    validation: bool = False,
    spec: SyntheticTextSpec = EMPTY_SPEC,
) -> Pack:
    """Into a new folder, of which nothing is left if packing fails. Shards stay where they are."""
    given = SourceConfig.model_validate(source)
    if _is_packed(given):
        return Pack(given.path, Location.of(given.path))
    name, samples, _ = _open(given, data, validation, spec)
    with new_folder(folder, shards.FILES):
        shards.write_shards(scan(samples, name, keep_images), folder, name)
    return Pack(name, folder)


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _is_packed(given: SourceConfig) -> bool:
    return given.path != SYNTHETIC and (Location.of(given.path) / shards.MANIFEST).exists()


def _open(
    given: SourceConfig, data: DataConfig, validation: bool, spec: SyntheticTextSpec
) -> tuple[str, Iterator[Sample], Callable[[], str]]:
    """A source's name, its samples, and a way to tell whether it has changed."""
    if given.path != SYNTHETIC:
        source = open_source(given, data)
        return str(source.place), read_samples(source), lambda: _state_of(source)
    from raytrain_ocr.data.synth import fonts, render_lines  # matplotlib is slow to import.

    count = data.synthetic_samples
    count = min(count, MAX_SYNTHETIC_VALIDATION) if validation else count
    vocab, tokens, texts = spec.vocab, spec.dictionary, list(spec.texts)
    # Not the system's fonts: installing one must not change the data of a run that is under way.
    own = [file.name for p in data.synthetic_fonts if p != "system" for file in fonts.files_in(p)]
    style = (data.synthetic_style, data.synthetic_fonts, own, vocab.direction, data.space)
    state = repr((data.synthetic_samples, validation, tokens, texts, style))
    if vocab.bidi and any(map(has_right_to_left, [*texts, *(tokens or ())])):
        state += " bidi"
    lines = render_lines(count, int(validation), data, tokens, texts, vocab)
    return SYNTHETIC, lines, lambda: state


def _had_passing_faults(folder: Location) -> bool:
    """Mending a permission or a mount changes no file's size or time."""
    return bool(pc.any(pc.starts_with(shards.map_shards(folder)["fault"], CANNOT_OPEN)).as_py())


def _state_of(source: Source) -> str:
    """Changes with any label, and with any file's size or time, without reading an image."""
    digest = hashlib.sha256(repr(source).encode())
    files = container_files(source)
    samples = (Sample("", "", image=file) for file in files) if files else read_samples(source)
    with ThreadPoolExecutor(32) as threads:  # On network storage, each answer is a round trip.
        while some := list(islice(samples, 2048)):
            shares = [some[start : start + 64] for start in range(0, len(some), 64)]
            for states in threads.map(lambda share: list(map(_file_state, share)), shares):
                digest.update(ascii(states).encode())
    return digest.hexdigest()


def _file_state(sample: Sample) -> object:
    assert isinstance(sample.image, Location)
    try:
        info = sample.image.info()
    except OSError:
        return sample  # Packing says what is wrong with it.
    return sample.image.uri, sample.label, sample.line, info.size, info.mtime_ns
