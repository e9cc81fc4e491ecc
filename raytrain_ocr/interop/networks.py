"""The `model` section, from a PaddleOCR, OpenOCR or mindocr config."""

from typing import Any

from raytrain_ocr.interop.peer_file import PeerFile

# The backbone names the network. PaddleOCR's `algorithm` does not.
BACKBONES = ("Architecture.Encoder", "Architecture.Backbone", "model.backbone")
_HEADS = ("Architecture.Decoder", "Architecture.Head", "model.head")
_RESIZES = (
    "SVTRResize",
    "SVTRRecResizeImg",
    "RecResizeImg",
    "RecTVResize",
    "RecResizeNormForInfer",
)
_TINY = {"dims": [64, 128, 256], "depths": [3, 6, 3], "heads": [2, 4, 8]}


def translate_model(peer: PeerFile) -> dict[str, Any]:
    at, head = (
        next((section for section in sections if peer.keys(f"{section}.name")), sections[0])
        for sections in (BACKBONES, _HEADS)
    )
    name = peer.take(f"{at}.name")
    if name not in ("SVTRNet", "SVTRv2LNConvTwo33"):
        raise peer.error(
            f"its network, {name}, is not SVTR (SVTRNet) or SVTRv2 (SVTRv2LNConvTwo33)."
        )
    for key, supported in {"qkv_bias": "true", "act": "nn.GELU", "sub_num": "2"}.items():
        peer.require(f"{at}.{key}", supported)
    model = _svtr(peer, at) if name == "SVTRNet" else _svtrv2(peer, at)
    model |= {
        "mlp_ratio": peer.take(f"{at}.mlp_ratio", default=4),
        "drop_path": peer.take(f"{at}.drop_path_rate", default=0.1),
        "image": _image(peer, peer.take(f"{at}.img_size"), is_openocr=at == BACKBONES[0]),
    }
    return model | _head(peer, at, head, name == "SVTRNet") | _rectifier(peer)


def _svtr(peer: PeerFile, at: str) -> dict[str, Any]:
    peer.require(f"{at}.patch_merging", "Conv")
    mixers = peer.take(f"{at}.mixer", default=["Local"] * 6 + ["Global"] * 6)
    return {
        "name": "svtr-tiny",
        "dims": peer.take(f"{at}.embed_dim", default=_TINY["dims"]),
        "depths": peer.take(f"{at}.depth", default=_TINY["depths"]),
        "heads": peer.take(f"{at}.num_heads", default=_TINY["heads"]),
        "mixers": [mixer.lower() for mixer in mixers],
        "windows": peer.take(f"{at}.local_mixer", default=[[7, 11]] * 3),
        "strides": peer.take(f"{at}.sub_k", default=[[2, 1]] * 2),
        # Their `prenorm: True` puts the norm after the residual.
        "norm": "post" if peer.flag(f"{at}.prenorm", default=True) else "pre",
        # mindocr does not pool the width.
        "frames": peer.take(f"{at}.out_char_num", default=None if at == BACKBONES[2] else 25),
    }


def _svtrv2(peer: PeerFile, at: str) -> dict[str, Any]:
    stages = peer.take(
        f"{at}.mixer", default=[["Conv"] * 3, ["Conv"] * 3 + ["Global"] * 3, ["Global"] * 3]
    )

    def by_block(key: str, usual: int) -> list[list[int]]:
        """A stage's list counts only if it has an entry for each block."""
        given: list[Any] = [*peer.take(f"{at}.{key}", default=[]), *[[]] * len(stages)]
        return [
            [int(n) for n in values] if len(values) == len(stage) else [usual] * len(stage)
            for stage, values in zip(stages, given, strict=False)
        ]

    mixers, windows = [], []
    for stage, kernels, counts in zip(
        stages, by_block("kernel_sizes", 3), by_block("num_convs", 2), strict=True
    ):
        convolutions = [n for n, kind in enumerate(stage) if kind == "Conv"]
        sides = {kernels[n] for n in convolutions} or {3}
        if len(sides) > 1 or any(counts[n] > 2 for n in convolutions):
            raise peer.error(
                "a stage may have one kernel size, and two convolutions a block at most."
            )
        windows.append([sides.pop()] * 2)
        mixers += [
            ("conv", "conv2")[counts[n] - 1] if n in convolutions else "global"
            for n in range(len(stage))
        ]
    peer.require(f"{at}.use_pos_embed", "false")
    peer.take(f"{at}.feat2d", f"{at}.pope_bias")  # A bias before BatchNorm changes nothing.
    return {
        "name": "svtrv2-tiny",
        "dims": peer.take(f"{at}.dims", default=_TINY["dims"]),
        "depths": peer.take(f"{at}.depths", default=_TINY["depths"]),
        "heads": peer.take(f"{at}.num_heads", default=_TINY["heads"]),
        "mixers": mixers,
        "windows": windows,
        "strides": peer.take(f"{at}.sub_k", default=[[1, 1], [2, 1]])[: len(stages) - 1],
    }


def _head(peer: PeerFile, at: str, head: str, is_svtr: bool) -> dict[str, Any]:
    name, pools = peer.take(f"{head}.name"), peer.flag(f"{at}.last_stage", default=is_svtr)
    peer.take("Architecture.Neck.name", "model.neck.name", "Loss.name", "loss.name")
    peer.require("Architecture.Neck.encoder_type", "reshape")
    context = f"{head}.svtr_encoder"
    if name == "RCTCDecoder" and not pools:
        return {"head": "columns", "dropout": 0}
    if name == "CTCDecoder" and peer.keys(context) and not pools:
        peer.require(f"{context}.kernel_size", "['1', '3']")
        return {
            "head": "context",
            "out_dim": peer.take(f"{context}.dims", default=64),
            "context_dim": peer.take(f"{context}.hidden_dims", default=120),
            "context_depth": peer.take(f"{context}.depth", default=2),
            "dropout": 0,
        }
    if name in ("CTCDecoder", "CTCHead") and pools and not peer.keys(context):
        peer.require(f"{head}.mid_channels", "none")
        dropout = peer.take(f"{at}.last_drop", default=0.1)
        return {
            "head": "pool",
            "out_dim": peer.take(f"{at}.out_channels", default=192),
            "dropout": dropout,
        }
    raise peer.error(f"its head, {name} with last_stage {pools}, is not one of SVTR's CTC heads.")


def _rectifier(peer: PeerFile) -> dict[str, Any]:
    at = "model.transform" if peer.keys("model.") else "Architecture.Transform"
    name = peer.take(at, f"{at}.name")
    if name is None:
        return {}
    if name not in ("STN_ON", "Aster_TPS"):
        raise peer.error(f"its rectifier, {name}, is not STN_ON or Aster_TPS.")
    peer.require(f"{at}.tps_inputsize", "['32', '64']")
    peer.require(f"{at}.stn_activation", "none")
    rectifier = {
        "size": peer.take(f"{at}.tps_outputsize", default=[32, 100]),
        "points": peer.take(f"{at}.num_control_points", default=20),
        "margins": peer.take(f"{at}.tps_margins", default=[0.05, 0.05]),
        "align_corners": name == "STN_ON",  # Paddle's default, where PyTorch's is the opposite.
    }
    return {"rectifier": rectifier}


def _image(peer: PeerFile, size: list[str] | None, is_openocr: bool) -> dict[str, Any]:
    image: dict[str, Any] = {"sizes": [size or [32, 100]], "fit": "stretch", "resample": "linear"}
    shapes = [key for name in _RESIZES for key in peer.keys(suffix=f".{name}.image_shape")]
    shapes.sort(key=lambda key: not key.lower().startswith("train"))
    if "Ratio" in str(peer.values.get("Train.dataset.name")) and is_openocr:
        widest = int(peer.take("Train.loader.max_ratio", default=10))
        sizes = [[64, 64], [48, 96], [40, 112], *([32, 32 * n] for n in range(4, widest + 1))]
        image = {"sizes": sizes[:widest], "fit": "round", "resample": "bicubic"}
    elif shapes:
        # C,H,W in some transforms and H,W in others.
        image["sizes"] = [peer.take(shapes[0])[-2:]]
        pads = peer.flag(shapes[0].replace("image_shape", "padding"), default=True)
        image["fit"] = "pad" if pads else "stretch"
        image["resample"] = "bicubic" if "RecTVResize" in shapes[0] else "linear"
    if tall := peer.keys(suffix=".Rotate90IfVertical.threshold"):
        image["rotate_tall"] = peer.take(*tall)
    return image


def reads_bgr(peer: PeerFile) -> bool:
    """OpenCV decodes to BGR and Pillow to RGB, unless the transform is told otherwise."""
    decoders = peer.keys("Train.dataset.transforms.DecodeImage")
    if not decoders or "DecodeImagePIL" in decoders[0]:
        return not decoders
    return bool(peer.values.get("Train.dataset.transforms.DecodeImage.img_mode") == "BGR")
