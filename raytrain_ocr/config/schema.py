"""Every config key outside `model`, with its default. docs/config.md says what each means."""

import codecs
import math
import os
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, SupportsIndex

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from raytrain_ocr.config.augmentation import Strength, StrengthConfig
from raytrain_ocr.config.family import CtcConfig, RecognizerConfig
from raytrain_ocr.config.registry import InheritedConfig, model_section
from raytrain_ocr.config.sections import Positive, Section, Share
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.uris import redact, reject_credentials
from raytrain_ocr.plugins.shipping import Shipment

Auto = Literal["auto"]
Metric = Literal["cer", "accuracy", "bleu", "edit_distance", "token_accuracy"]
SYNTHETIC = "synthetic"
# How the teacher and the judges of `data suspects` are fine-tuned, as in experiments/finetune.yaml.
FINE_TUNING: dict[str, Any] = {
    "train.init_from": "ppocrv6-small",
    "train.steps": "auto",
    "train.batch_size": 8,
}


Place = Annotated[str, Field(min_length=1), AfterValidator(reject_credentials)]


class SourceConfig(Section):
    """One entry of `data.train` or `data.val`. It may be written as its path alone."""

    path: Place
    weight: Annotated[float, Field(gt=0, le=1000)] = 1.0
    root: Place | None = None
    format: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"path": os.fspath(given)} if isinstance(given, str | os.PathLike) else given

    @model_serializer(mode="wrap")
    def _serialize_shortest(self, _: Any) -> Any:
        fields = type(self).model_fields
        given = {name: value for name, value in self if value != fields[name].default}
        return given if len(given) > 1 else self.path


_ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Sources = Annotated[list[SourceConfig], Field(min_length=1), _ONE_OR_MORE]
Plugins = Annotated[list[Place], _ONE_OR_MORE]


class DataConfig(Section):
    train: Sources = Field(default_factory=lambda: [SourceConfig(path=SYNTHETIC)])
    val: Sources | None = None
    # The last two are the rules of 0.3.0 and 0.2.0, which the runs that they began keep.
    hold_out: Literal["runs", "lines", "images"] = "runs"
    unlabelled: Sources | None = None
    corrections: Annotated[list[Place], _ONE_OR_MORE] | None = None
    root: Place | None = None
    format: str | None = None
    columns: tuple[str, str] | None = None
    encoding: str = "utf-8"
    dictionary: Place | None = None
    dictionary_encoding: str = "utf-8"
    keep_dictionary: bool = True
    space: bool | Auto = "auto"
    augment: Literal["light", "strong", "document", "scene", "formula", "none", "auto"] = "auto"
    augment_strength: StrengthConfig = StrengthConfig()
    cache_gib: Annotated[float, Field(ge=0)] = 2.0
    max_unreadable: Annotated[float, Field(ge=0, le=1)] = 0.05
    corpus: Place | None = None
    lexicon: Place | None = None
    synthetic_samples: PositiveInt = 16_000
    synthetic_share: Share = 0.0
    synthetic_style: Literal["document", "scene", "plain"] = "document"
    synthetic_fonts: Annotated[list[Place], _ONE_OR_MORE] = Field(
        ["bundled", "system"], min_length=1
    )

    @property
    def strength(self) -> Strength:
        """The strength of each built-in augmentation, with `auto` resolved."""
        return self.augment_strength.over("light" if self.augment == "auto" else self.augment)

    @field_validator("val")
    @classmethod
    def _reject_weights(cls, sources: list[SourceConfig] | None) -> list[SourceConfig] | None:
        if any(source.weight != 1 for source in sources or ()):
            raise ValueError("validation counts each sample once, so a source cannot have a weight")
        return sources

    @field_validator("unlabelled")
    @classmethod
    def _check_unlabelled(cls, sources: list[SourceConfig] | None) -> list[SourceConfig] | None:
        if any(source.weight != 1 or source.path == SYNTHETIC for source in sources or ()):
            raise ValueError("it takes real images and no weight. Give data.train a weight instead")
        return sources

    @field_validator("encoding", "dictionary_encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        try:
            b"\0\0\0\0".decode(name)
        except LookupError:
            raise ValueError("no such text encoding; try utf-8, utf-16, gbk or cp1252") from None
        return codecs.lookup(name).name


class TrainConfig(Section):
    epochs: PositiveInt = 30
    steps: PositiveInt | Auto | None = None
    batch_size: PositiveInt = 256
    micro_batch_size: PositiveInt | Auto = "auto"
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    compile: bool | Auto = "auto"
    graph: bool = True
    ema: Share = 0.0
    refine: Annotated[float, Field(ge=0, le=1)] = 0.0
    freeze_batch_norm: bool = False
    init_from: Place | None = None
    # The checkpoint that a pretrained `init_from` was converted into. The driver sets it for the
    # workers, and it is never stored.
    converted: str | None = None
    teacher: Place | None = None
    adapt_teacher: bool | Auto = "auto"
    teacher_confidence: Annotated[float, Field(ge=0, le=1)] = 0.95
    metric: Metric = "cer"
    log_every: PositiveInt = 20
    validate_every: PositiveInt | Auto = "auto"
    patience: PositiveInt | None = None
    checkpoint_minutes: Positive = 10.0

    @property
    def base(self) -> str | None:
        """The checkpoint that the run starts from."""
        return self.init_from and (self.converted or self.init_from)


class OptimConfig(Section):
    name: Literal["adamw", "sgd", "muon", "auto"] = "auto"
    lr: Positive | Auto = "auto"
    momentum: Share = 0.9
    beta2: Share = 0.99
    weight_decay: Annotated[float, Field(ge=0)] | Auto = "auto"
    clip: Positive | None = 5.0
    schedule: Literal["cosine", "onecycle", "step", "constant"] = "cosine"
    warmup: Share = 0.1
    decay_every: Annotated[float, Field(gt=0, le=1)] = 0.3
    decay_factor: Annotated[float, Field(gt=0, le=1)] = 0.1


class ClusterConfig(Section):
    workers: PositiveInt | Auto = "auto"
    device: Literal["auto", "cpu", "gpu"] = "auto"
    cpus_per_worker: Positive | Auto = "auto"
    gpus_per_worker: Annotated[float, Field(gt=0, le=1)] | Auto = "auto"
    autoscale: bool = False
    max_failures: NonNegativeInt = 3
    wait_minutes: Positive | Auto = "auto"


class TrackingConfig(Section):
    # It may hold a password, so it is never shown.
    uri: str | None = Field(
        default_factory=lambda: os.environ.get("MLFLOW_TRACKING_URI") or None, repr=False
    )
    experiment: Annotated[str, Field(min_length=1, max_length=200)] | None = None


class Dimension(Section):
    """The values that a search may give one key."""

    uniform: tuple[float, float] | None = None
    loguniform: tuple[Positive, Positive] | None = None
    choice: list[Any] | None = Field(None, min_length=1)
    grid: list[Any] | None = Field(None, min_length=1)

    @property
    def bounds(self) -> tuple[float, float] | None:
        return self.uniform or self.loguniform

    @property
    def options(self) -> list[Any] | None:
        return self.choice or self.grid

    @property
    def is_auto(self) -> bool:
        """Whether it was written as `auto`, so that the search chooses the range."""
        return not (self.bounds or self.options)

    @model_serializer(mode="wrap")
    def _serialize_one_kind(self, serialize: Any) -> Any:
        return {kind: values for kind, values in serialize(self).items() if values} or "auto"

    @model_validator(mode="wrap")
    @classmethod
    def _check_one_kind(cls, given: Any, validate: Any) -> Any:
        if given == "auto":
            return cls.model_construct()
        made = validate(given)
        if [made.uniform, made.loguniform, made.choice, made.grid].count(None) != 3:
            raise ValueError("give exactly one of uniform, loguniform, choice and grid")
        if made.bounds and made.bounds[0] >= made.bounds[1]:
            raise ValueError("write the range as [low, high], with low below high")
        return made


def _default_search_space() -> dict[str, Dimension]:
    return {
        "optim.lr": Dimension.model_validate("auto"),
        "optim.momentum": Dimension(uniform=(0.8, 0.99)),
    }


class TuneConfig(Section):
    trials: PositiveInt = 16
    space: dict[str, Dimension] = Field(default_factory=_default_search_space, min_length=1)
    concurrency: PositiveInt | Auto = "auto"
    prune_after: Annotated[float, Field(ge=0.01, le=1)] = 0.25
    prune_factor: Annotated[float, Field(gt=1)] = 2.0

    def rungs(self) -> list[float]:
        """Returns the percentages of a trial at which ASHA may prune it. There is at least one.

        See https://arxiv.org/abs/1810.05934
        """
        first = round(100 * self.prune_after)
        count = int(math.log(100 / first) / math.log(self.prune_factor)) + 1
        return [first * self.prune_factor**n for n in range(count)]


class Config(Section):
    """The whole config of a run or a search. `load_config` builds one."""

    name: str = "run"
    storage: Place = "runs"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    plugins: Plugins = Field(default_factory=list)  # Only `load_config` imports them.
    model: SerializeAsAny[RecognizerConfig] = Field(default={}, validate_default=True)
    data: DataConfig = Field(DataConfig(), validate_default=True)
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = Field(OptimConfig(), validate_default=True)
    cluster: ClusterConfig = ClusterConfig()
    tracking: TrackingConfig = Field(default_factory=TrackingConfig)
    tune: TuneConfig = TuneConfig()

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not re.fullmatch(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,79}", name):
            raise ValueError("it names a folder: 1 to 80 characters, no slash and no leading dot")
        return name

    @model_validator(mode="before")
    @classmethod
    def _inherit_unnamed_model(cls, given: Any) -> Any:
        train, model = given.get("train"), given.get("model", {})
        if isinstance(train, dict) and train.get("init_from") and isinstance(model, dict):
            return given | {"model": {"name": "auto"} | model}
        return given

    @field_validator("model", mode="before")
    @classmethod
    def _fill_from_preset(cls, given: Any) -> Any:
        if isinstance(given, Section):
            return given
        if not isinstance(given, dict):
            raise ValueError("write the model as a section, such as `model: {name: svtrv2-tiny}`")
        return model_section(given)

    @field_validator("data")
    @classmethod
    def _augment_as_the_family(cls, data: DataConfig, info: ValidationInfo) -> DataConfig:
        if data.augment != "auto" or "model" not in info.data:
            return data
        return data.model_copy(update={"augment": info.data["model"].augmentation})

    @field_validator("optim")
    @classmethod
    def _optimize_as_the_family(cls, optim: OptimConfig, info: ValidationInfo) -> OptimConfig:
        defaults = info.data["model"].OPTIM if "model" in info.data else {}
        left = {key: value for key, value in defaults.items() if getattr(optim, key) == "auto"}
        return optim.model_copy(update=left)

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if self.train.teacher and not self.data.unlabelled:
            raise ValueError("train.teacher labels the images in data.unlabelled, which is not set")
        if isinstance(self.model, InheritedConfig):
            if not self.train.init_from:
                raise ValueError(
                    f"model.name={self.model.name} takes its network from train.init_from, which "
                    "is not set. Set it to a model, such as ppocrv6-small"
                )
            return self
        if not isinstance(self.model, CtcConfig) and (self.train.refine or self.data.lexicon):
            raise ValueError("train.refine and data.lexicon are for the models that use CTC")
        if self.model.OWN_VOCABULARY and self.data.dictionary:
            raise ValueError(f"{self.model.name} keeps its subwords, and takes no data.dictionary")
        needs_characters = self.data.synthetic_share or self.data.lexicon
        if needs_characters and self.model.tokenizer != "characters":
            raise ValueError(
                "data.synthetic_share and data.lexicon need model.tokenizer=characters"
            )
        return self

    def public(self, with_definition: bool = False) -> dict[str, Any]:
        """Returns the config as JSON values without credentials, so it can be stored or logged."""
        values = self.model_dump(mode="json")
        del values["train"]["converted"]
        if not with_definition:
            values["model"].pop("definition", None)
        values["tracking"]["uri"] = self.tracking.uri and redact(self.tracking.uri)
        return values

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Another process may lack the class of a plugin's `model`, so the plugin goes along."""
        if not self.model.plugin:
            return super().__reduce_ex__(protocol)
        return _unpickle, (Shipment.pack(), dict(self) | {"model": self.model.model_dump()})


def _unpickle(plugins: Shipment, values: dict[str, Any]) -> Config:
    # Ray would bury an error that is raised here. The job installs them again, and reports it.
    with suppress(InputError):
        plugins.install()
    values["model"] = model_section(values["model"])
    return Config.model_construct(**values)
