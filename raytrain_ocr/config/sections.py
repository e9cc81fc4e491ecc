"""The base of every config section, the types that they share, and `model.image`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

Share = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
Pair = tuple[PositiveInt, PositiveInt]
Side = Annotated[int, Field(ge=4, le=4096)]
Beam = Annotated[int, Field(ge=1, le=64)]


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

    def own_resizing(self, pixels: Any) -> Any:
        """Returns None, which leaves an image to `fit` and `resample`.

        A family with its own preparation subclasses this section, and returns the uint8 pixels,
        (height, width, channels), at a size that fits its one canvas. It must not use PyTorch.
        """
        return None

    @model_validator(mode="after")
    def _check_channels(self) -> Self:
        if self.channels == 2:
            raise ValueError("channels must be 1 (grey) or 3 (colour)")
        return self
