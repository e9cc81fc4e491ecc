"""Configs that checkpoints and run folders hold, which may be older than today's defaults."""

from collections.abc import Mapping
from typing import Any

from raytrain_ocr.config.loading import flatten, load_config, with_values
from raytrain_ocr.config.schema import Config

# The defaults of format 1 that have changed since, or what it did before a key existed.
EARLIER_DEFAULTS: dict[str, Any] = {
    "model.ngram": 0,
    "data.synthetic_style": "plain",
}


def stored_config(values: Mapping[str, Any]) -> Config:
    """A stored config names every key of its time, so one that is absent came later."""
    config = load_config(values)
    later = (flatten(config.public()).keys() - flatten(values).keys()) & EARLIER_DEFAULTS.keys()
    return with_values(config, {key: EARLIER_DEFAULTS[key] for key in later})
