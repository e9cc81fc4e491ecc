"""Finds the mistakes in a plugin's network before it is trained, and names each in one line."""

import copy
import math
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch

from raytrain_ocr.config import RecognizerConfig
from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.errors import InputError
from raytrain_ocr.plugins.importing import blame

if TYPE_CHECKING:
    from raytrain_ocr.networks.recognizer import Recognizer


def plugin_error(config: RecognizerConfig, problem: str) -> InputError:
    return InputError(f"The model {config.name!r} of the plugin {config.plugin} {problem}.")


@contextmanager
def blaming(config: RecognizerConfig, problem: str) -> Iterator[None]:
    """Reports an error with the plugin's line. That of a built-in family keeps its traceback."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or not config.plugin:
            raise
        raise plugin_error(config, f"{problem}: {blame(config.plugin, error)}") from error


def try_out(model: "Recognizer") -> None:
    """Trains and decodes with a copy, on blank images. It may turn off `is_capturable`."""
    config, images = model.config, model.blank_images(3, min(model.image.sizes, key=math.prod))
    with blaming(config, "cannot be copied"):
        trial = copy.deepcopy(model).train().place(model.device)
    before = _host_random_state()
    with blaming(config, "fails in a training step"):
        trial(images, Labels.of([[1]] * 3, [True] * 3)).total.backward()
    # A CUDA graph would replay one draw for ever, and its own check could miss that.
    model.is_capturable &= _host_random_state() == before
    # Muon and DDP need a gradient for every parameter.
    if unused := [n for n, p in trial.named_parameters() if p.requires_grad and p.grad is None]:
        raise plugin_error(
            config,
            f"gives no gradient to {', '.join(unused[:5])}. Use such a parameter in `forward`, "
            "remove it, or set its requires_grad to False",
        )
    with blaming(config, "fails to predict"), torch.no_grad():
        trial.build_decoder()(trial.eval().infer(images))


def _host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))
