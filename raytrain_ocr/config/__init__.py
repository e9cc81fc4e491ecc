"""The config. `load_config` applies a YAML file and then `key=value` overrides to the defaults.

`schema` and `models` define the keys, and `presets` the named models.
"""

from raytrain_ocr.config.loading import (
    build_config,
    flatten,
    load_config,
    with_overrides,
    with_values,
)
from raytrain_ocr.config.models import (
    CtcConfig,
    ImageConfig,
    InheritedConfig,
    ModelConfig,
    PluginConfig,
    PpocrConfig,
    PretrainedConfig,
    SvtrConfig,
    TrocrConfig,
    VitConfig,
)
from raytrain_ocr.config.schema import Config, DataConfig, Dimension, OptimConfig

__all__ = [
    "Config",
    "CtcConfig",
    "DataConfig",
    "Dimension",
    "ImageConfig",
    "InheritedConfig",
    "ModelConfig",
    "OptimConfig",
    "PluginConfig",
    "PpocrConfig",
    "PretrainedConfig",
    "SvtrConfig",
    "TrocrConfig",
    "VitConfig",
    "build_config",
    "flatten",
    "load_config",
    "with_overrides",
    "with_values",
]
