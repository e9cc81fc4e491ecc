"""`register_model`, and the `model` section of a plugin's model."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pydantic import PydanticUserError, ValidationError, create_model
from pydantic_core import PydanticSerializationError

from raytrain_ocr.config.models import ModelConfig, PluginConfig, PpocrConfig, Section
from raytrain_ocr.config.presets import PRESETS, PRETRAINED
from raytrain_ocr.errors import InputError, first_line
from raytrain_ocr.plugins.registry import MODELS, SCRIPT, how_to_allow


class PluginModel(NamedTuple):
    network: Callable[..., Any]
    arguments: dict[str, Any]  # The type and the default of each.
    defaults: dict[str, Any]  # For the keys that all CTC models have.

    def settings(self, values: Mapping[str, Any]) -> Section:
        """Validates values as the network's arguments, and fills in its defaults."""
        return create_model("Settings", __base__=Section, **self.arguments).model_validate(values)

    def build(self, config: PluginConfig) -> Any:
        takes_image = "image" in inspect.signature(self.network).parameters
        arguments = dict(self.settings(config.model_extra or {}))
        return self.network(**arguments | ({"image": config.image} if takes_image else {}))

    def section(self, name: str, module: str, given: Mapping[str, Any]) -> PluginConfig:
        """Returns the `model` section with the `given` keys."""
        keys = self.defaults | dict(given) | {"name": name, "plugin": module}
        if isinstance(image := given.get("image", {}), dict):
            usual = PRESETS["svtrv2-nano"].image.model_dump()
            keys["image"] = usual | self.defaults.get("image", {}) | image
        own = {key: value for key, value in keys.items() if key not in PluginConfig.model_fields}
        return PluginConfig.model_validate(keys | self.settings(own).model_dump(mode="json"))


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

    def checked(network: Callable[..., Any]) -> PluginModel:
        try:
            model = PluginModel(network, _arguments_of(network), defaults)
            model.section("", SCRIPT, {})
        except ValidationError as failure:
            error = failure.errors()[0]
            key = ".".join(map(str, error["loc"]))
            raise ValueError(f"its default for model.{key} is invalid ({error['msg']})") from None
        except (PydanticUserError, PydanticSerializationError, NameError) as error:
            raise ValueError(
                "its arguments must have types that YAML can hold, such as int or list[float] "
                f"({first_line(error).partition('. ')[0]})"
            ) from None
        return model

    return MODELS.register(name, [*PRESETS, *PRETRAINED, "auto"], checked)


def _arguments_of(network: Callable[..., Any]) -> dict[str, Any]:
    arguments = {}
    for name, given in inspect.signature(network, eval_str=True).parameters.items():
        if name == "image" or given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
            continue
        if given.default is given.empty:
            raise ValueError(f"its argument `{name}` needs a default. Only `image` is passed to it")
        if name in PluginConfig.model_fields or name in PpocrConfig.model_fields:
            raise ValueError(f"model.{name} has another meaning. Rename that argument")
        annotation = (
            _type_of(given.default) if given.annotation is given.empty else given.annotation
        )
        arguments[name] = annotation, given.default
    return arguments


def _type_of(default: Any) -> Any:
    """Returns the type of an argument without an annotation. The config gives it as text."""
    if isinstance(default, list | tuple) and default:
        item = _type_of(default[0])
        return list[item] if isinstance(default, list) else tuple[item, ...]  # type: ignore[valid-type]
    return Any if default is None else type(default)


def require_plugin(config: ModelConfig) -> None:
    """Lets a caller report a missing plugin before it does other work."""
    if isinstance(config, PluginConfig):
        registered_model(config)


def registered_model(config: PluginConfig) -> PluginModel:
    """Raises InputError if the model's plugin has not been imported. It never imports it."""
    if entry := MODELS.get(config.name):
        model: PluginModel = entry.value
        return model
    if config.plugin == SCRIPT:
        raise InputError(
            f"The model {config.name!r} was defined in a script or a notebook. Register it again "
            f"in Python, or move it to a module and {how_to_allow()}."
        )
    raise InputError(
        f"The model {config.name!r} needs the plugin {config.plugin}. A stored model never imports "
        f"code by itself. If you trust that plugin, {how_to_allow(config.plugin)}."
    )


def preset_of(name: object) -> ModelConfig | None:
    """Returns the defaults of a built-in or registered model that is trained from scratch."""
    return PRESETS.get(str(name)) or plugin_section({"name": name})


def plugin_section(given: Mapping[str, Any]) -> PluginConfig | None:
    """Returns the `model` section if it is that of a plugin's model, imported or not."""
    name = str(given.get("name"))
    if entry := MODELS.get(name):
        model: PluginModel = entry.value
        return model.section(name, entry.module, given)
    is_stored = "plugin" in given and name not in (*PRESETS, *PRETRAINED, "auto")
    return PluginConfig.model_validate(given) if is_stored else None
