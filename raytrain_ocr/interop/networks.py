"""The `model` section, from a PaddleOCR, OpenOCR or mindocr config."""

from typing import Any

from raytrain_ocr.config.presets import PRESETS
from raytrain_ocr.interop.peer_file import PeerFile
from raytrain_ocr.interop.transforms import translate_image

# The backbone names the network. PaddleOCR's `algorithm` does not.
BACKBONES = _OPENOCR, _PADDLEOCR, _MINDOCR = (
    "Architecture.Encoder",
    "Architecture.Backbone",
    "model.backbone",
)
# OpenOCR has an `SVTRv2` too, which is another network. Its `SVTRv2LNConv` is PaddleOCR's.
_NETWORKS = {
    _OPENOCR: ("SVTRNet", "SVTRv2LNConv", "SVTRv2LNConvTwo33"),
    _PADDLEOCR: ("SVTRNet", "SVTRv2"),
    _MINDOCR: ("SVTRNet",),
}
_HEADS = ("Architecture.Decoder", "Architecture.Head", "model.head")
_TINY = {"dims": [64, 128, 256], "depths": [3, 6, 3], "heads": [2, 4, 8]}


def translate_model(peer: PeerFile) -> dict[str, Any]:
    at, head = (
        next((section for section in sections if peer.keys(f"{section}.name")), sections[0])
        for sections in (BACKBONES, _HEADS)
    )
    name = peer.take(f"{at}.name")
    if name not in _NETWORKS[at]:
        known = ", ".join(_NETWORKS[at])
        if name == "SVTRv2" and at == _OPENOCR:
            raise peer.error(
                "OpenOCR's SVTRv2 class has BatchNorm in its blocks, unlike the published SVTRv2, "
                f"and cannot be imported. These can: {known}."
            )
        raise peer.error(f"its network, {name}, is not SVTR or SVTRv2 ({at}.name: {known}).")
    for key, supported in {"qkv_bias": "true", "act": "nn.GELU", "sub_num": "2"}.items():
        peer.require(f"{at}.{key}", supported)
    model = _svtr(peer, at) if name == "SVTRNet" else _svtrv2(peer, at, name)
    model |= {
        "mlp_ratio": peer.take(f"{at}.mlp_ratio", default=4),
        "drop_path": peer.take(f"{at}.drop_path_rate", default=0.1),
        "image": translate_image(peer, peer.take(f"{at}.img_size"), is_openocr=at == _OPENOCR),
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
    }


def _svtrv2(peer: PeerFile, at: str, name: str) -> dict[str, Any]:
    depths = [int(n) for n in peer.take(f"{at}.depths", default=_TINY["depths"])]
    stages = peer.take(f"{at}.mixer") or _published_mixers(peer, at, depths)

    def by_block(key: str, usual: int) -> list[list[int]]:
        """A stage's list counts only if it has an entry for each block."""
        given: list[Any] = [*peer.take(f"{at}.{key}", default=[]), *[[]] * len(stages)]
        return [
            [int(n) for n in values] if len(values) == len(stage) else [usual] * len(stage)
            for stage, values in zip(stages, given, strict=False)
        ]

    if name == "SVTRv2LNConvTwo33":
        all_kernels, all_counts = by_block("kernel_sizes", 3), by_block("num_convs", 2)
    else:  # One 5x5 convolution, whatever `local_k` says.
        all_kernels, all_counts = ([[n] * len(stage) for stage in stages] for n in (5, 1))
    mixers, windows = [], []
    for stage, kernels, counts in zip(stages, all_kernels, all_counts, strict=True):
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
        "depths": depths,
        "heads": peer.take(f"{at}.num_heads", default=_TINY["heads"]),
        "mixers": mixers,
        "windows": windows,
        "strides": peer.take(f"{at}.sub_k", default=[[1, 1], [2, 1]])[: len(stages) - 1],
    }


def _published_mixers(peer: PeerFile, at: str, depths: list[int]) -> list[list[str]]:
    """The peers' default is SVTRv2-tiny's list, which fits no other depths."""
    for name in ("svtrv2-tiny", "svtrv2-base"):
        preset = PRESETS[name].model_dump()
        if preset["depths"] == depths:
            peer.notes.append(f"It names no mixers, and so has those of {name}.")
            kinds = ("Global" if mixer == "global" else "Conv" for mixer in preset["mixers"])
            return [[next(kinds) for _ in range(depth)] for depth in depths]
    raise peer.error(f"its depths, {depths}, need {at}.mixer: a list of blocks for each stage.")


def _head(peer: PeerFile, at: str, head: str, is_svtr: bool) -> dict[str, Any]:
    pools = peer.flag(f"{at}.last_stage", default=is_svtr)
    peer.take("Architecture.Neck.name", "model.neck.name", "Loss.name", "loss.name")
    peer.require("Architecture.Neck.encoder_type", "reshape")
    name, head, neck = _ctc_branch(peer, at, head)
    peer.require(f"{head}.mid_channels", "none")
    if name == "RCTCDecoder" and not pools:
        return {"head": "columns", "dropout": 0}
    if name in ("CTCDecoder", "CTCHead") and neck and not pools:
        return _context_head(peer, neck)
    if name in ("CTCDecoder", "CTCHead") and pools and not neck:
        # SVTRv2 and mindocr do not pool the width.
        pools_width = is_svtr and at != _MINDOCR
        return {
            "head": "pool",
            "frames": peer.take(f"{at}.out_char_num", default=25) if pools_width else None,
            "out_dim": peer.take(f"{at}.out_channels", default=192),
            "dropout": peer.take(f"{at}.last_drop", default=0.1),
        }
    described = f"{name} with {'an svtr neck and ' if neck else ''}last_stage {pools}"
    raise peer.error(f"its head, {described}, is not one of SVTR's CTC heads.")


def _ctc_branch(peer: PeerFile, at: str, head: str) -> tuple[str, str, str | None]:
    """The name of the head that reads, its section, and that of its svtr neck if it has one."""
    name = peer.take(f"{head}.name")
    if name in ("GTCDecoder", "MultiHead"):
        peer.notes.append(
            f"Of its {name}, only the CTC branch is kept. To train with a second decoder beside "
            "it, set model.guidance."
        )
    if name == "MultiHead" and "CTCHead" in peer.inside(f"{head}.head_list"):
        # PaddleOCR pools for the neck in its backbone or in its head, unless it keeps the grid.
        peer.take(f"{at}.use_pool", f"{head}.use_pool")
        peer.require(f"{at}.feat2d", "false")
        branch = f"{head}.head_list.CTCHead"
        kind = peer.take(f"{branch}.Neck.name", default="reshape")
        if kind not in ("svtr", "reshape"):
            raise peer.error(f"its neck, {kind}, is not svtr or reshape.")
        return "CTCHead", f"{branch}.Head", f"{branch}.Neck" if kind == "svtr" else None
    if name == "GTCDecoder":
        head = f"{head}.ctc_decoder"
    neck = f"{head}.svtr_encoder"
    return peer.take(f"{head}.name"), head, neck if peer.inside(neck) else None


def _context_head(peer: PeerFile, at: str) -> dict[str, Any]:
    for key, supported in {"num_heads": "8", "qkv_bias": "true", "use_pool": "true"}.items():
        peer.require(f"{at}.{key}", supported)
    # Its input is one row, so that the height of a kernel changes nothing.
    _, width = peer.take(f"{at}.kernel_size", default=[3, 3])
    if int(width) != 3 or float(peer.take(f"{at}.mlp_ratio", default=2)) != 2:
        raise peer.error(f"{at} must have kernels of width 3, and an mlp_ratio of 2.")
    return {
        "head": "context",
        "out_dim": peer.take(f"{at}.dims", default=64),
        "context_dim": peer.take(f"{at}.hidden_dims", default=120),
        "context_depth": peer.take(f"{at}.depth", default=2),
        "dropout": 0,
    }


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
