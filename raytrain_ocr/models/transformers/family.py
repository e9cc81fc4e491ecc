"""The keys of the encoder-decoders of `transformers`, and how they are opened."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from raytrain_ocr.config.family import PretrainedConfig
from raytrain_ocr.config.registry import register_family
from raytrain_ocr.config.sections import Beam
from raytrain_ocr.files.hub import Repository
from raytrain_ocr.files.location import Location
from raytrain_ocr.models.transformers.subwords import SubwordVocabulary
from raytrain_ocr.text.vocab import Vocabulary

if TYPE_CHECKING:
    from raytrain_ocr.networks.recognizer import Recognizer
    from raytrain_ocr.runs.checkpoint import Checkpoint

CONFIG = "config.json"


@register_family({"trocr": {}})
class TrocrConfig(PretrainedConfig):
    """TrOCR: a ViT encoder and a decoder of subwords (https://arxiv.org/abs/2109.10282)."""

    OPTIM: ClassVar = {"name": "adamw", "lr": 2e-5, "weight_decay": 0.0}
    LR_SCALE = 0.015  # This centres the range on that rate.
    REQUIRES = ("transformers",)
    OWN_VOCABULARY = True
    FILES = "a TrOCR"

    tokenizer: Literal["characters"] = "characters"
    max_tokens: Annotated[int, Field(ge=2)] = 128
    beam: Beam = 1

    def build(self, vocab: Vocabulary) -> "Recognizer":
        from raytrain_ocr.models.transformers.model import Trocr

        return Trocr(self, vocab)

    def vocabulary(self, tokens: Iterable[str] = ()) -> Vocabulary:
        """Returns the pretrained tokenizer. It can spell any text, so it takes no `tokens`."""
        return SubwordVocabulary((), normalize=self.normalize_labels, definition=self.definition)

    @classmethod
    def locate(cls, place: Location) -> Location | None:
        from raytrain_ocr.models.transformers.loading import is_config

        return place if not place.remote and is_config(place / CONFIG) else None

    @classmethod
    def load(cls, place: Location) -> "Checkpoint":
        from raytrain_ocr.models.transformers.loading import load

        return load(place.uri, place)

    @classmethod
    def load_repository(
        cls, repository: Repository, get: Callable[[str], Location | None]
    ) -> "Checkpoint | None":
        from raytrain_ocr.models.transformers.loading import is_config, load

        if (config := get(CONFIG)) and is_config(config):
            return load(repository.name, repository.location, repository.revision)
        return None
