"""Decodes a chunk of images, and sorts them into batches. It may run in another process."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.images import Pixels, should_rotate
from raytrain_ocr.data.loading.canvas import Size, assign_buckets, place
from raytrain_ocr.inference.characters import Geometry
from raytrain_ocr.inference.inputs import ImageLike, LoadedImage, load
from raytrain_ocr.inference.long_lines import LONGEST_LINE, is_long, is_too_long
from raytrain_ocr.inference.prediction import ImageResult
from raytrain_ocr.inference.unlike_lines import describe_misfit

Chunk = dict[int, ImageLike | LoadedImage]  # By the index of each image.


class PreparedBatch(NamedTuple):
    indices: list[int]
    pixels: Pixels  # (batch, height, width, channels)
    extents: NDArray[np.int64]  # (batch, 2)
    geometries: tuple[Geometry, ...]


class Prepared(NamedTuple):
    results: dict[int, ImageResult]  # So far without text.
    batches: list[PreparedBatch]
    long: dict[int, Pixels]  # The images that may have to be read in pieces, by their index.


@dataclass(frozen=True)
class Preparer:
    image: ImageConfig
    formulas: bool
    batch_sizes: dict[Size, int]  # By canvas.
    is_ctc: bool  # Only CTC says where each token is, so that pieces can be joined.

    def __call__(self, chunk: Chunk) -> Prepared:
        config, results = self.image, dict[int, ImageResult]()
        by_canvas, long = defaultdict(list), {}
        for index, image in chunk.items():
            line = image if isinstance(image, LoadedImage) else load(image, index, config.channels)
            if line.pixels is None:
                results[index] = ImageResult(error=line.describe(line.fault), image=line.name)
                continue
            height, width, _ = line.pixels.shape
            if self.is_ctc and is_long(height, width, config):
                if is_too_long(height, width, config):
                    fault = f"is over {LONGEST_LINE:,} times as long as high. Cut it into pieces"
                    results[index] = ImageResult(error=line.describe(fault), image=line.name)
                    continue
                long[index] = line.pixels
            misfit = describe_misfit(line.pixels, config, self.formulas, index in long)
            results[index] = ImageResult(warning=misfit and line.describe(misfit), image=line.name)
            canvas = config.sizes[assign_buckets([height], [width], config)[0]]
            pixels, extent = place(line.pixels, canvas, config)
            rotated = should_rotate(height, width, config.rotation_ratio)
            geometry = Geometry((height, width), rotated, extent[1] / canvas[1], line.corners)
            by_canvas[canvas].append((index, pixels, extent, geometry))
        batches = [
            _stacked(members[start : start + size])
            for canvas, members in by_canvas.items()
            for size in [self.batch_sizes[canvas]]
            for start in range(0, len(members), size)
        ]
        return Prepared(results, batches, long)


def _stacked(members: list[tuple[int, Pixels, Size, Geometry]]) -> PreparedBatch:
    indices, pixels, extents, geometries = zip(*members, strict=True)
    return PreparedBatch(list(indices), np.stack(pixels), np.array(extents, np.int64), geometries)
