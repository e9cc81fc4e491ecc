"""Turns any source into shards, once."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import pyarrow.compute as pc

from raytrain_ocr.config.schema import SYNTHETIC, DataConfig, SourceConfig
from raytrain_ocr.data import shards
from raytrain_ocr.data.formats import Source, open_source, read_samples
from raytrain_ocr.data.formats.containers import container_files
from raytrain_ocr.data.images import CANNOT_OPEN
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.scan import scan
from raytrain_ocr.data.text_files import read_corpus, read_dictionary
from raytrain_ocr.location import Location, require_empty
from raytrain_ocr.vocab import Direction

log = logging.getLogger(__name__)

MAX_SYNTHETIC_VALIDATION = 1000


@dataclass(frozen=True)
class Pack:
    source: str  # As the user knows it.
    folder: Location
    weight: float = 1.0
    imitation: bool = False  # Rendered to add to real data, and so never held out.


class Likeness(NamedTuple):
    """What a synthetic source imitates."""

    labels: Sequence[str] = ()
    direction: Direction = "ltr"


UNLIKE_ANY = Likeness()


def cached_pack(
    given: SourceConfig,
    data: DataConfig,
    cache: Location,
    validation: bool = False,
    like: Likeness = UNLIKE_ANY,
) -> Pack:
    """Packs into `cache`, unless the source is there already and none of its files has changed."""
    if _is_packed(given):
        return Pack(given.path, Location.of(given.path), given.weight)
    name, samples, state_now = _open(given, data, validation, like)
    state = state_now()
    folder = cache / hashlib.sha256(f"{shards.FORMAT_VERSION} {state}".encode()).hexdigest()[:24]
    if not (folder / shards.MANIFEST).exists() or _had_passing_faults(folder):
        if name != SYNTHETIC:
            log.info(f"Checking and packing {name}.")
        shards.write_shards(scan(samples, name, keep_images=True), folder, name)
    return Pack(name, folder, given.weight, imitation=bool(like.labels))


def pack_into(
    source: SourceConfig | str,
    data: DataConfig,
    folder: Location,
    keep_images: bool = True,
    validation: bool = False,
) -> Pack:
    """Into a new folder, of which nothing is left if packing fails. Shards stay where they are."""
    given = SourceConfig.model_validate(source)
    if _is_packed(given):
        return Pack(given.path, Location.of(given.path))
    require_empty(folder)
    name, samples, _ = _open(given, data, validation)
    try:
        shards.write_shards(scan(samples, name, keep_images), folder, name)
    except BaseException:
        folder.delete()
        raise
    return Pack(name, folder)


def _is_packed(given: SourceConfig) -> bool:
    return given.path != SYNTHETIC and (Location.of(given.path) / shards.MANIFEST).exists()


def _open(
    given: SourceConfig, data: DataConfig, validation: bool, like: Likeness = UNLIKE_ANY
) -> tuple[str, Iterator[Sample], Callable[[], str]]:
    """A source's name, its samples, and a way to tell whether it has changed."""
    if given.path != SYNTHETIC:
        source = open_source(given, data)
        return str(source.place), read_samples(source), lambda: _state_of(source)
    from raytrain_ocr.data.synth import fonts, render_lines  # matplotlib is slow to import.

    count = data.synthetic_samples
    count = min(count, MAX_SYNTHETIC_VALIDATION) if validation else count
    tokens, texts = read_dictionary(data), [*like.labels, *read_corpus(data)]
    # Not the system's fonts: installing one must not change the data of a run that is under way.
    own = [file.name for p in data.synthetic_fonts if p != "system" for file in fonts.files_in(p)]
    style = (data.synthetic_style, data.synthetic_fonts, own, like.direction, data.space)
    state = repr((data.synthetic_samples, validation, tokens, texts, style))
    lines = render_lines(count, int(validation), data, tokens, texts, like.direction)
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
