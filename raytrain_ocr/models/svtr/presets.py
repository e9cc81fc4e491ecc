"""The sizes of SVTR and SVTRv2. Any key of a preset can be overridden."""

from typing import Any

from raytrain_ocr.config.family import LINES


def _svtr(
    dims: list[int], depths: list[int], local: int, out_dim: int, size: tuple[int, int]
) -> dict[str, Any]:
    return (
        _stages(dims, depths, "local", local)
        | {"windows": [(7, 11)] * 3, "strides": [(2, 1)] * 2, "norm": "pre", "positions": True}
        | {"head": "pool", "out_dim": out_dim, "image": {"sizes": [size]}}
    )


def _svtrv2(dims: list[int], depths: list[int], convolutions: int) -> dict[str, Any]:
    # Up to an aspect ratio of 4 these are the published sizes. Wider images share a few widths.
    sizes = [(64, 64), (48, 96), (40, 112)] + [(32, 32 * r) for r in (4, 6, 8, 12, 16, 24, 32)]
    return (
        _stages(dims, depths, "conv2", convolutions)
        | {"windows": [(3, 3)] * 3, "strides": [(1, 1), (2, 1)], "norm": "post"}
        | {"positions": False, "head": "columns", "dropout": 0, "image": {"sizes": sizes}}
    )


def _stages(dims: list[int], depths: list[int], mixer: str, count: int) -> dict[str, Any]:
    """Returns the stages' keys. The first `count` blocks use `mixer`, and the rest are global."""
    mixers = [mixer] * count + ["global"] * (sum(depths) - count)
    heads = [dim // 32 for dim in dims]
    return {"dims": dims, "depths": depths, "heads": heads, "mixers": mixers}


def _nano() -> dict[str, Any]:
    return (
        _stages([32, 64, 96, 128], [1, 1, 1, 1], "residual", 3)
        | {"windows": [(3, 3)] * 4, "strides": [(2, 1)] * 3, "norm": "pre", "positions": False}
        | {"head": "pool", "out_dim": 128, "mlp_ratio": 2, "drop_path": 0, "dropout": 0}
        | {"image": dict(LINES)}
    )


PRESETS = {
    "svtr-tiny": _svtr([64, 128, 256], [3, 6, 3], local=6, out_dim=192, size=(32, 100)),
    "svtr-small": _svtr([96, 192, 256], [3, 6, 6], local=8, out_dim=192, size=(32, 100)),
    "svtr-base": _svtr([128, 256, 384], [3, 6, 9], local=8, out_dim=256, size=(48, 160)),
    "svtr-large": _svtr([192, 256, 512], [3, 9, 9], local=10, out_dim=384, size=(48, 160)),
    "svtrv2-nano": _nano(),
    "svtrv2-tiny": _svtrv2([64, 128, 256], [3, 6, 3], convolutions=6),
    "svtrv2-small": _svtrv2([96, 192, 384], [3, 6, 3], convolutions=6),
    "svtrv2-base": _svtrv2([128, 256, 384], [6, 6, 6], convolutions=8),
}
