"""The version check that every stored format shares: checkpoints, runs, shards and ONNX files."""

from collections.abc import Mapping
from typing import Any

from raytrain_ocr.errors import InputError


def check_format(manifest: Mapping[str, Any], known: int, place: object) -> None:
    """Raises InputError if the manifest's `format_version` is above `known`.

    `place` is the file or folder that the message names.
    """
    if manifest["format_version"] > known:
        raise InputError(
            f"{place} was written by a newer release. It is in format "
            f"{manifest['format_version']}, and this release reads up to {known}. "
            "Upgrade raytrain-ocr."
        )
