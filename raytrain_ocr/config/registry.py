"""The registry of families, which turns a `model` section into the class of its family."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, NoReturn, TypeVar

from pydantic import ConfigDict, Field, ValidationError, model_serializer

from raytrain_ocr.config.family import CtcConfig, PretrainedConfig, RecognizerConfig
from raytrain_ocr.errors import InputError
from raytrain_ocr.plugins.registry import MODELS, SCRIPT, Registry, how_to_allow
from raytrain_ocr.text.vocab import Vocabulary

F = TypeVar("F", bound=type[RecognizerConfig])

AUTO = "auto"  # As `model.name`, it stands for the network of `train.init_from`.
DEFAULT_MODEL = "svtrv2-tiny"


class Preset(NamedTuple):
    """What a `model.name` stands for."""

    family: type[RecognizerConfig]
    keys: Mapping[str, Any]  # Those that differ from the defaults of the class.

    @classmethod
    def checked(cls, family: Any, keys: Mapping[str, Any]) -> "Preset":
        """Raises ValueError unless the class is a whole family, and the keys suit it."""
        if not (isinstance(family, type) and issubclass(family, RecognizerConfig)):
            raise ValueError("it must be a subclass of CtcConfig or RecognizerConfig")
        if missing := sorted(family.__abstractmethods__):
            raise ValueError(f"it lacks the method `{missing[0]}`")
        # This key tells a stored CTC model from another, when its plugin is missing.
        if "ngram" in family.model_fields and not issubclass(family, CtcConfig):
            raise ValueError("only a CtcConfig may have the key `ngram`")
        if taken := [key for key in family.model_fields if hasattr(RecognizerConfig, key)]:
            raise ValueError(f"model.{taken[0]} has another meaning. Rename it")
        preset = cls(family, keys)
        try:
            if not issubclass(family, PretrainedConfig):  # Its section comes from its base.
                preset.section({"name": ""})
        except ValidationError as failure:
            error = failure.errors()[0]
            key = ".".join(map(str, ("model", *error["loc"])))
            raise ValueError(f"its default for {key} is invalid ({error['msg']})") from None
        return preset

    def section(self, given: Mapping[str, Any]) -> RecognizerConfig:
        image = given.get("image", {})
        if isinstance(image, dict):
            field = self.family.model_fields["image"]
            usual = {} if field.is_required() else field.default
            image = dict(usual) | dict(self.keys.get("image", {})) | image
        return self.family.model_validate({**self.keys, **given, "image": image})


def register_family(presets: str | Mapping[str, Mapping[str, Any]]) -> Callable[[F], F]:
    """Registers a family of models, which `model.name` can then select.

    It decorates the class of their `model` section: a subclass of `CtcConfig` or
    `RecognizerConfig`. Each field is a key, and its method `build` returns the network.

    Args:
        presets: The model's name. Or several names, each with the keys in which it differs from
            the defaults of the class.
    """
    decorators = []
    for name, keys in ({presets: {}} if isinstance(presets, str) else presets).items():
        decorators.append(models().register(name, [AUTO], partial(Preset.checked, keys=keys)))

    def decorate(family: F) -> F:
        for register in decorators:
            register(family)
        return family

    return decorate


@cache
def models() -> Registry[Preset]:
    """Returns the registry, once the family in each folder of `models/` has registered."""
    for folder in import_module("raytrain_ocr.models").__path__:
        for file in sorted(Path(folder).glob("*/family.py")):
            import_module(f"raytrain_ocr.models.{file.parent.name}.family")
    return MODELS


def presets() -> dict[str, Preset]:
    """The order does not depend on which family was imported first. Those of plugins are last."""
    entries = sorted(models().items(), key=lambda item: (bool(item[1].plugin), item[1].module))
    return {name: entry.value for name, entry in entries}


def families() -> list[type[RecognizerConfig]]:
    return list(dict.fromkeys(preset.family for preset in presets().values()))


def is_pretrained(name: object) -> bool:
    entry = models().get(str(name))
    return entry is not None and issubclass(entry.value.family, PretrainedConfig)


def preset_of(name: object) -> RecognizerConfig | None:
    """Returns the defaults of a model that is trained from scratch."""
    is_known = str(name) in models() and not is_pretrained(name)
    return model_section({"name": name}) if is_known else None


def model_section(given: Mapping[str, Any]) -> RecognizerConfig:
    """Validates a `model` section, and fills it in from its preset. It imports no plugin."""
    name = str(given.get("name", DEFAULT_MODEL))
    if name == AUTO or (is_pretrained(name) and "definition" not in given):
        return InheritedConfig(name=name, changes={k: v for k, v in given.items() if k != "name"})
    if entry := models().get(name):
        # A model may have moved to another module, or into the package, since it was stored.
        return entry.value.section({**given, "name": name, "plugin": entry.plugin})
    if given.get("plugin"):
        return (_MissingCtcPlugin if "ngram" in given else MissingPlugin).model_validate(given)
    raise ValueError(
        f"model.name {name!r} is not one of {', '.join([*presets(), AUTO])}. A family needs "
        "@register_family. If a plugin has it, "
        f"{how_to_allow()}"
    )


class InheritedConfig(RecognizerConfig):
    """A `model` section whose network comes from `train.init_from`, until that has been opened."""

    OPTIM: ClassVar[dict[str, Any]] = {}

    changes: dict[str, Any]  # The keys that the section sets. They apply to the source's model.

    @property
    def augmentation(self) -> str:
        return AUTO

    def build(self, vocab: Vocabulary) -> NoReturn:
        raise InputError(f"model.name={self.name} has no network until train.init_from is opened.")

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: Any) -> dict[str, Any]:
        return {"name": self.name} | self.changes


class MissingPlugin(RecognizerConfig):
    """A stored model whose plugin has not been imported. Its run can be listed, but not used."""

    model_config = ConfigDict(extra="allow")

    plugin: Annotated[str, Field(pattern=r"^\w+(\.\w+)*$")]  # A message puts it in a command.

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

    model_config = MissingPlugin.model_config


def require_plugin(config: RecognizerConfig) -> None:
    """Lets a caller report a missing plugin before it does other work."""
    if isinstance(config, MissingPlugin):
        config.build(config.vocabulary())
