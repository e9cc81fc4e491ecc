"""The training and validation data of a config, and the vocabulary that they imply."""

import hashlib
import logging
from collections import Counter
from dataclasses import dataclass

import numpy as np

from raytrain_ocr.config import Config
from raytrain_ocr.data.dataset import Dataset, Split
from raytrain_ocr.data.dictionary import read_dictionary
from raytrain_ocr.data.packing import Pack, cached_pack
from raytrain_ocr.data.shards import read_manifest
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location
from raytrain_ocr.vocab import Vocabulary

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.05
MAX_HELD_OUT = 5000


@dataclass(frozen=True)
class PackedData:
    """All that a worker needs in order to open the data. It never reads the user's own files."""

    train: list[Pack]
    val: list[Pack]
    vocab: Vocabulary

    def open(self) -> tuple[Split, Split]:
        train = Dataset(self.train)
        if self.val:
            return train.whole(), Dataset(self.val).whole()
        held_out = _hold_out(train)
        return Split(train, np.flatnonzero(~held_out)), Split(train, np.flatnonzero(held_out))

    def digests(self) -> dict[str, str]:
        """What the data holds, wherever its files lie."""

        def digest(parts: object) -> str:
            return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

        return {
            "data.train": digest(
                [(read_manifest(p.folder)["digest"], p.weight) for p in self.train]
            ),
            "data.val": digest([read_manifest(pack.folder)["digest"] for pack in self.val]),
            "data.dictionary": digest([token.encode() for token in self.vocab.tokens]),
        }


def pack_data(config: Config, cache: Location) -> PackedData:
    data = config.data
    read_dictionary(data)  # A fault in it is found before the images are read.
    train = [cached_pack(source, data, cache) for source in data.train]
    val = [cached_pack(source, data, cache, validation=True) for source in data.val or ()]
    return PackedData(train, val, vocabulary_of(Dataset(train), config))


def vocabulary_of(dataset: Dataset, config: Config) -> Vocabulary:
    data, found = config.data, Vocabulary.from_labels(dataset.labels(), config.model.tokenizer)
    entries = Counter(read_dictionary(data) or found.tokens)
    if repeated := [token for token, count in entries.items() if count > 1]:
        log.warning(f"{data.dictionary} has duplicates, which count once: {repeated[:20]}")
    tokens = list(entries)
    if found.tokenizer == "characters":
        if long := [token for token in tokens if len(token) > 1]:
            raise InputError(
                f"{data.dictionary}: the entry {long[0]!r} is more than one character. Write one "
                "character a line and nothing else, or set model.tokenizer=words."
            )
        # Most dictionaries leave the space out, and mean it to be added.
        wants_space = " " in found.tokens if data.space == "auto" else data.space
        if wants_space and " " not in tokens:
            tokens.append(" ")
    return Vocabulary(tuple(tokens), found.tokenizer, config.model.direction)


def _hold_out(dataset: Dataset) -> np.ndarray:
    """Chosen by each image's pixels: copies stay together, and order does not matter."""
    fingerprints = dataset.column("fingerprint")
    distinct = np.unique(fingerprints[dataset.readable])
    if len(distinct) < 2:
        return np.zeros(len(dataset), bool)
    limit = np.uint64(min(HELD_OUT_SHARE, MAX_HELD_OUT / len(distinct)) * 2**64)
    return dataset.readable & (fingerprints <= np.clip(limit, distinct[0], distinct[-2]))
