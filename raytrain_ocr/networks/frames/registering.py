"""`register_model`, which makes a family of any network that turns images into frames."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import PydanticUserError, create_model
from pydantic_core import PydanticSerializationError

from raytrain_ocr.config.family import CtcConfig, PretrainedConfig
from raytrain_ocr.config.registry import AUTO, Preset, models
from raytrain_ocr.errors import first_line
from raytrain_ocr.text.vocab import Vocabulary

if TYPE_CHECKING:
    from raytrain_ocr.networks.recognizer import Recognizer

_RESERVED = {*CtcConfig.model_fields, *PretrainedConfig.model_fields}


class FramesConfig(CtcConfig):
    """A subclass has the arguments of its network as keys."""

    NETWORK: ClassVar[Callable[..., Any]]

    def build(self, vocab: Vocabulary) -> "Recognizer":
        from raytrain_ocr.networks.frames.model import FramesRecognizer

        return FramesRecognizer(self, vocab)

    def build_encoder(self) -> Any:
        network = type(self).NETWORK
        names = inspect.signature(network).parameters
        return network(**{name: value for name, value in self if name in names})


def register_model(name: Any = None, /, **defaults: Any) -> Any:
    """Registers a network for text lines, which `model.name` can then select.

    It decorates a subclass of `nn.Module`, or a function that returns such a module. The module
    maps images, (batch, channels, height, width), to frames, (batch, frames, dim). The classifier
    and the CTC loss are added to it. Each argument becomes a `model` key, with its type and its
    default. An argument named `image` receives the `model.image` section.

    Args:
        name: By default, that of the class or function, in lower case.
        **defaults: Defaults for other `model` keys, such as `image={"channels": 3}`.
    """
    return models().register(name, [AUTO], lambda net: Preset.checked(_family_of(net), defaults))


def _family_of(network: Callable[..., Any]) -> type[FramesConfig]:
    try:
        family = create_model("Frames", __base__=FramesConfig, **_arguments_of(network))
        family(name="").model_dump(mode="json")
    except (PydanticUserError, PydanticSerializationError, NameError) as error:
        raise ValueError(
            "its arguments must have types that YAML can hold, such as int or list[float] "
            f"({first_line(error).partition('. ')[0]})"
        ) from None
    family.NETWORK = network
    return family


def _arguments_of(network: Callable[..., Any]) -> dict[str, Any]:
    arguments = {}
    for name, given in inspect.signature(network, eval_str=True).parameters.items():
        if name == "image" or given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
            continue
        if given.default is given.empty:
            raise ValueError(f"its argument `{name}` needs a default. Only `image` is passed to it")
        if name in _RESERVED:
            raise ValueError(f"model.{name} has another meaning. Rename that argument")
        is_typed = given.annotation is not given.empty
        arguments[name] = given.annotation if is_typed else _type_of(given.default), given.default
    return arguments


def _type_of(default: Any) -> Any:
    """Returns the type of an argument without an annotation. The config gives it as text."""
    if isinstance(default, list | tuple) and default:
        item = _type_of(default[0])
        return list[item] if isinstance(default, list) else tuple[item, ...]  # type: ignore[valid-type]
    return Any if default is None else type(default)
