"""The recognisers."""

from collections.abc import Callable
from typing import Any

from raytrain_ocr.config import ModelConfig, SvtrConfig, VitConfig
from raytrain_ocr.models.recognizer import Recognizer
from raytrain_ocr.models.svtr.model import Svtr
from raytrain_ocr.models.vit.model import Vit
from raytrain_ocr.vocab import Vocabulary

_FAMILIES: dict[type, Callable[[Any, Vocabulary], Recognizer]] = {SvtrConfig: Svtr, VitConfig: Vit}


def build_model(config: ModelConfig, vocab: Vocabulary) -> Recognizer:
    return _FAMILIES[type(config)](config, vocab)
