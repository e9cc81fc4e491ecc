"""What the engines that use ONNX Runtime share: their sessions."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.data.images import Pixels
from raytrain_ocr.decoding.decoded import Outputs
from raytrain_ocr.errors import RunError, first_line
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.runtime.onnx_session import open_session
from raytrain_ocr.runtime.process import usable_cores

# A chunk's images times the file's bytes. A small model gets longer chunks, which fill its batches.
CHUNK_WORK = 2**29


class OnnxEngine(Engine):
    """Runs a graph whose inputs are `pixels` and `extents`. A subclass first calls `_open`."""

    is_concurrent = True

    def _open(self, content: bytes, file: Location) -> None:
        self._content, self._file = content, file
        self._session = open_session(content, file, threads=1)
        self.chunk_size = min(max(CHUNK_WORK // len(content), 4), 256)

    def infer(self, pixels: Pixels, extents: NDArray[np.int64], alone: bool = False) -> Outputs:
        session = self._on_all_cores if alone else self._session
        try:
            return tuple(session.run(None, {"pixels": pixels, "extents": extents}))
        except Exception as error:  # ONNX Runtime's exceptions have no other common base class.
            raise RunError(
                f"{self._file} fails on images of {pixels.shape[2]} by {pixels.shape[1]} pixels: "
                f"{first_line(error)}"
            ) from None

    @cached_property
    def _on_all_cores(self) -> Any:
        return open_session(self._content, self._file, threads=usable_cores())
