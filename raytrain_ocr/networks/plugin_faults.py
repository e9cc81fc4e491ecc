"""Finds the mistakes in a new family's network before it is trained, and names each in one line."""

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
from raytrain_ocr.networks.network import Loss
from raytrain_ocr.plugins.importing import blame

if TYPE_CHECKING:
    from raytrain_ocr.networks.recognizer import Recognizer


def plugin_error(config: RecognizerConfig, problem: str) -> InputError:
    of_plugin = f" of the plugin {config.plugin}" if config.plugin else ""
    return InputError(f"The model {config.name!r}{of_plugin} {problem}.")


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
    config, canvas = model.config, min(model.image.sizes, key=math.prod)
    images, labels = model.blank_images(3, canvas), Labels.of([[1]] * 3, [True] * 3)
    with blaming(config, "cannot be copied"):
        trial = copy.deepcopy(model).train().place(model.device)
    before = _host_random_state()
    with blaming(config, "fails in a training step"):
        if not isinstance(features := trial.encode(images), tuple):
            raise plugin_error(config, "must return a tuple of tensors from `encode`")
        if fault := trial.fault_in(features, canvas):
            raise plugin_error(config, fault)
        if not isinstance(loss := trial.loss(features, labels), Loss):
            raise plugin_error(config, "must return a `Loss(total, num_targets)` from `loss`")
        loss.total.backward()
        if any(trial(images, labels._replace(weights=0 * labels.weights))):
            raise plugin_error(config, "must multiply both parts of its `Loss` by `labels.weights`")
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
