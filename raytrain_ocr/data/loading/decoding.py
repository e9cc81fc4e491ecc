"""Packed images onto their canvases, here or in other processes. It does not import PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import cv2
import numpy as np
from joblib.externals.loky import ProcessPoolExecutor
from numpy.typing import NDArray

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.images import Pixels, decode_checked
from raytrain_ocr.data.loading.canvas import Size, place

# Files' bytes to (count, height, width, channels) pixels, and the (count, 2) extents on them.
Decoder = Callable[[list[bytes], Size, ImageConfig], tuple[Pixels, NDArray[np.int64]]]

IDLE_SECONDS = 30  # Once all images are in the cache, the processes end by themselves.


def decode_here(
    files: list[bytes], canvas: Size, image: ImageConfig
) -> tuple[Pixels, NDArray[np.int64]]:
    placed = [place(decode_checked(file, image.channels), canvas, image) for file in files]
    pixels, extents = zip(*placed, strict=True)
    return np.stack(pixels), np.array(extents)


@contextmanager
def decoding_processes(count: int) -> Iterator[Decoder]:
    """A decoder for several threads to call. Processes start only when it is first called."""
    if not count:
        yield decode_here
        return
    with ProcessPoolExecutor(count, timeout=IDLE_SECONDS, initializer=_one_thread) as pool:
        yield lambda *arguments: pool.submit(decode_here, *arguments).result()


def _one_thread() -> None:
    cv2.setNumThreads(0)
