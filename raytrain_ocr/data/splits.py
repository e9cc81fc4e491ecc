"""Packs the training and validation data of a config into shards, or opens a single source."""

import hashlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from raytrain_ocr.config import Config, DataConfig
from raytrain_ocr.config.schema import SYNTHETIC, SourceConfig
from raytrain_ocr.data import shards
from raytrain_ocr.data.hold_out import HoldOut, open_splits
from raytrain_ocr.data.layout import find_layout, with_layout
from raytrain_ocr.data.storage.corrections import Corrections, read_corrections
from raytrain_ocr.data.storage.dataset import Dataset, Split
from raytrain_ocr.data.storage.packing import Pack, cached_pack, is_synthetic_pack, pack_into
from raytrain_ocr.data.synth.source import SyntheticSource
from raytrain_ocr.data.text_files import read_corpus, read_dictionary, read_lexicon
from raytrain_ocr.data.vocabulary import build_vocabulary
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import new_folder
from raytrain_ocr.runs.checkpoint import Checkpoint
from raytrain_ocr.text.vocab import Vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PackedData:
    """Everything that a worker needs to open the data. A worker never reads the user's files."""

    train: list[Pack]
    val: list[Pack]  # Empty if the validation samples are held out of `train`.
    vocab: Vocabulary
    corpus: list[str] = field(default_factory=list)
    lexicon: list[str] = field(default_factory=list)
    layout: dict[str, Any] = field(default_factory=dict)  # The result of `find_layout`.
    hold_out: HoldOut = field(default_factory=HoldOut)

    def open(self) -> tuple[Split, Split]:
        """Returns the training split and the validation split."""
        return open_splits(self.train, self.val, self.hold_out)

    @property
    def taught(self) -> Pack | None:
        return next((pack for pack in self.train if pack.is_taught), None)

    @property
    def has_real_labels(self) -> bool:
        return any(pack.source != SYNTHETIC for pack in self.train)

    def digests(self) -> dict[str, str]:
        """Returns a hash of the content behind each config key. File paths do not affect it.

        Runs store these hashes, so the values whose `repr` is hashed must not change.
        """

        def digest(parts: object) -> str:
            return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

        return {
            "data.train": digest([(pack.digest(), pack.weight) for pack in self.train]),
            "data.val": digest([pack.digest() for pack in self.val]),
            "data.dictionary": digest([token.encode() for token in self.vocab.tokens]),
            "data.corpus": digest(self.corpus),
            "data.lexicon": digest(self.lexicon),
        }


def pack_splits(
    config: Config, cache: Location, resumed: Checkpoint | None = None, taught: Pack | None = None
) -> PackedData:
    """Packs every source of a config into shards, and builds the vocabulary.

    Args:
        config: `config.data` names the sources. `config.model` says how labels are tokenized.
        cache: The folder that holds the packs. A source that has not changed is not packed again.
        resumed: The run's newest checkpoint. It takes the place of `train.init_from`.
        taught: The teacher's labels for `data.unlabelled`, which join the training data.

    Returns:
        The packs and the vocabulary, in a form that can be sent to the workers.
    """
    data = config.data
    # The text files come first, so that an error in one is reported before the slow image scan.
    dictionary, corpus, lexicon = read_dictionary(data), read_corpus(data), read_lexicon(data)
    corrections = read_corrections(data)

    pack_by_source = _pack_training_files(data, cache, corrections)
    extra = [taught.with_corrections(corrections)] if taught else []
    real = list(pack_by_source.values())
    layout = find_layout(
        Dataset(real) if real else None, corpus or dictionary or [], config.model.tokenizer
    )
    config = with_layout(config, layout)

    synthetic = SyntheticSource.of(config, dictionary, corpus)
    val = [
        synthetic.cached_pack(cache, source.weight, validation=True)
        if source.path == SYNTHETIC
        else cached_pack(source, data, cache)
        for source in data.val or ()
    ]
    val = [pack.with_corrections(corrections) for pack in val]
    if taught or not data.unlabelled:  # Otherwise they may be for lines that are yet to come.
        _warn_of_unused(corrections, real + extra + val)

    origin = (resumed or Checkpoint.find(config.train.base)) if config.train.base else None
    hold_out = HoldOut(data.hold_out)
    if origin and real and not val:
        hold_out = (
            HoldOut.kept_by(origin, data.hold_out)
            if resumed
            else HoldOut.new_to(origin, Dataset(real), data.hold_out)
        )

    lists_synthetic = any(source.path == SYNTHETIC for source in data.train)
    if lists_synthetic or data.synthetic_share:
        synthetic = synthetic.with_labels(real + extra, val, hold_out)
    # Under its own rule, a run of 0.2.0 validates on the synthetic lines that it lists too.
    marks = data.hold_out != "images"
    train = [
        pack_by_source.get(source)
        or replace(synthetic.cached_pack(cache, source.weight), is_synthetic=marks and bool(real))
        for source in data.train
    ] + extra
    if data.synthetic_share and not lists_synthetic:
        dataset, rows = open_splits(train, val, hold_out)[0]
        # Earlier runs have stored a weight that also counts their few held-out lines.
        weights = dataset.weights()[rows] if data.hold_out == "runs" else dataset.weights()
        lines = weights.sum() * data.synthetic_share / (1 - data.synthetic_share)
        weight = float(lines / data.synthetic_samples)
        train.append(replace(synthetic.cached_pack(cache, weight), is_synthetic=True))

    vocab = build_vocabulary(Dataset(train), config, origin.vocab if origin else None)
    packed = PackedData(train, val, vocab, corpus, lexicon, layout, hold_out)
    if any(Dataset([pack]).by_model().any() for pack in real + val):
        dataset, rows = packed.open()[1]
        if count := dataset.by_model()[rows].sum():
            log.warning(
                f"{count:,} of the {len(rows):,} validation labels are a model's, so the scores "
                "reward its mistakes. In a new run, give data.val with a person's labels."
            )
    return packed


@contextmanager
def open_dataset(
    source: SourceConfig | str, config: Config, keep_images: bool = True, validation: bool = False
) -> Iterator[Dataset]:
    """Opens one source through a temporary pack, which is deleted when the block ends.

    Args:
        source: A label file, a folder, a pack or `synthetic`.
        config: `config.data` says how to read the source.
        keep_images: If False, the images are checked and measured but not stored.
        validation: If True, `synthetic` renders its validation lines.
    """
    corrections = read_corrections(config.data)
    with tempfile.TemporaryDirectory() as scratch:
        pack = _pack_alone(source, config, Location.of(scratch), keep_images, validation)
        pack = pack.with_corrections(corrections)
        _warn_of_unused(corrections, [pack])
        yield Dataset([pack])


def save_dataset(source: str, config: Config, folder: Location) -> Dataset:
    """Packs one source, with its corrections applied, into a new folder, and opens that."""
    if config.data.corrections:
        with new_folder(folder, shards.FILES), open_dataset(source, config) as corrected:
            corrected.whole().save(folder)
        return Dataset([Pack(source, folder)])
    pack = _pack_alone(source, config, folder)
    if pack.folder != folder:
        raise InputError(f"{source} is packed already. To move it, copy its folder.")
    return Dataset([pack])


def _pack_alone(
    source: SourceConfig | str,
    config: Config,
    folder: Location,
    keep_images: bool = True,
    validation: bool = False,
) -> Pack:
    if SourceConfig.model_validate(source).path != SYNTHETIC:
        return pack_into(source, config.data, folder, keep_images)
    with new_folder(folder, shards.FILES):
        SyntheticSource.read(config).write(folder, validation, keep_images)
    return Pack(SYNTHETIC, folder)


def _warn_of_unused(corrections: Corrections, packs: Sequence[Pack]) -> None:
    marked = (
        shards.read_manifest(pack.folder)["illegible_images"] for pack in packs if corrections
    )
    if unused := set(corrections).difference(*(pack.corrections for pack in packs), *marked):
        log.warning(
            f"{len(unused):,} of the {len(corrections):,} checked lines in data.corrections match "
            "no image of this data. To train on new lines, list the file in data.train."
        )


def _pack_training_files(
    data: DataConfig, cache: Location, corrections: Corrections
) -> dict[SourceConfig, Pack]:
    """Packs every training source except `synthetic`.

    If the output of `data synth` is listed beside real data, its pack is marked as synthetic.
    """
    packs = {
        s: cached_pack(s, data, cache).with_corrections(corrections)
        for s in data.train
        if s.path != SYNTHETIC
    }
    if len(packs) < 2 or data.hold_out == "images":
        return packs
    marked = {s: replace(pack, is_synthetic=is_synthetic_pack(pack)) for s, pack in packs.items()}
    return packs if all(pack.is_synthetic for pack in marked.values()) else marked
