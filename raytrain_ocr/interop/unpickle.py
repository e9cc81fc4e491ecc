"""Loads the tensors from a peer's pickle file, without running any code that the file names."""

import codecs
import io
import pickle
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location


class _Placeholder:
    """Replaces the schedulers, metrics and configs that are saved beside the weights."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _ArrayUnpickler(pickle.Unpickler):
    """Allows only the globals that a dict of NumPy arrays needs."""

    def find_class(self, module: str, name: str) -> Any:
        # NumPy's function that rebuilds an array is private, so we get it from the pickle protocol.
        reconstruct = np.empty(0).__reduce__()[0]
        allowed = {
            "numpy.core.multiarray._reconstruct": reconstruct,
            "numpy._core.multiarray._reconstruct": reconstruct,
            "numpy.ndarray": np.ndarray,
            "numpy.dtype": np.dtype,
            "collections.OrderedDict": OrderedDict,
            "builtins.tuple": tuple,
            "_codecs.encode": lambda text, _: codecs.encode(text, "latin1"),
        }
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return allowed[f"{module}.{name}"]


def read_tensors(file: Location) -> dict[str, Tensor]:
    """Returns the state dict in a .pdparams or .pth file, or raises InputError."""
    if not file.info().is_file:
        raise InputError(f"{file} is not a file.")
    read = _read_paddle if file.name.endswith(".pdparams") else _read_torch
    data = file.read()
    try:
        return read(data)
    except Exception as error:  # A damaged pickle can raise any kind of exception.
        cause = "it holds more than weights" if "Weights only" in str(error) else str(error)[:200]
        raise InputError(f"{file} is not a usable .pth or .pdparams file: {cause}.") from None


def _read_paddle(data: bytes) -> dict[str, Tensor]:
    stored = _ArrayUnpickler(io.BytesIO(data)).load()
    arrays = {name: v[1] if isinstance(v, tuple) else v for name, v in stored.items()}
    return {name: torch.tensor(v) for name, v in arrays.items() if isinstance(v, np.ndarray)}


def _read_torch(data: bytes) -> dict[str, Tensor]:
    others = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
    placeholders: list[Any] = [(type("Placeholder", (_Placeholder,), {}), name) for name in others]
    with torch.serialization.safe_globals(placeholders):
        stored = torch.load(io.BytesIO(data), "cpu", weights_only=True)
    tensors = stored.get("state_dict", stored)
    return {name.removeprefix("module."): v for name, v in tensors.items() if isinstance(v, Tensor)}
