"""The training and validation data of a config, and the vocabulary that they imply."""

import hashlib
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raytrain_ocr.config import Config
from raytrain_ocr.config.schema import SYNTHETIC, SourceConfig
from raytrain_ocr.data.hold_out import hold_out
from raytrain_ocr.data.layout import find_layout, with_layout
from raytrain_ocr.data.storage.dataset import Dataset, Split
from raytrain_ocr.data.storage.packing import (
    Pack,
    SyntheticTextSpec,
    cached_pack,
    is_rendered,
    pack_into,
)
from raytrain_ocr.data.storage.shards import read_manifest
from raytrain_ocr.data.text_files import read_corpus, read_dictionary, read_lexicon
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location
from raytrain_ocr.vocab import Vocabulary

log = logging.getLogger(__name__)

MAX_LABELS_IMITATED = 100_000


@dataclass(frozen=True)
class PackedData:
    """All that a worker needs in order to open the data. It never reads the user's own files."""

    train: list[Pack]
    val: list[Pack]
    vocab: Vocabulary
    corpus: list[str] = field(default_factory=list)
    lexicon: list[str] = field(default_factory=list)
    layout: dict[str, Any] = field(default_factory=dict)  # What the data says of each `auto`.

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
    dictionary, corpus, lexicon = read_dictionary(data), read_corpus(data), read_lexicon(data)
    real = {s: cached_pack(s, data, cache) for s in data.train if s.path != SYNTHETIC}
    if len(real) > 1 and not all(rendered := [is_rendered(pack) for pack in real.values()]):
        real = {s: replace(real[s], imitation=r) for s, r in zip(real, rendered, strict=True)}
    packs = list(real.values())
    layout = find_layout(
        Dataset(packs) if packs else None, corpus or dictionary or [], config.model.tokenizer
    )
    config = with_layout(config, layout)
    like = likeness(config, dictionary, corpus)
    val = [cached_pack(source, data, cache, True, like) for source in data.val or ()]
    if data.synthetic_share or len(real) < len(set(data.train)):
        like = imitating(like, packs, val, config)
    train = [
        real.get(s) or replace(cached_pack(s, data, cache, like=like), imitation=bool(real))
        for s in data.train
    ]
    if data.synthetic_share and len(real) == len(set(data.train)):
        added = cached_pack(SourceConfig(path=SYNTHETIC), data, cache, like=like)
        lines = Dataset(train).weights().sum() * data.synthetic_share / (1 - data.synthetic_share)
        train.append(replace(added, weight=float(lines / data.synthetic_samples), imitation=True))
    return PackedData(train, val, vocabulary_of(Dataset(train), config), corpus, lexicon, layout)


@contextmanager
def opened(
    source: SourceConfig | str, config: Config, keep_images: bool = True, validation: bool = False
) -> Iterator[Dataset]:
    like = likeness_for(SourceConfig.model_validate(source).path, config)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Location.of(scratch)
        yield Dataset([pack_into(source, config.data, folder, keep_images, validation, like)])


def likeness(config: Config, dictionary: list[str] | None, corpus: list[str]) -> SyntheticTextSpec:
    vocab = config.model.vocabulary()
    entries = dictionary and list(map(vocab.clean, dictionary))
    return SyntheticTextSpec(vocab, entries, list(map(vocab.clean, corpus)))


def likeness_for(path: str, config: Config) -> SyntheticTextSpec:
    """For a source that stands alone. Only `synthetic` needs the config's text files."""
    if path != SYNTHETIC:
        return SyntheticTextSpec()
    dictionary, corpus = read_dictionary(config.data), read_corpus(config.data)
    layout = find_layout(None, corpus or dictionary or [], config.model.tokenizer)
    return likeness(with_layout(config, layout), dictionary, corpus)


def imitating(
    like: SyntheticTextSpec, real: list[Pack], val: list[Pack], config: Config
) -> SyntheticTextSpec:
    """Never the labels that are held out, or validation would be of lines that were trained on."""
    if not real or config.data.synthetic_style == "plain" or config.model.tokenizer != "characters":
        return like
    labels = map(like.vocab.clean, _splits(real, val)[0].distinct_labels(MAX_LABELS_IMITATED))
    return like._replace(texts=[*labels, *like.texts], packs=real)


def vocabulary_of(dataset: Dataset, config: Config) -> Vocabulary:
    data, vocab = config.data, config.model.vocabulary()
    found = vocab.tokens_in(dataset.labels())
    entries = Counter(read_dictionary(data) or found)
    if repeated := [token for token, count in entries.items() if count > 1]:
        log.warning(f"{data.dictionary} has duplicates, which count once: {repeated[:20]}")
    tokens = list(dict.fromkeys(map(vocab.clean, entries))) if data.dictionary else found
    if vocab.tokenizer == "characters":
        # A few long entries are flags or clusters. Many are words, and with a space, a table.
        long = [token for token in entries if len(token) > 1]
        spaced = [token for token in long if token.split() != [token]]
        if spaced or sum(map(str.isalnum, long)) > len(entries) / 2:
            raise InputError(
                f"{data.dictionary}: the entry {(spaced or long)[0]!r} is more than one character. "
                "Write one character a line and nothing else, or set model.tokenizer=words."
            )
        # Most dictionaries leave the space out, and mean it to be added.
        wants_space = " " in found if data.space == "auto" else data.space
        if wants_space and " " not in tokens:
            tokens.append(" ")
    return replace(vocab, tokens=tuple(tokens))


def _splits(train_packs: list[Pack], val_packs: list[Pack]) -> tuple[Split, Split]:
    train = Dataset(train_packs)
    if val_packs:
        return train.whole(), Dataset(val_packs).whole()
    held_out = hold_out(train)
    return Split(train, np.flatnonzero(~held_out)), Split(train, np.flatnonzero(held_out))
