"""The recognition networks, and the decoders that turn their outputs into text."""

from collections.abc import Callable
from typing import Any, NamedTuple

from raytrain_ocr.checkpoint import WEIGHTS, Checkpoint
from raytrain_ocr.config import (
    ModelConfig,
    PluginConfig,
    PpocrConfig,
    SvtrConfig,
    TrocrConfig,
    VitConfig,
)
from raytrain_ocr.decoding.ctc import CtcDecoder
from raytrain_ocr.decoding.decoded import TextDecoder
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.models.ctc.recognizer import CtcRecognizer
from raytrain_ocr.models.plugin import PluginRecognizer
from raytrain_ocr.models.ppocr.model import Ppocr
from raytrain_ocr.models.recognizer import Recognizer
from raytrain_ocr.models.svtr.model import Svtr
from raytrain_ocr.models.trocr import Trocr
from raytrain_ocr.models.vit.beam_search import BeamSearchDecoder
from raytrain_ocr.models.vit.model import Vit
from raytrain_ocr.vocab import Vocabulary


class _Family(NamedTuple):
    network: Callable[[Any, Vocabulary], Recognizer]  # Takes the config and the vocabulary.
    decoder: Callable[[Any, LanguageModel], TextDecoder]  # Takes the network and the language.


def _ctc_decoder(model: CtcRecognizer, language: LanguageModel) -> TextDecoder:
    return CtcDecoder(model.config, model.vocab, language)


_FAMILIES: dict[type, _Family] = {
    SvtrConfig: _Family(Svtr, _ctc_decoder),
    PpocrConfig: _Family(Ppocr, _ctc_decoder),
    PluginConfig: _Family(PluginRecognizer, _ctc_decoder),
    TrocrConfig: _Family(Trocr, lambda trocr, _: trocr.generate),
    VitConfig: _Family(Vit, lambda vit, _: BeamSearchDecoder(vit.decoder, vit.config, vit.vocab)),
}


def build_model(config: ModelConfig, vocab: Vocabulary) -> Recognizer:
    """Builds the network that `config` describes, with random weights."""
    return _FAMILIES[type(config)].network(config, vocab)


def load_model(saved: Checkpoint, config: ModelConfig | None = None) -> Recognizer:
    """Returns the checkpoint's network for prediction. `config` may replace its `model` section."""
    model = build_model(config or saved.config.model, saved.vocab).eval()
    model.load_state_dict(saved.tensors(WEIGHTS))
    return model


def build_decoder(model: Recognizer, language: LanguageModel | None = None) -> TextDecoder:
    """Builds the decoder that turns the outputs of `model` into text.

    Args:
        model: The network. Its config gives the beam width and the weight of the n-grams.
        language: The n-grams and the lexicon that guide CTC decoding. Other decoders use neither.

    Returns:
        A callable, to be used as `decoder(model.infer(images))`.
    """
    return _FAMILIES[type(model.config)].decoder(model, language or LanguageModel())
