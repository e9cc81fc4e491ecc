"""The keys of SVTR and SVTRv2, and what the rest of the package may ask of them."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from raytrain_ocr.config.family import CtcConfig
from raytrain_ocr.config.registry import register_family
from raytrain_ocr.config.sections import ImageConfig, Pair, Positive, Section, Share, Side
from raytrain_ocr.interop.peer_file import PeerFile, Translation
from raytrain_ocr.models.svtr.presets import PRESETS
from raytrain_ocr.text.vocab import Vocabulary

if TYPE_CHECKING:
    from raytrain_ocr.interop.configs import ImportedConfig
    from raytrain_ocr.networks.recognizer import Recognizer

Margin = Annotated[float, Field(ge=0, lt=0.5)]
Mixer = Literal["global", "local", "conv", "conv2", "residual"]


class RectifierConfig(Section):
    """`model.rectifier`: a thin-plate spline that straightens the text before the encoder.

    See RARE: https://arxiv.org/abs/1603.03915
    """

    size: tuple[Side, Side] = (32, 100)
    points: Annotated[int, Field(ge=4, le=200, multiple_of=2)] = 20
    margins: tuple[Margin, Margin] = (0.05, 0.05)
    align_corners: bool = True


@register_family(PRESETS)
class SvtrConfig(CtcConfig):
    """An SVTR or SVTRv2 encoder with a CTC head.

    See https://arxiv.org/abs/2205.00159 and https://arxiv.org/abs/2411.15858
    """

    TASK_KEYS = ("drop_path", "dropout")

    image: ImageConfig = ImageConfig(sizes=[(32, 100)])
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

    def build(self, vocab: Vocabulary) -> "Recognizer":
        from raytrain_ocr.models.svtr.model import Svtr

        return Svtr(self, vocab)

    @classmethod
    def from_peer(cls, peer: PeerFile, dictionary: str | None) -> Translation | None:
        from raytrain_ocr.models.svtr.peer_config import translate

        return translate(peer, dictionary)

    @classmethod
    def import_weights(cls, imported: "ImportedConfig", weights: str, out: str) -> list[str]:
        from raytrain_ocr.models.svtr.peer_weights import convert

        if not imported.peer.keys("Architecture."):
            return super().import_weights(imported, weights, out)
        return convert(imported, weights, out)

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
