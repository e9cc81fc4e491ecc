"""Size buckets."""

import numpy as np

from raytrain_ocr.config.registry import preset_of
from raytrain_ocr.data.loading.canvas import assign_buckets, place


def placed(config, height, width):
    canvas = config.sizes[assign_buckets([height], [width], config)[0]]
    return canvas, place(np.zeros((height, width, config.channels), np.uint8), canvas, config)[1]


def test_formulas_are_padded_and_only_ever_shrunk_to_fit():
    config = preset_of("vit").image
    assert placed(config, 1, 1) == ((32, 96), (1, 1))
    assert placed(config, 21, 97) == ((32, 192), (21, 97))
    assert placed(config, 100, 1344) == ((64, 672), (50, 672))
    assert placed(config, 1, 100_000)[1] == (1, 672)


def test_lines_take_the_nearest_shape_or_are_padded():
    config = preset_of("svtrv2-tiny").image
    assert [placed(config, 20, w)[0] for w in (9, 40, 80, 9000)] == [
        (64, 64), (48, 96), (32, 128), (32, 1024)
    ]  # fmt: skip
    assert placed(config.model_copy(update={"fit": "pad"}), 20, 90) == ((32, 192), (32, 144))
