"""Translates the image transforms of a PaddleOCR, OpenOCR or mindocr config."""

import re
from typing import Any

from raytrain_ocr.interop.peer_file import PeerFile

_TRAINING = ("Train.dataset.transforms", "train.dataset.transform_pipeline")
_EVALUATION = ("Eval.dataset.transforms", "eval.dataset.transform_pipeline")
_RESIZES = "SVTRResize|SVTRRecResizeImg|RecResizeImg|RecTVResize|RecResizeNormForInfer"
_AUGMENTATIONS = r"(?i).*aug.*|BDA|Random.*"


def translate_image(peer: PeerFile, size: list[str] | None, is_openocr: bool) -> dict[str, Any]:
    """Returns our `model.image`. The backbone's `size` is used if no transform resizes."""
    image: dict[str, Any] = {"sizes": [size or [32, 100]], "fit": "stretch", "resample": "linear"}
    if "Ratio" in str(peer.values.get("Train.dataset.name")) and is_openocr:
        widest = int(peer.take("Train.loader.max_ratio", default=10))
        sizes = [[64, 64], [48, 96], [40, 112], *([32, 32 * n] for n in range(4, widest + 1))]
        image = {"sizes": sizes[:widest], "fit": "round", "resample": "bicubic"}
    else:
        for at in _find_transforms(peer, _RESIZES, _TRAINING + _EVALUATION):
            by_pillow = at.endswith("RecTVResize")  # Only this transform has a default shape.
            if shape := peer.take(at, f"{at}.image_shape", default=by_pillow and [32, 128]):
                image = {
                    "sizes": [shape[-2:]],  # Some transforms give (C, H, W), and others (H, W).
                    "fit": "pad" if peer.flag(f"{at}.padding", default=True) else "stretch",
                    "resample": "bicubic" if by_pillow else "linear",
                }
                break
    if rotations := _find_transforms(peer, "Rotate90IfVertical", _TRAINING + _EVALUATION):
        thresholds = [f"{at}.threshold" for at in rotations]
        image["rotate_tall"] = peer.take(*thresholds, *rotations, default=1.5)
    return image


def translate_augmentation(peer: PeerFile) -> dict[str, Any]:
    """Returns our `data.augment`."""
    augmentations = _find_transforms(peer, _AUGMENTATIONS)
    peer.take(*augmentations)
    return {"augment": "strong" if augmentations else "none"}


def uses_bgr(peer: PeerFile) -> bool:
    """Returns whether the peer's model takes BGR images.

    A decoding transform gives RGB by default. Without one, OpenCV decodes the image, and gives BGR.
    """
    decoders = _find_transforms(peer, "DecodeImage(PIL)?", _TRAINING + _EVALUATION)
    return not decoders or peer.values.get(f"{decoders[0]}.img_mode") == "BGR"


def _find_transforms(peer: PeerFile, pattern: str, lists: tuple[str, ...] = _TRAINING) -> list[str]:
    """Returns the dotted keys of the transforms whose names match, in order."""
    return [
        f"{at}.{name}" for at in lists for name in peer.children(at) if re.fullmatch(pattern, name)
    ]
