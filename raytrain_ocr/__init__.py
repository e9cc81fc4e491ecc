"""Train and search OCR recognisers on Ray, recorded in MLflow.

Each command of `raytrain-ocr` is one function here. Long work shows its progress and its notes,
which `logging.getLogger("raytrain_ocr").setLevel(logging.WARNING)` silences.
"""

# ruff: noqa: F401

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raytrain_ocr.runtime.progress import show_notes

if TYPE_CHECKING:
    from raytrain_ocr.api.inspection import check_data, preview_data
    from raytrain_ocr.api.labelling import label
    from raytrain_ocr.api.packing import pack_data
    from raytrain_ocr.api.prediction import evaluate, predict
    from raytrain_ocr.api.starter import init
    from raytrain_ocr.config import Config, load_config
    from raytrain_ocr.config.augmentation import register_augmentation
    from raytrain_ocr.config.family import CtcConfig, RecognizerConfig
    from raytrain_ocr.config.registry import register_family
    from raytrain_ocr.data.formats import register_format
    from raytrain_ocr.data.synth.writing import synth_data
    from raytrain_ocr.errors import InputError, RunError
    from raytrain_ocr.evaluation.comparison import compare
    from raytrain_ocr.exporting.export import export
    from raytrain_ocr.interop.configs import import_config, import_weights
    from raytrain_ocr.labelling.suspects import find_suspects
    from raytrain_ocr.networks.ctc.recognizer import CtcRecognizer
    from raytrain_ocr.networks.frames.registering import register_model
    from raytrain_ocr.networks.network import Loss
    from raytrain_ocr.networks.token_recognizer import TokenRecognizer
    from raytrain_ocr.orchestration.bench import bench
    from raytrain_ocr.orchestration.doctor import doctor
    from raytrain_ocr.orchestration.entry import train, tune
    from raytrain_ocr.orchestration.managing.cleaning import clean_storage
    from raytrain_ocr.orchestration.managing.listing import list_runs
    from raytrain_ocr.orchestration.managing.removal import remove_run
    from raytrain_ocr.orchestration.tracking.evaluations import record_scores
    from raytrain_ocr.orchestration.tracking.ui import ui
    from raytrain_ocr.reader import Reader

_EXPORTS = {
    "api.inspection": ["check_data", "preview_data"],
    "api.labelling": ["label"],
    "api.packing": ["pack_data"],
    "api.prediction": ["evaluate", "predict"],
    "api.starter": ["init"],
    "config": ["Config", "load_config"],
    "config.augmentation": ["register_augmentation"],
    "config.family": ["CtcConfig", "RecognizerConfig"],
    "config.registry": ["register_family"],
    "data.formats": ["register_format"],
    "data.synth.writing": ["synth_data"],
    "errors": ["InputError", "RunError"],
    "evaluation.comparison": ["compare"],
    "exporting.export": ["export"],
    "interop.configs": ["import_config", "import_weights"],
    "labelling.suspects": ["find_suspects"],
    "networks.ctc.recognizer": ["CtcRecognizer"],
    "networks.frames.registering": ["register_model"],
    "networks.network": ["Loss"],
    "networks.token_recognizer": ["TokenRecognizer"],
    "orchestration.bench": ["bench"],
    "orchestration.doctor": ["doctor"],
    "orchestration.entry": ["train", "tune"],
    "orchestration.managing.cleaning": ["clean_storage"],
    "orchestration.managing.listing": ["list_runs"],
    "orchestration.managing.removal": ["remove_run"],
    "orchestration.tracking.evaluations": ["record_scores"],
    "orchestration.tracking.ui": ["ui"],
    "reader": ["Reader"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)

show_notes()


def __getattr__(name: str) -> Any:
    # On first use, so that `--help` does not wait for PyTorch, nor prediction for Ray.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
