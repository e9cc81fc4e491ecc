"""The optional packages of this family."""

from importlib.util import find_spec

from raytrain_ocr.errors import InputError, missing_package


def require_trocr() -> None:
    """Raises InputError if the trocr extra is missing. Call it before importing its packages."""
    if not find_spec("transformers"):
        raise InputError(f"TrOCR {missing_package('transformers')}")
