"""The `model` section: each family's architecture, and how images are resized for it.

docs/config.md and docs/models.md describe the keys.
"""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_serializer,
    model_validator,
)

from raytrain_ocr.subwords import SubwordVocabulary
from raytrain_ocr.unicode_text import Direction
from raytrain_ocr.vocab import Tokenizer, Vocabulary

Share = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
Margin = Annotated[float, Field(ge=0, lt=0.5)]
Pair = tuple[PositiveInt, PositiveInt]
Side = Annotated[int, Field(ge=4, le=4096)]
Beam = Annotated[int, Field(ge=1, le=64)]
Mixer = Literal["global", "local", "conv", "conv2", "residual"]


class Section(BaseModel):
    """The base of every config section. It is immutable, and rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ImageConfig(Section):
    """`model.image`: the size buckets, and how an image is fitted into one."""

    sizes: list[tuple[Side, Side]] = Field(min_length=1)
    fit: Literal["stretch", "round", "pad", "keep"] = "stretch"
    resample: Literal["auto", "linear", "bilinear", "bicubic"] = "auto"
    rotate_tall: Annotated[float, Field(ge=1)] | Literal["auto"] | None = "auto"
    scale: Positive = 1.0
    widen: Positive = 1.0
    channels: Annotated[int, Field(ge=1, le=3)] = 3
    normalize: Literal["symmetric", "standard"] = "symmetric"

    @property
    def rotation_ratio(self) -> float | None:
        """The ratio of height to width from which an image is rotated, or None for never.

        `auto` rotates nothing until `data.layout` has replaced it with a value.
        """
        return None if self.rotate_tall == "auto" else self.rotate_tall

    @model_validator(mode="after")
    def _check_channels(self) -> Self:
        if self.channels == 2:
            raise ValueError("channels must be 1 (grey) or 3 (colour)")
        return self


class RecognizerConfig(Section):
    """The keys that all model families share."""

    # What `auto` stands for in the `optim` section.
    OPTIM: ClassVar[dict[str, Any]] = {"name": "muon", "lr": 1e-3}

    name: str
    image: ImageConfig
    tokenizer: Tokenizer = "characters"
    direction: Direction | Literal["auto"] = "auto"
    bidi: bool | Literal["by_line"] = True
    normalize_labels: bool = True

    def vocabulary(self, tokens: Iterable[str] = ()) -> Vocabulary:
        """Returns a vocabulary of `tokens` with this model's tokenizer and text direction."""
        direction: Direction = "rtl" if self.direction == "rtl" else "ltr"
        bidi = bool(self.bidi) and self.tokenizer == "characters"
        rules = direction, bidi, self.normalize_labels, self.bidi == "by_line"
        return Vocabulary(tuple(tokens), self.tokenizer, *rules)


class InheritedConfig(RecognizerConfig):
    """A `model` section whose network comes from `train.init_from`, until that has been opened."""

    OPTIM: ClassVar[dict[str, Any]] = {}

    image: ImageConfig = ImageConfig(sizes=[(32, 32)])
    changes: dict[str, Any]  # The keys that the section sets. They apply to the source's model.

    @model_serializer
    def _serialize_as_given(self) -> dict[str, Any]:
        return {"name": self.name} | self.changes


class CtcConfig(RecognizerConfig):
    """The keys of decoding, for the families that are trained with CTC."""

    beam: Beam | Literal["auto"] = "auto"
    ngram: Annotated[int, Field(ge=0, le=10)] = 6
    ngram_weight: Annotated[float, Field(ge=0, le=10)] = 0.35


class RectifierConfig(Section):
    """`model.rectifier`: a thin-plate spline that straightens the text before the encoder.

    See RARE: https://arxiv.org/abs/1603.03915
    """

    size: tuple[Side, Side] = (32, 100)
    points: Annotated[int, Field(ge=4, le=200, multiple_of=2)] = 20
    margins: tuple[Margin, Margin] = (0.05, 0.05)
    align_corners: bool = True


class SvtrConfig(CtcConfig):
    """An SVTR or SVTRv2 encoder with a CTC head.

    See https://arxiv.org/abs/2205.00159 and https://arxiv.org/abs/2411.15858
    """

    dims: list[PositiveInt] = Field(min_length=1)
    depths: list[PositiveInt]
    heads: list[PositiveInt]
    mixers: list[Mixer]
    windows: list[Pair]
    strides: list[Pair]
    norm: Literal["pre", "post"]
    positions: bool
    head: Literal["pool", "columns", "context"]
    out_dim: PositiveInt = 192
    context_dim: Annotated[int, Field(gt=0, multiple_of=8)] = 256
    context_depth: PositiveInt = 2
    rectifier: RectifierConfig | None = None
    frames: PositiveInt | None = None
    mlp_ratio: Positive = 4.0
    drop_path: Share = 0.1
    dropout: Share = 0.1
    guidance: Annotated[float, Field(ge=0)] = 0.0

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        stages = len(self.dims)
        wanted = {"depths": stages, "heads": stages, "windows": stages, "strides": stages - 1}
        for key, length in (wanted | {"mixers": sum(self.depths)}).items():
            if len(getattr(self, key)) != length:
                raise ValueError(
                    f"model.{key} needs {length} entries for dims {self.dims} and depths "
                    f"{self.depths}, and has {len(getattr(self, key))}"
                )
        if any(dim % heads for dim, heads in zip(self.dims, self.heads, strict=True)):
            raise ValueError(f"model.heads {self.heads} must divide model.dims {self.dims}")
        if any(side % 2 == 0 for window in self.windows for side in window):
            raise ValueError("the sides of model.windows must be odd")
        if self.dims[0] < 2:
            raise ValueError("the first of model.dims must be 2 or more")
        return self


class VitConfig(RecognizerConfig):
    """A Vision Transformer encoder with an autoregressive decoder.

    See https://arxiv.org/abs/2010.11929
    """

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


class PretrainedConfig(RecognizerConfig):
    """The keys of the families whose network was converted from a pretrained model."""

    tokenizer: Literal["characters"] = "characters"
    # JSON that describes the network. It is long, so only checkpoints and exports store it.
    definition: str = Field(repr=False)
    # The share of the encoder's weights, from the input on, that is not trained.
    freeze_encoder: Annotated[float, Field(ge=0, le=1)] | bool = 0.0

    @model_validator(mode="after")
    def _check_image(self) -> Self:
        if self.image.channels != 3 or self.image.normalize != "symmetric":
            raise ValueError("a pretrained model needs image.channels=3 and normalize=symmetric")
        return self


class PpocrConfig(PretrainedConfig, CtcConfig):
    """A text recogniser of PaddleOCR, from PP-OCRv3 (https://arxiv.org/abs/2206.03001) on."""

    # Weight decay pulls weights towards 0, which is away from what they have learned.
    OPTIM: ClassVar[dict[str, Any]] = {"name": "muon", "lr": 1.2e-3, "weight_decay": 0.0}

    freeze_encoder: Annotated[float, Field(ge=0, le=1)] | bool = 0.44
    rehearsal: Annotated[float, Field(ge=0)] = 1.0


class TrocrConfig(PretrainedConfig):
    """TrOCR: a ViT encoder and a decoder of subwords (https://arxiv.org/abs/2109.10282)."""

    OPTIM: ClassVar[dict[str, Any]] = {"name": "adamw", "lr": 2e-5, "weight_decay": 0.0}

    max_tokens: Annotated[int, Field(ge=2)] = 128
    beam: Beam = 1

    def vocabulary(self, tokens: Iterable[str] = ()) -> Vocabulary:
        """Returns the pretrained tokenizer. It can spell any text, so it takes no `tokens`."""
        return SubwordVocabulary((), normalize=self.normalize_labels, definition=self.definition)


class PluginConfig(CtcConfig):
    """A plugin's model. The extra keys are its network's arguments. Reading it needs no plugin."""

    model_config = ConfigDict(extra="allow")

    plugin: Annotated[str, Field(pattern=r"^\w+(\.\w+)*$")]  # The module that registers it.


ModelConfig = SvtrConfig | VitConfig | PpocrConfig | TrocrConfig | PluginConfig | InheritedConfig
