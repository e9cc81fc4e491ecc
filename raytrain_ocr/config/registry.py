"""The registry of families, which turns a `model` section into the class of its family."""

import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, NoReturn, TypeVar

from pydantic import ConfigDict, Field, create_model, model_serializer

from raytrain_ocr.config.family import CtcConfig, PretrainedConfig, RecognizerConfig
from raytrain_ocr.config.sections import Section
from raytrain_ocr.errors import InputError
from raytrain_ocr.plugins.registry import MODELS, SCRIPT, how_to_allow, is_built_in
from raytrain_ocr.plugins.shipping import Shipment
from raytrain_ocr.text.vocab import Vocabulary

F = TypeVar("F", bound=type[RecognizerConfig])

AUTO = "auto"  # As `model.name`, it stands for the network of `train.init_from`.
DEFAULT_MODEL = "svtrv2-tiny"


class Preset(NamedTuple):
    """What a `model.name` stands for."""

    family: type[RecognizerConfig]
    keys: Mapping[str, Any]

    def section(self, given: Mapping[str, Any]) -> RecognizerConfig:
        images = self.keys.get("image", {}), given.get("image", {})
        image = images[1]
        if isinstance(image, dict):
            # An image with sizes of its own is whole, and takes nothing from the default one.
            is_whole = "sizes" in images[0] or issubclass(self.family, PretrainedConfig)
            usual = {} if is_whole else self.family.model_fields["image"].default
            image = dict(usual) | images[0] | image
        return self.family.model_validate({**self.keys, **given, "image": image})


def register_family(presets: Mapping[str, Mapping[str, Any]]) -> Callable[[F], F]:
    """Registers a family of models. It decorates the class of their `model` section.

    Args:
        presets: Each name that `model.name` may have, with the keys in which it differs from the
            defaults of the class.
    """
    module = sys._getframe(1).f_globals.get("__name__", SCRIPT)

    def decorate(family: F) -> F:
        for name, keys in presets.items():
            add_preset(name, module, family.__qualname__, partial(Preset, family, keys))
        return family

    return decorate


def add_preset(name: str, module: str, definition: str, make: Callable[[], Preset]) -> None:
    """Registers one name. A plugin's family gets the key `plugin`, which names its module."""

    def checked() -> Preset:
        family, keys = make()
        if missing := sorted(getattr(family, "__abstractmethods__", ())):
            raise ValueError(f"it lacks the method `{missing[0]}`")
        if not is_built_in(module):
            bases: Any = FromPlugin, family
            family = create_model(family.__name__, __base__=bases)
            keys = {**keys, "plugin": module}
        preset = Preset(family, keys)
        if not issubclass(family, PretrainedConfig):
            preset.section({"name": name})
        return preset

    taken = [] if is_built_in(module) else [n for n, e in _all().items() if is_built_in(e.module)]
    MODELS.add(name, module, definition, [*taken, AUTO], checked)


def presets() -> dict[str, Preset]:
    return {name: entry.value for name, entry in _all().items()}


def families() -> list[type[RecognizerConfig]]:
    return list(dict.fromkeys(preset.family for preset in presets().values()))


def is_pretrained(name: object) -> bool:
    preset = presets().get(str(name))
    return preset is not None and issubclass(preset.family, PretrainedConfig)


def preset_of(name: object) -> RecognizerConfig | None:
    """Returns the defaults of a model that is trained from scratch."""
    preset = None if is_pretrained(name) else presets().get(str(name))
    return preset and preset.section({"name": name})


def model_section(given: Mapping[str, Any]) -> RecognizerConfig:
    """Validates a `model` section, and fills it in from its preset. It imports no plugin."""
    name = str(given.get("name", DEFAULT_MODEL))
    if name == AUTO or (is_pretrained(name) and "definition" not in given):
        return InheritedConfig(name=name, changes={k: v for k, v in given.items() if k != "name"})
    if preset := presets().get(name):
        # A model may have moved to another module, or into the package, since it was stored.
        own = {key: value for key, value in given.items() if key != "plugin"}
        return preset.section(own | {"name": name})
    if "plugin" in given:
        return (_MissingCtcPlugin if "ngram" in given else MissingPlugin).model_validate(given)
    raise ValueError(
        f"model.name {name!r} is not one of {', '.join([*presets(), AUTO])}. If a plugin has it, "
        f"{how_to_allow()}"
    )


@cache
def _all() -> Any:
    for file in sorted((Path(__file__).parents[1] / "models").glob("*/family.py")):
        import_module(f"raytrain_ocr.models.{file.parent.name}.family")
    return MODELS


class InheritedConfig(RecognizerConfig):
    """A `model` section whose network comes from `train.init_from`, until that has been opened."""

    OPTIM: ClassVar[dict[str, Any]] = {}

    changes: dict[str, Any]  # The keys that the section sets. They apply to the source's model.

    def build(self, vocab: Vocabulary) -> NoReturn:
        raise InputError(f"model.name={self.name} has no network until train.init_from is opened.")

    @model_serializer
    def _serialize_as_given(self) -> dict[str, Any]:
        return {"name": self.name} | self.changes


class FromPlugin(Section):
    plugin: Annotated[str, Field(pattern=r"^\w+(\.\w+)*$")]  # The module that registers it.

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker can unpickle the section only once it has the plugin, so that goes with it."""
        return _unpickle, (Shipment.pack(), self.model_dump())


def _unpickle(plugins: Shipment, section: dict[str, Any]) -> RecognizerConfig:
    plugins.install()
    return model_section(section)


class MissingPlugin(FromPlugin, RecognizerConfig):
    """A stored model whose plugin has not been imported. Its run can be listed, but not used."""

    model_config = ConfigDict(extra="allow")

    def build(self, vocab: Vocabulary) -> NoReturn:
        if self.plugin == SCRIPT:
            raise InputError(
                f"The model {self.name!r} was defined in a script or a notebook. Register it again "
                f"in Python, or move it to a module and {how_to_allow()}."
            )
        raise InputError(
            f"The model {self.name!r} needs the plugin {self.plugin}. A stored model never imports "
            f"code by itself. If you trust that plugin, {how_to_allow(self.plugin)}."
        )


class _MissingCtcPlugin(MissingPlugin, CtcConfig):
    """It has the keys of decoding, since the export of such a model needs no plugin."""


def require_plugin(config: RecognizerConfig) -> None:
    """Lets a caller report a missing plugin before it does other work."""
    if isinstance(config, MissingPlugin):
        config.build(config.vocabulary())
