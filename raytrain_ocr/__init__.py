"""Train and search OCR recognisers on Ray, recorded in MLflow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raytrain_ocr.runtime.progress import show_notes

if TYPE_CHECKING:
    from raytrain_ocr.config import load_config
    from raytrain_ocr.config.augmentation import register_augmentation
    from raytrain_ocr.config.registry import register_family
    from raytrain_ocr.data.formats import register_format
    from raytrain_ocr.errors import InputError, RunError
    from raytrain_ocr.evaluation.comparison import compare
    from raytrain_ocr.inference.reader import Reader
    from raytrain_ocr.networks.frames.registering import register_model
    from raytrain_ocr.orchestration.entry import train, tune
    from raytrain_ocr.orchestration.managing.cleaning import clean_storage
    from raytrain_ocr.orchestration.managing.listing import list_runs
    from raytrain_ocr.orchestration.managing.removal import remove_run
    from raytrain_ocr.orchestration.tracking.evaluations import record_scores

__all__ = [
    "InputError",
    "Reader",
    "RunError",
    "clean_storage",
    "compare",
    "list_runs",
    "load_config",
    "record_scores",
    "register_augmentation",
    "register_family",
    "register_format",
    "register_model",
    "remove_run",
    "train",
    "tune",
]

_HOMES = {
    "InputError": "errors",
    "Reader": "inference.reader",
    "RunError": "errors",
    "clean_storage": "orchestration.managing.cleaning",
    "compare": "evaluation.comparison",
    "list_runs": "orchestration.managing.listing",
    "load_config": "config",
    "record_scores": "orchestration.tracking.evaluations",
    "register_augmentation": "config.augmentation",
    "register_family": "config.registry",
    "register_format": "data.formats",
    "register_model": "networks.frames.registering",
    "remove_run": "orchestration.managing.removal",
    "train": "orchestration.entry",
    "tune": "orchestration.entry",
}

show_notes()


def __getattr__(name: str) -> Any:
    # On first use, so that `--help` does not wait for PyTorch, nor prediction for Ray.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
