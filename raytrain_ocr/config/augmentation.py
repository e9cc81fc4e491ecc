"""The strength of each augmentation, and `register_augmentation`."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, ValidationInfo, model_validator

from raytrain_ocr.config.sections import Section
from raytrain_ocr.plugins.registry import AUGMENTATIONS, how_to_allow


class Strength(NamedTuple):
    """The largest amount of each built-in augmentation. Each is applied to half of the samples."""

    shrink: float = 0  # As a fraction of the height.
    slant: float = 0  # Horizontal shear, as a fraction of the height.
    tilt: float = 0  # The rise from one end of the line to the other, as a fraction of the height.
    blur: float = 0  # 1 is a 3x3 mean filter. The image is sharpened as often as it is blurred.
    gamma: float = 0  # The logarithm of the exponent.
    noise: float = 0  # As a fraction of the image's own contrast.
    ink: float = 0  # 1 makes strokes a pixel thicker or thinner.
    fade: float = 0  # The fraction of its contrast that one end of the line loses.
    compression: float = 0  # JPEG's quantisation step, as a fraction of the contrast.


# The values of `data.augment`.
STRENGTHS = {
    "light": Strength(shrink=0.2, slant=0.15, tilt=0.12, blur=0.9, gamma=0.6, noise=0.2),
    "strong": Strength(shrink=0.3, slant=0.4, tilt=0.35, blur=1.0, gamma=0.9, noise=0.4),
    "document": Strength(0.2, 0.15, 0.12, 0.9, 0.6, 0.2, ink=0.8, fade=0.6, compression=1.0),
    "scene": Strength(0.3, 0.4, 0.35, 1.0, 0.9, 0.4, ink=0.8, fade=0.7, compression=1.5),
    # This one is mild, because sizes and baselines carry meaning in a formula, and its strokes are
    # one pixel wide.
    "formula": Strength(0.1, 0.03, 0.03, 0.5, 0.4, 0.1, ink=0.3, fade=0.3, compression=0.5),
    "none": Strength(),
}

_UpToOne = Annotated[float, Field(ge=0, le=1)] | Literal["auto"]
_UpToTen = Annotated[float, Field(ge=0, le=10)] | Literal["auto"]


class StrengthConfig(Section):
    """`data.augment_strength`. `auto` is the value of `data.augment`. Extra keys are plugins'."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Annotated[float, Field(ge=0)]] = Field(init=False)

    shrink: _UpToOne = "auto"
    slant: _UpToOne = "auto"
    tilt: _UpToOne = "auto"
    blur: _UpToTen = "auto"
    gamma: _UpToTen = "auto"
    noise: _UpToTen = "auto"
    ink: _UpToOne = "auto"
    fade: _UpToOne = "auto"
    compression: _UpToTen = "auto"

    @property
    def of_plugins(self) -> dict[str, float]:
        """The plugins' augmentations that are turned on, in the order of their names."""
        return {name: value for name, value in sorted(self.__pydantic_extra__.items()) if value}

    def over(self, preset: str) -> Strength:
        given = {name: value for name, value in self if name in Strength._fields}
        return STRENGTHS[preset]._replace(**{k: v for k, v in given.items() if v != "auto"})

    @model_validator(mode="after")
    def _check_names(self, info: ValidationInfo) -> Self:
        # A stored config must open without the plugins that it was trained with.
        unknown = [name for name in self.__pydantic_extra__ if name not in AUGMENTATIONS]
        if unknown and info.context and info.context["is_new"]:
            raise ValueError(unknown_augmentation(unknown[0]))
        return self


def unknown_augmentation(name: str) -> str:
    known = ", ".join([*Strength._fields, *AUGMENTATIONS])
    return f"{name!r} is not one of {known}. If a plugin has it, {how_to_allow()}"


def register_augmentation(name: Any = None, /) -> Any:
    """Registers an augmentation, which `data.augment_strength.NAME` turns on.

    It decorates a function `(images, strength, draws)` that returns images of the same shape.
    `images` is (batch, channels, height, width), with floats from 0 to 255, and `draws` has 8
    uniform random numbers for each image. If the function has an argument named `extents`, that
    receives (batch, 2): the height and the width that are not padding.

    Args:
        name: By default, that of the function.
    """

    def checked(function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function)
        try:
            signature.bind(0, 0, 0, **dict.fromkeys(signature.parameters.keys() & {"extents"}))
        except TypeError:
            raise ValueError("it must take the arguments (images, strength, draws)") from None
        return function

    return AUGMENTATIONS.register(name, Strength._fields, checked)
