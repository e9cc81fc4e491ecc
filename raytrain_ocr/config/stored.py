"""Configs that checkpoints and run folders hold, which may be older than today's defaults."""

from collections.abc import Mapping
from typing import Any

from raytrain_ocr.config.loading import build_config, flatten, with_values
from raytrain_ocr.config.schema import Config

# By the last format that had them: defaults that have changed, or what it did before a key existed.
EARLIER_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {"model.ngram": 0, "data.synthetic_style": "plain"},
    2: {
        "optim.name": "adamw",
        "model.ctc_weight": 0.0,
        "model.direction": "ltr",
        "model.bidi": False,
        "model.normalize_labels": False,
        "model.image.rotate_tall": None,
    },
}


def defaults_of(version: int) -> dict[str, Any]:
    """Those of a format that differ from today's."""
    since = (values for last, values in EARLIER_DEFAULTS.items() if last >= version)
    return {key: value for values in since for key, value in values.items()}


def stored_config(values: Mapping[str, Any]) -> Config:
    """A stored config names every key of its time, so one that is absent came later."""
    config = build_config(values)
    later = flatten(config.public()).keys() - flatten(values).keys()
    return with_values(config, {k: value for k, value in defaults_of(1).items() if k in later})
