"""Decodes image files onto their canvases, in this process or in a pool of processes.

This module does not import PyTorch, because every process of the pool imports it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.images import Pixels, decode_checked
from raytrain_ocr.data.loading.canvas import Size, place
from raytrain_ocr.data.parallel import process_pool

# A function with the arguments and the result of `decode_in_process`.
Decoder = Callable[[list[bytes], Size, ImageConfig], tuple[Pixels, NDArray[np.int64]]]


def decode_in_process(
    files: list[bytes], canvas: Size, image: ImageConfig
) -> tuple[Pixels, NDArray[np.int64]]:
    """Returns pixels (len(files), height, width, channels) and extents (len(files), 2)."""
    placed = [place(decode_checked(file, image.channels), canvas, image) for file in files]
    pixels, extents = zip(*placed, strict=True)
    return np.stack(pixels), np.array(extents)


@contextmanager
def decoding_processes(count: int) -> Iterator[Decoder]:
    """Yields a thread-safe decoder that uses `count` processes, which start at its first call."""
    if not count:
        yield decode_in_process
        return
    with process_pool(count) as pool:
        yield lambda *arguments: pool.submit(decode_in_process, *arguments).result()
