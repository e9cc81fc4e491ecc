"""The keys of the encoder-decoders of `transformers`, and how they are opened."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_serializer, model_validator

from raytrain_ocr.config.family import PretrainedConfig
from raytrain_ocr.config.registry import register_family
from raytrain_ocr.config.sections import Beam, ImageConfig, Section, Side
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.hub import Repository
from raytrain_ocr.files.location import Location
from raytrain_ocr.models.transformers.subwords import SubwordVocabulary
from raytrain_ocr.text.vocab import Vocabulary

if TYPE_CHECKING:
    from raytrain_ocr.networks.recognizer import Recognizer
    from raytrain_ocr.runs.checkpoint import Checkpoint

CONFIG = "config.json"
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
TEXTELLER = Repository(
    "OleehyO/TexTeller",
    "7b96df06b9d81cdb129c3bef68b7250bc3e2b0ea",
    short_name="texteller",
    files=(CONFIG, "generation_config.json", "model.safetensors", *_TOKENIZER),
)


class Processor(Section):
    """`model.image.processor`: what a model does to an image, if it is more than stretching."""

    kind: Literal["crop", "donut", "nougat", "texteller"]
    grey: bool = False
    before_crop: tuple[Side, Side] | Side | None = None  # A size, or that of the shortest side.
    crop_margin: bool = False
    align_long_axis: bool = False


class ProcessedImage(ImageConfig):
    processor: Processor | None = None

    def own_resizing(self, pixels: Any) -> Any:
        from raytrain_ocr.models.transformers.resizing import resize

        return self.processor and resize(pixels, self.processor, self.sizes[0], self.resample)

    @model_validator(mode="after")
    def _check_processor(self) -> Self:
        if self.processor and (self.fit, self.widen) != ("stretch", 1):
            raise ValueError(
                "this model resizes images in its own way, so it takes no fit or widen"
            )
        return self

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: Any) -> dict[str, Any]:
        return {k: v for k, v in serialize(self).items() if k != "processor" or self.processor}


@register_family({"trocr": {}, "texteller": {}, "transformers": {}})
class TransformersConfig(PretrainedConfig):
    """A `VisionEncoderDecoderModel`: any encoder of images, and any decoder of subwords.

    TrOCR (https://arxiv.org/abs/2109.10282) and TexTeller (https://github.com/OleehyO/TexTeller)
    have names of their own.
    """

    OPTIM: ClassVar = {"name": "adamw", "lr": 2e-5, "weight_decay": 0.0}
    LR_SCALE = 0.015  # This centres the range on that rate.
    REQUIRES = ("transformers",)
    OWN_VOCABULARY = True
    PUBLISHED = (TEXTELLER,)
    FILES = "a VisionEncoderDecoderModel of transformers, such as TrOCR"

    image: ProcessedImage
    tokenizer: Literal["characters", "latex"] = "characters"  # It is what the metrics count.
    max_tokens: Annotated[int, Field(ge=2)] = 128
    beam: Beam = 1

    @property
    def augmentation(self) -> str:
        return "formula" if self.tokenizer == "latex" else "light"

    def build(self, vocab: Vocabulary) -> "Recognizer":
        from raytrain_ocr.models.transformers.model import EncoderDecoder

        return EncoderDecoder(self, vocab)

    def vocabulary(self, tokens: Iterable[str] = ()) -> Vocabulary:
        """Returns the pretrained tokenizer, which takes no other `tokens`."""
        return SubwordVocabulary(
            (), self.tokenizer, normalize=self.normalize_labels, definition=self.definition
        )

    @classmethod
    def locate(cls, place: Location) -> Location | None:
        return place if not place.remote and _network_in(place / CONFIG) else None

    @classmethod
    def load(cls, place: Location) -> "Checkpoint":
        from raytrain_ocr.models.transformers.loading import load

        return load(place.uri, place, _network_in(place / CONFIG))

    @classmethod
    def load_repository(
        cls, repository: Repository, get: Callable[[str], Location | None]
    ) -> "Checkpoint | None":
        if not ((file := get(CONFIG)) and (network := _network_in(file))):
            return None
        from raytrain_ocr.models.transformers.loading import load

        return load(repository.name, repository.location, network, repository.revision)


def _network_in(file: Location) -> dict[str, Any]:
    """Returns the content of a config.json of this family. Any other file gives none."""
    with suppress(OSError, InputError, ValueError, LookupError, TypeError, RecursionError):
        if (network := json.loads(file.read()))["model_type"] == "vision-encoder-decoder":
            return dict(network)
    return {}
