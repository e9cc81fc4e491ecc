"""Loads the configs in checkpoints and run folders, which may predate the current defaults."""

import copy
from collections.abc import Mapping
from typing import Any

from raytrain_ocr.config.loading import build_config, flatten, with_values
from raytrain_ocr.config.removed import drop_removed_keys
from raytrain_ocr.config.schema import Config

# Former defaults, keyed by the last format version that had them. For a key that was added later,
# the value gives the behaviour from before the key existed.
EARLIER_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {"model.ngram": 0, "data.synthetic_style": "plain"},
    2: {
        "optim.name": "adamw",
        "data.keep_dictionary": False,
        "model.ctc_weight": 0.0,
        "model.direction": "ltr",
        "model.bidi": False,
        "model.normalize_labels": False,
        "model.image.rotate_tall": None,
    },
    3: {"data.hold_out": "lines"},
}


def defaults_of(version: int) -> dict[str, Any]:
    """Returns the defaults of a format version that differ from the current ones."""
    applicable = (values for last, values in EARLIER_DEFAULTS.items() if last >= version)
    return {key: value for values in applicable for key, value in values.items()}


def stored_config(values: Mapping[str, Any]) -> Config:
    """Returns a stored config with the behaviour that it had when it was written.

    A stored config names every key of its release. So a missing key was added later, and gets its
    former default.
    """
    drop_removed_keys(values := copy.deepcopy(values))
    config = build_config(values)
    added = flatten(config.public()).keys() - flatten(values).keys()
    return with_values(config, {k: value for k, value in defaults_of(1).items() if k in added})
