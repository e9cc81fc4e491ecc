"""The keys that earlier releases had. Whatever those releases stored still names them."""

from collections.abc import Mapping
from typing import Any

from raytrain_ocr.config.registry import models

# Each key was off at 0, and changed only the training.
REMOVED_KEYS = {
    "model.guidance": "The guidance decoder made models less accurate",
    "data.join": "Joining lines made models less accurate",
}


def drop_removed_keys(values: Mapping[str, Any]) -> dict[str, str]:
    """Deletes them from the sections in `values`. Returns a message for each that was turned on."""
    messages = {}
    for key, reason in REMOVED_KEYS.items():
        part, name = key.split(".")
        section = values.get(part)
        if not isinstance(section, dict) or name not in section or _is_own_key(name, section):
            continue
        if str(section.pop(name)).strip("0."):
            messages[key] = (
                f"{key} has been removed. {reason}. Delete the key: a model that was trained with "
                "it predicts as before, and its run resumes without it."
            )
    return messages


def _is_own_key(name: str, section: dict[str, Any]) -> bool:
    """Another family may use the name for something else."""
    entry = models().get(str(section.get("name")))
    return "plugin" in section or bool(entry and name in entry.value.family.model_fields)
