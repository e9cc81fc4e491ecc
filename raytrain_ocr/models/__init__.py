"""The recognisers."""

from collections.abc import Callable
from typing import Any

from raytrain_ocr.config import ModelConfig, SvtrConfig, VitConfig
from raytrain_ocr.models.ctc.decoding import CtcDecoder
from raytrain_ocr.models.ctc.language_model import LanguageModel
from raytrain_ocr.models.recognizer import Recognizer, TextDecoder
from raytrain_ocr.models.svtr.model import Svtr
from raytrain_ocr.models.vit.beam_search import BeamSearchDecoder
from raytrain_ocr.models.vit.model import Vit
from raytrain_ocr.vocab import Vocabulary

_FAMILIES: dict[type, Callable[[Any, Vocabulary], Recognizer]] = {SvtrConfig: Svtr, VitConfig: Vit}


def build_model(config: ModelConfig, vocab: Vocabulary) -> Recognizer:
    """Builds the network that `config` describes, with random weights."""
    return _FAMILIES[type(config)](config, vocab)


def build_decoder(model: Recognizer, language: LanguageModel | None = None) -> TextDecoder:
    """Builds the decoder that turns the outputs of `model` into text.

    Args:
        model: The network. Its config gives the beam width and the weight of the n-grams.
        language: The n-grams and the lexicon that guide CTC decoding. A ViT uses neither.

    Returns:
        A callable, to be used as `decoder(model.infer(images))`.
    """
    if isinstance(model, Vit):
        return BeamSearchDecoder(model.decoder, model.config, model.vocab)
    assert isinstance(model, Svtr)
    return CtcDecoder(model.config, model.vocab, language or LanguageModel())
