"""Compiles the Triton and Numba code on threads, while a run on a GPU does its other set-up."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module

import numpy as np
import torch

from raytrain_ocr.decoding.ctc import AUTO_WIDTH, n_best
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.networks.ctc.loss import kernel_error


def warm_up(
    device: torch.device, dtype: torch.dtype, language: LanguageModel
) -> Future[str | None]:
    """Returns the future `kernel_error`. The CTC beam search is compiled if `language` needs it."""
    # Two threads that import modules of one package at once may each see the other's half made.
    with suppress(Exception):  # `kernel_error` will report it.
        import_module("raytrain_ocr.networks.ctc.lattice_kernel")
    if searches := language.ngrams or language.lexicon:
        import_module("raytrain_ocr.decoding.prefix_search")

    def check_kernels() -> str | None:
        with torch.cuda.device(device):
            return kernel_error(device, dtype)

    threads = ThreadPoolExecutor(2, "warm-up")
    checked = threads.submit(check_kernels)
    if searches:
        threads.submit(n_best, np.full((1, 2, 2), 0.5, np.float32), AUTO_WIDTH, language)
    threads.shutdown(wait=False)
    return checked
