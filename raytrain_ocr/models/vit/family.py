"""The keys and the presets of the ViT encoder-decoder."""

from itertools import product
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from raytrain_ocr.config.family import RecognizerConfig
from raytrain_ocr.config.registry import register_family
from raytrain_ocr.config.sections import Beam, ImageConfig, Positive, Share
from raytrain_ocr.interop.peer_file import PeerFile, Translation
from raytrain_ocr.text.vocab import Tokenizer, Vocabulary

if TYPE_CHECKING:
    from raytrain_ocr.networks.recognizer import Recognizer

_SIZES = list(product((32, 48, 64, 96, 192), (96, 192, 288, 384, 512, 672)))


@register_family({"vit": {}, "vit-hybrid": {"stem": [32, 64], "backbone": [2, 3, 7]}})
class VitConfig(RecognizerConfig):
    """A Vision Transformer encoder with an autoregressive decoder.

    See https://arxiv.org/abs/2010.11929
    """

    TASK_KEYS = ("max_tokens", "ctc_weight", "label_smoothing", "drop_path")

    tokenizer: Tokenizer = "latex"
    image: ImageConfig = ImageConfig(sizes=_SIZES, fit="keep", channels=1, normalize="standard")
    stem: list[PositiveInt] = Field(default_factory=list)
    backbone: list[PositiveInt] = Field(default_factory=list)
    patch: PositiveInt = 16
    dim: Annotated[int, Field(gt=0, multiple_of=4)] = 256
    heads: PositiveInt = 8
    head_dim: PositiveInt = 64
    encoder_depth: NonNegativeInt = 4
    decoder_depth: PositiveInt = 4
    mlp_ratio: Positive = 4.0
    max_tokens: Annotated[int, Field(ge=2, le=8192)] = 512
    drop_path: Share = 0.0
    label_smoothing: Share = 0.1
    ctc_weight: Annotated[float, Field(ge=0)] = 0.3
    beam: Beam = 1

    @property
    def convolution_stride(self) -> int:
        return int(2 ** (len(self.stem) + max(len(self.backbone) - 1, 0)))

    def build(self, vocab: Vocabulary) -> "Recognizer":
        from raytrain_ocr.models.vit.model import Vit

        return Vit(self, vocab)

    @classmethod
    def from_peer(cls, peer: PeerFile, dictionary: str | None) -> Translation | None:
        from raytrain_ocr.models.vit.peer_config import translate_pix2tex

        return Translation(translate_pix2tex(peer)) if "max_seq_len" in peer.values else None

    @model_validator(mode="after")
    def _check_patch_size(self) -> Self:
        if self.patch % self.convolution_stride:
            raise ValueError(
                f"model.patch must be a multiple of {self.convolution_stride}, "
                "the stride of model.stem and model.backbone"
            )
        if any(side % self.patch for size in self.image.sizes for side in size):
            raise ValueError(f"model.image.sizes must be multiples of model.patch, {self.patch}")
        return self
