"""The training and validation data of a config, and the vocabulary that they imply."""

import hashlib
import logging
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from raytrain_ocr.config import Config
from raytrain_ocr.config.schema import SYNTHETIC, SourceConfig
from raytrain_ocr.data.dataset import Dataset, Split
from raytrain_ocr.data.packing import Likeness, Pack, cached_pack
from raytrain_ocr.data.shards import read_manifest
from raytrain_ocr.data.text_files import read_corpus, read_dictionary, read_lexicon
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location
from raytrain_ocr.vocab import Vocabulary

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.05
MAX_HELD_OUT = 5000
MAX_LABELS_IMITATED = 100_000


@dataclass(frozen=True)
class PackedData:
    """All that a worker needs in order to open the data. It never reads the user's own files."""

    train: list[Pack]
    val: list[Pack]
    vocab: Vocabulary
    corpus: list[str] = field(default_factory=list)
    lexicon: list[str] = field(default_factory=list)

    def open(self) -> tuple[Split, Split]:
        return _splits(self.train, self.val)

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
            "data.corpus": digest(self.corpus),
            "data.lexicon": digest(self.lexicon),
        }


def pack_data(config: Config, cache: Location) -> PackedData:
    data = config.data
    # A fault in any of these is found before the images are read.
    _, corpus, lexicon = read_dictionary(data), read_corpus(data), read_lexicon(data)
    real = {s: cached_pack(s, data, cache) for s in data.train if s.path != SYNTHETIC}
    like = Likeness(direction=config.model.direction)
    val = [cached_pack(source, data, cache, True, like) for source in data.val or ()]
    if data.synthetic_share or len(real) < len(set(data.train)):
        like = like._replace(labels=labels_to_imitate(list(real.values()), val, config))
    train = [real.get(s) or cached_pack(s, data, cache, like=like) for s in data.train]
    if data.synthetic_share and len(real) == len(set(data.train)):
        added = cached_pack(SourceConfig(path=SYNTHETIC), data, cache, like=like)
        lines = Dataset(train).weights().sum() * data.synthetic_share / (1 - data.synthetic_share)
        train.append(replace(added, weight=float(lines / data.synthetic_samples), imitation=True))
    return PackedData(train, val, vocabulary_of(Dataset(train), config), corpus, lexicon)


def labels_to_imitate(real: list[Pack], val: list[Pack], config: Config) -> list[str]:
    """Never those that are held out, or validation would be of lines that the model has seen."""
    if not real or config.data.synthetic_style == "plain" or config.model.tokenizer != "characters":
        return []
    return _splits(real, val)[0].distinct_labels(MAX_LABELS_IMITATED)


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


def _splits(train_packs: list[Pack], val_packs: list[Pack]) -> tuple[Split, Split]:
    train = Dataset(train_packs)
    if val_packs:
        return train.whole(), Dataset(val_packs).whole()
    held_out = _hold_out(train)
    return Split(train, np.flatnonzero(~held_out)), Split(train, np.flatnonzero(held_out))


def _hold_out(dataset: Dataset) -> np.ndarray:
    """Chosen by each image's pixels: copies stay together, and order does not matter."""
    fingerprints, eligible = dataset.column("fingerprint"), dataset.readable & dataset.real()
    distinct = np.unique(fingerprints[eligible])
    if len(distinct) < 2:
        return np.zeros(len(dataset), bool)
    limit = np.uint64(min(HELD_OUT_SHARE, MAX_HELD_OUT / len(distinct)) * 2**64)
    return eligible & (fingerprints <= np.clip(limit, distinct[0], distinct[-2]))
