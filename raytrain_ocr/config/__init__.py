"""The config. `load_config` applies a YAML file and then `key=value` overrides to the defaults.

`schema` defines the keys. The class of the `model` section is a `Family`, from the `registry`.
"""

from raytrain_ocr.config.family import CtcConfig, PretrainedConfig, RecognizerConfig
from raytrain_ocr.config.loading import (
    build_config,
    flatten,
    load_config,
    with_overrides,
    with_values,
)
from raytrain_ocr.config.registry import InheritedConfig
from raytrain_ocr.config.schema import Config, DataConfig, Dimension, OptimConfig
from raytrain_ocr.config.sections import ImageConfig

__all__ = [
    "Config",
    "CtcConfig",
    "DataConfig",
    "Dimension",
    "ImageConfig",
    "InheritedConfig",
    "OptimConfig",
    "PretrainedConfig",
    "RecognizerConfig",
    "build_config",
    "flatten",
    "load_config",
    "with_overrides",
    "with_values",
]
