"""Loads the configs in checkpoints and run folders, which may predate the current defaults."""

import copy
from collections.abc import Mapping
from typing import Any

from raytrain_ocr.config.loading import build_config, flatten, with_values
from raytrain_ocr.config.removed import drop_removed_keys
from raytrain_ocr.config.schema import Config

# For each key that was added later, the value that gives the behaviour from before it existed.
_BEFORE_THE_KEY = {
    "model.ngram": 0,
    "model.ctc_weight": 0.0,
    "model.direction": "ltr",
    "model.bidi": False,
    "model.normalize_labels": False,
    "model.image.rotate_tall": None,
    "data.synthetic_style": "plain",
    "data.keep_dictionary": False,
    "data.hold_out": "lines",
    "optim.name": "adamw",
}


def stored_config(values: Mapping[str, Any]) -> Config:
    """Returns a stored config with the behaviour that it had when it was written.

    A stored config names every key of its release. So a missing key was added later, and gets its
    former default.
    """
    drop_removed_keys(values := copy.deepcopy(values))
    config = build_config(values)
    added = flatten(config.public()).keys() - flatten(values).keys()
    return with_values(config, {k: value for k, value in _BEFORE_THE_KEY.items() if k in added})
