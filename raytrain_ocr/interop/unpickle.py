"""Reads the tensors in the peers' pickles, and runs none of the code that a pickle can name."""

import codecs
import io
import pickle
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from numpy._core.multiarray import _reconstruct  # type: ignore[attr-defined]
from torch import Tensor

from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location


class _Inert:
    """Stands in for the schedulers, metrics and configs that are saved beside the weights."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "numpy.core.multiarray._reconstruct": _reconstruct,
            "numpy._core.multiarray._reconstruct": _reconstruct,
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
    if not file.info().is_file:
        raise InputError(f"{file} is not a file.")
    read = _read_paddle if file.name.endswith(".pdparams") else _read_torch
    data = file.read()
    try:
        return read(data)
    except Exception as error:  # A damaged pickle can fail in any way at all.
        cause = "it holds more than weights" if "Weights only" in str(error) else str(error)[:200]
        raise InputError(f"{file} is not a usable .pth or .pdparams file: {cause}.") from None


def _read_paddle(data: bytes) -> dict[str, Tensor]:
    stored = _ArraysOnly(io.BytesIO(data)).load()
    arrays = {name: v[1] if isinstance(v, tuple) else v for name, v in stored.items()}
    return {name: torch.tensor(v) for name, v in arrays.items() if isinstance(v, np.ndarray)}


def _read_torch(data: bytes) -> dict[str, Tensor]:
    others = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
    stand_ins: list[Any] = [(type("Inert", (_Inert,), {}), name) for name in others]
    with torch.serialization.safe_globals(stand_ins):
        stored = torch.load(io.BytesIO(data), "cpu", weights_only=True)
    tensors = stored.get("state_dict", stored)
    return {name.removeprefix("module."): v for name, v in tensors.items() if isinstance(v, Tensor)}
