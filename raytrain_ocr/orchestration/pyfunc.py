"""A checkpoint as an MLflow model. It takes the bytes of images and returns text and confidence.

Do not move or rename this module or `_load_pyfunc`. Every logged model, including those of earlier
releases, names this module as its loader.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import requires, version
from pathlib import Path
from typing import Any

from raytrain_ocr.errors import InputError
from raytrain_ocr.orchestration.version import PACKAGE
from raytrain_ocr.plugins.importing import import_plugin
from raytrain_ocr.plugins.registry import MODELS, SCRIPT
from raytrain_ocr.plugins.shipping import write_files
from raytrain_ocr.plugins.source_files import remember_sources
from raytrain_ocr.reader import Reader
from raytrain_ocr.runs.checkpoint import MANIFEST, OPTIMIZER, Checkpoint

PLUGIN = "plugin.txt"  # It names the plugin that is part of the model's code, if there is one.
_NOT_FOR_CHECKPOINTS = ("huggingface-hub", "nvidia-ml-py", "onnx", "onnxruntime", "optuna", "ray")


def save_model(checkpoint: Checkpoint, scratch: Path, **identity: Any) -> Path:
    """Writes a checkpoint as an MLflow model, without the optimizer's state.

    Nothing is pickled. The model includes this package's code, which is in no package index. It
    also includes the plugin of the network, if this process has imported that.

    Args:
        checkpoint: The checkpoint to write.
        scratch: An empty folder to write in.
        **identity: Arguments of `mlflow.models.Model`, such as `run_id` and `model_id`.

    Returns:
        The model's folder, which is inside `scratch`.
    """
    import mlflow.pyfunc
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ColSpec, Schema

    data = scratch / "checkpoint"
    data.mkdir()
    (data / MANIFEST).write_bytes((checkpoint.folder / MANIFEST).read())
    for name in checkpoint.checksums.keys() - {OPTIMIZER}:
        (data / name).write_bytes(checkpoint.read(name))
    signature = ModelSignature(
        Schema([ColSpec("binary", "image")]),
        Schema([ColSpec("string", "text"), ColSpec("double", "confidence")]),
    )
    mlflow.pyfunc.save_model(
        scratch / "model",
        loader_module=__name__,
        data_path=str(data),
        code_paths=[str(PACKAGE), *_plugin_code(checkpoint, scratch / "plugin", data)],
        mlflow_model=Model(signature=signature, **identity),
        pip_requirements=_requirements(checkpoint),  # To infer them, MLflow would run the model.
    )
    return scratch / "model"


def _plugin_code(checkpoint: Checkpoint, folder: Path, data: Path) -> list[str]:
    """Writes the files of the network's plugin into `folder`, and returns their top level."""
    model = checkpoint.config.model
    if not model.plugin or model.name not in MODELS or model.plugin == SCRIPT:
        return []
    write_files(remember_sources(model.plugin).files, folder)
    (data / PLUGIN).write_text(model.plugin, encoding="utf-8")
    return [str(path) for path in folder.glob("*")]


def _requirements(checkpoint: Checkpoint) -> list[str]:
    """Returns the dependencies that prediction needs, pinned to the installed versions."""
    lines = (line for line in requires("raytrain-ocr") or () if "extra ==" not in line)
    names = [re.split(r"[^\w.-]", line)[0] for line in lines]
    names += checkpoint.config.model.REQUIRES
    return [f"{n}=={version(n).split('+')[0]}" for n in names if n not in _NOT_FOR_CHECKPOINTS]


@cache
def _thread_of(process: int) -> ThreadPoolExecutor:
    """Returns the one thread that runs the model. A forked process needs its own.

    A server calls from several threads. Each would start OpenMP threads, which sleep between
    operations once they outnumber the cores. That made a formula model five times slower.
    """
    return ThreadPoolExecutor(1)


class ServedReader:
    """Gives a `Reader` the interface of an MLflow pyfunc model."""

    def __init__(self, checkpoint: str) -> None:
        # Unlike a checkpoint, an MLflow model is code, which its user has chosen to run.
        if (plugin := Path(checkpoint, PLUGIN)).exists():
            import_plugin(plugin.read_text(encoding="utf-8"))
        self._reader = _thread_of(os.getpid()).submit(Reader, checkpoint).result()

    def predict(self, table: Any, params: Any = None) -> Any:
        """Maps a DataFrame with the column `image` to one with `text` and `confidence`."""
        import pandas

        images = list(table["image"])
        # The Reader treats a string as a path, and a client must not open files on the server.
        if not all(isinstance(image, bytes) for image in images):
            raise InputError("Each image must be the bytes of a file, or in JSON their base64.")
        rows = _thread_of(os.getpid()).submit(self._reader.read, images).result()
        return pandas.DataFrame(rows, table.index, ["text", "confidence"])


_load_pyfunc = ServedReader  # MLflow calls this with the path of the model's checkpoint.
