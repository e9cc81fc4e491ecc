"""The interface behind which the Reader runs a network, with PyTorch or with ONNX Runtime."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.config import Config, CtcConfig, flatten, with_overrides, with_values
from raytrain_ocr.config.loading import parse_overrides
from raytrain_ocr.data.images import Pixels
from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.data.text_files import read_corpus, read_lexicon
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.decoding.calibration import Calibration
from raytrain_ocr.decoding.decoded import Outputs, TextDecoder
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.errors import InputError
from raytrain_ocr.inference.preparing import Preparer
from raytrain_ocr.text.vocab import Vocabulary

# These keys describe the training files. They are reset, because the Reader is given other files.
_TRAINING_FILE_KEYS = {
    "data.root": None,
    "data.corrections": None,
    "data.format": None,
    "data.columns": None,
    "data.encoding": "utf-8",
    "data.dictionary_encoding": "utf-8",
    "data.corpus": None,
    "data.lexicon": None,
}
# The keys that may be overridden after training.
OVERRIDABLE_KEYS = frozenset(
    {
        *_TRAINING_FILE_KEYS,
        "plugins",
        *("model.beam", "model.ngram", "model.ngram_weight", "model.image.scale", "cluster.device"),
    }
)


@dataclass
class Engine(ABC):
    """A network that is ready to predict, and what was stored with it."""

    name: str  # The checkpoint or the file.
    config: Config  # With the user's overrides.
    vocab: Vocabulary
    stored_language: LanguageModel = field(default_factory=LanguageModel)
    calibration: Calibration = field(default_factory=Calibration)
    seen: SeenImages = field(default_factory=SeenImages)
    stored_config: Config | None = None  # That of a checkpoint, without the overrides.
    overrides: Sequence[str] = ()
    warnings: Sequence[str] = ()  # Those that were logged as it opened. A report repeats them.

    # Whether each core runs batches of its own. If not, the caller's thread runs one at a time.
    is_concurrent = False
    on_gpu = False
    gpu_share = 1.0  # The part of its memory that the batches may use.
    decodes_on_host = True  # Whether its decoder runs no network, and is safe on any thread.
    chunk_size = 32  # The most images that are sorted into batches together.
    has_tokens = True  # Whether its decoder can describe each token.

    @cached_property
    def language(self) -> LanguageModel:
        """The n-grams and the lexicon: the stored ones, or those of the user's files."""
        texts, words = read_corpus(self.config.data), read_lexicon(self.config.data)
        return self.stored_language.fit(self.config.model, texts, words, self.vocab)

    @cached_property
    def decoder(self) -> TextDecoder:
        return self.build_decoder(self.language)

    @cached_property
    def preparer(self) -> Preparer:
        image = self.config.model.image
        batch_sizes = {canvas: self.batch_size(canvas) for canvas in image.sizes}
        is_ctc = isinstance(self.config.model, CtcConfig)
        return Preparer(image, self.vocab.tokenizer == "latex", batch_sizes, is_ctc)

    @abstractmethod
    def batch_size(self, canvas: Size) -> int:
        """Returns the most images of this canvas that go in one batch."""

    @abstractmethod
    def infer(self, pixels: Pixels, extents: NDArray[np.int64], alone: bool = False) -> Outputs:
        """Runs the network.

        Args:
            pixels: (batch, height, width, channels).
            extents: (batch, 2), the height and width that are not padding.
            alone: Whether no other batch runs at the same time, so that this may use every core.
        """

    @abstractmethod
    def build_decoder(self, language: LanguageModel) -> TextDecoder:
        """Builds the decoder that turns the outputs of `infer` into text."""


def reader_config(
    stored: Config,
    overrides: Iterable[str],
    allowed: frozenset[str] = OVERRIDABLE_KEYS,
    fixed_by: str = "training",
) -> Config:
    """Returns a stored config for use on other files, with overrides of the `allowed` keys."""
    device = "auto" if "cluster.device" in allowed else "cpu"
    stored = with_values(stored, _TRAINING_FILE_KEYS | {"cluster.device": device})
    config = with_overrides(stored, overrides := list(overrides))
    before, after = flatten(stored.model_dump()), flatten(config.model_dump())
    fixed = [key for key in after if after[key] != before.get(key) and key not in allowed]
    fixed += [key for key in flatten(parse_overrides(overrides)) if key not in OVERRIDABLE_KEYS]
    if fixed:
        raise InputError(
            f"{fixed[0]} cannot change after {fixed_by}. "
            f"These can: {', '.join(sorted(allowed & set(after)))}."
        )
    if config.model.image.scale != stored.model.image.scale and config.model.image.fit != "keep":
        raise InputError("This model does not use model.image.scale, because it resizes each line.")
    order = after.get("model.ngram")
    wants_new = config.data.corpus or order not in (0, before.get("model.ngram"))
    if wants_new and not (order and config.data.corpus):
        raise InputError("New n-grams need both model.ngram, such as 6, and text in data.corpus.")
    return config
