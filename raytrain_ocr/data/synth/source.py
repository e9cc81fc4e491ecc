"""Collects the text of synthetic lines from dictionary, corpus and real labels, and packs them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from raytrain_ocr.config import Config
from raytrain_ocr.config.schema import SYNTHETIC
from raytrain_ocr.data.hold_out import HoldOut, open_splits
from raytrain_ocr.data.layout import find_layout, with_layout
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import Pack, begin_pack, cache_folder, write_pack
from raytrain_ocr.data.text_files import read_corpus, read_dictionary
from raytrain_ocr.files.location import Location
from raytrain_ocr.text.unicode import has_right_to_left
from raytrain_ocr.text.vocab import Vocabulary

MAX_VALIDATION_LINES = 1000


@dataclass(frozen=True)
class SyntheticSource:
    config: Config
    vocab: Vocabulary  # It gives the text's direction and normalisation, and has no tokens.
    dictionary: list[str] | None
    texts: list[str]
    packs: Sequence[Pack] = ()  # The real data whose labels are among the texts.

    @classmethod
    def of(
        cls, config: Config, dictionary: list[str] | None, corpus: list[str]
    ) -> "SyntheticSource":
        """Takes a config whose layout is known, and normalises the text like its labels."""
        vocab = config.model.vocabulary()
        entries = dictionary and list(map(vocab.clean, dictionary))
        return cls(config, vocab, entries, list(map(vocab.clean, corpus)))

    @classmethod
    def read(cls, config: Config, real: Sequence[Pack] = ()) -> "SyntheticSource":
        """Reads the config's text files. They decide the layout, unless there is `real` data."""
        dictionary, corpus = read_dictionary(config.data), read_corpus(config.data)
        dataset = Dataset(real) if real else None
        layout = find_layout(dataset, corpus or dictionary or [], config.model.tokenizer)
        return cls.of(with_layout(config, layout), dictionary, corpus)

    def with_labels(self, train: list[Pack], val: list[Pack], how: HoldOut) -> "SyntheticSource":
        """Adds the training labels. With held-out ones, the model would train on their text."""
        is_plain = self.config.data.synthetic_style == "plain"
        if not train or is_plain or self.config.model.tokenizer != "characters":
            return self
        labels = map(self.vocab.clean, open_splits(train, val, how)[0].distinct_labels())
        return replace(self, texts=[*labels, *self.texts], packs=train)

    def render(self, count: int, seed: int) -> Iterator[Sample]:
        from raytrain_ocr.data.synth.rendering import render_lines  # matplotlib is slow to import.

        return render_lines(count, seed, self.config.data, self.dictionary, self.texts, self.vocab)

    def write(self, folder: Location, validation: bool, keep_images: bool = True) -> None:
        """Writes a pack. For validation it has fewer lines, from another seed."""
        data = self.config.data
        count = data.synthetic_samples
        count = min(count, MAX_VALIDATION_LINES) if validation else count
        write_pack(self.render(count, int(validation)), folder, SYNTHETIC, data, keep_images, count)

    def cached_pack(self, cache: Location, weight: float = 1.0, validation: bool = False) -> Pack:
        """Renders the lines into `cache`, unless they are there already."""
        origins = {source: state for pack in self.packs for source, state in pack.origins}
        folder = cache_folder(cache, self._state(validation))
        if begin_pack(folder, origins):
            self.write(folder, validation)
        return Pack(SYNTHETIC, folder, weight, origins=tuple(origins.items()))

    def _state(self, validation: bool) -> str:
        """Returns a text that changes whenever the lines would."""
        from raytrain_ocr.data.synth.fonts import files_in

        data, vocab = self.config.data, self.vocab
        # System fonts are left out, so that installing one does not change a started run's data.
        places = [place for place in data.synthetic_fonts if place != "system"]
        fonts = [file.name for place in places for file in files_in(place)]
        style = (data.synthetic_style, data.synthetic_fonts, fonts, vocab.direction, data.space)
        state = repr((data.synthetic_samples, validation, self.dictionary, self.texts, style))
        if vocab.bidi and any(map(has_right_to_left, [*self.texts, *(self.dictionary or ())])):
            state += " bidi"
        return state
