"""Translates the network of a PaddleOCR, OpenOCR or mindocr config into our `model` section.

The networks are SVTR (https://arxiv.org/abs/2205.00159) and SVTRv2
(https://arxiv.org/abs/2411.15858). An argument named `section` is a dotted key in the peer's file.
"""

from typing import Any, NamedTuple

from raytrain_ocr.config.registry import model_section
from raytrain_ocr.interop.dictionaries import translate_dictionary, translate_direction
from raytrain_ocr.interop.peer_file import PeerFile, Translation
from raytrain_ocr.interop.recipes import translate_recipe
from raytrain_ocr.interop.transforms import translate_image

# The backbone's name identifies the network. PaddleOCR's `algorithm` key does not.
BACKBONES = _OPENOCR, _PADDLEOCR, _MINDOCR = (
    "Architecture.Encoder",
    "Architecture.Backbone",
    "model.backbone",
)
# OpenOCR has an `SVTRv2` too, but it is a different network.
# PaddleOCR's `SVTRv2` is OpenOCR's `SVTRv2LNConv`.
_NETWORKS = {
    _OPENOCR: ("SVTRNet", "SVTRv2LNConv", "SVTRv2LNConvTwo33"),
    _PADDLEOCR: ("SVTRNet", "SVTRv2"),
    _MINDOCR: ("SVTRNet",),
}
_HEADS = ("Architecture.Decoder", "Architecture.Head", "model.head")
_TINY = {"dims": [64, 128, 256], "depths": [3, 6, 3], "heads": [2, 4, 8]}


class _CtcBranch(NamedTuple):
    name: str  # The class of the CTC head.
    head: str  # The section of that head.
    neck: str | None  # The section of its SVTR neck, if it has one.


def translate(peer: PeerFile, dictionary: str | None) -> Translation | None:
    if any(peer.keys(f"{at}.name") for at in BACKBONES):
        values: dict[str, Any] = {"name": peer.run_name, "model": translate_model(peer)}
        values |= translate_recipe(peer)
        tokens = translate_dictionary(peer, values["data"], dictionary)
        values["model"]["direction"] = translate_direction(peer, dictionary, tokens)
        return Translation(values, tokens)
    if models := peer.children("Architecture.Models"):
        backbones = (peer.take(f"Architecture.Models.{m}.Backbone.name") for m in models)
        listed = ", ".join(map("{}: {}".format, models, backbones))
        raise peer.error(
            f"it is a distillation config ({listed}). Its student must be PP-OCRv3 to v6. "
            "SVTR and SVTRv2 can be imported only from a config of one network."
        )
    return None


def translate_model(peer: PeerFile) -> dict[str, Any]:
    """Returns our `model` section."""
    section, head = (
        next((key for key in candidates if peer.keys(f"{key}.name")), candidates[0])
        for candidates in (BACKBONES, _HEADS)
    )
    name = peer.take(f"{section}.name")
    if name not in _NETWORKS[section]:
        known = ", ".join(_NETWORKS[section])
        if name == "SVTRv2" and section == _OPENOCR:
            raise peer.error(
                "OpenOCR's SVTRv2 class has BatchNorm in its blocks, unlike the published SVTRv2, "
                f"and cannot be imported. These can: {known}."
            )
        ppocr = ", or a recogniser of PP-OCRv3 to v6" if section == _PADDLEOCR else ""
        raise peer.error(
            f"its network, {name}, is not SVTR or SVTRv2 ({section}.name: {known}){ppocr}."
        )
    for key, supported in {"qkv_bias": "true", "act": "nn.GELU", "sub_num": "2"}.items():
        peer.require(f"{section}.{key}", supported)
    is_svtr = name == "SVTRNet"
    model = _translate_svtr(peer, section) if is_svtr else _translate_svtrv2(peer, section, name)
    model |= {
        "mlp_ratio": peer.take(f"{section}.mlp_ratio", default=4),
        "drop_path": peer.take(f"{section}.drop_path_rate", default=0.1),
        "image": translate_image(
            peer, peer.take(f"{section}.img_size"), is_openocr=section == _OPENOCR
        ),
    }
    return model | _translate_head(peer, section, head, is_svtr) | _translate_rectifier(peer)


def _translate_svtr(peer: PeerFile, section: str) -> dict[str, Any]:
    peer.require(f"{section}.patch_merging", "Conv")
    mixers = peer.take(f"{section}.mixer", default=["Local"] * 6 + ["Global"] * 6)
    return {
        "name": "svtr-tiny",
        "dims": peer.take(f"{section}.embed_dim", default=_TINY["dims"]),
        "depths": peer.take(f"{section}.depth", default=_TINY["depths"]),
        "heads": peer.take(f"{section}.num_heads", default=_TINY["heads"]),
        "mixers": [mixer.lower() for mixer in mixers],
        "windows": peer.take(f"{section}.local_mixer", default=[[7, 11]] * 3),
        "strides": peer.take(f"{section}.sub_k", default=[[2, 1]] * 2),
        # Despite its name, the peers' `prenorm: True` puts the norm after the residual.
        "norm": "post" if peer.flag(f"{section}.prenorm", default=True) else "pre",
    }


def _translate_svtrv2(peer: PeerFile, section: str, name: str) -> dict[str, Any]:
    depths = [int(n) for n in peer.take(f"{section}.depths", default=_TINY["depths"])]
    stages = peer.take(f"{section}.mixer") or _published_mixers(peer, section, depths)

    def per_block(key: str, default: int) -> list[list[int]]:
        """Returns a value for each block. A stage's list is ignored unless it has one for each."""
        given: list[Any] = [*peer.take(f"{section}.{key}", default=[]), *[[]] * len(stages)]
        return [
            [int(n) for n in values] if len(values) == len(stage) else [default] * len(stage)
            for stage, values in zip(stages, given, strict=False)
        ]

    if name == "SVTRv2LNConvTwo33":
        all_kernels, all_counts = per_block("kernel_sizes", 3), per_block("num_convs", 2)
    else:  # These networks use one 5x5 convolution, whatever `local_k` says.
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
    peer.require(f"{section}.use_pos_embed", "false")
    # `pope_bias` can be ignored, since a bias before BatchNorm changes nothing.
    peer.take(f"{section}.feat2d", f"{section}.pope_bias")
    return {
        "name": "svtrv2-tiny",
        "dims": peer.take(f"{section}.dims", default=_TINY["dims"]),
        "depths": depths,
        "heads": peer.take(f"{section}.num_heads", default=_TINY["heads"]),
        "mixers": mixers,
        "windows": windows,
        "strides": peer.take(f"{section}.sub_k", default=[[1, 1], [2, 1]])[: len(stages) - 1],
    }


def _published_mixers(peer: PeerFile, section: str, depths: list[int]) -> list[list[str]]:
    """Returns the mixers of the published SVTRv2 with these depths.

    The peers' own default is the list of SVTRv2-tiny, which fits no other depths.
    """
    for name in ("svtrv2-tiny", "svtrv2-base"):
        preset = model_section({"name": name}).model_dump()
        if preset["depths"] == depths:
            peer.notes.append(f"It names no mixers, so it gets those of {name}.")
            kinds = ("Global" if mixer == "global" else "Conv" for mixer in preset["mixers"])
            return [[next(kinds) for _ in range(depth)] for depth in depths]
    raise peer.error(
        f"its depths, {depths}, need {section}.mixer: a list of blocks for each stage."
    )


def _translate_head(peer: PeerFile, section: str, head: str, is_svtr: bool) -> dict[str, Any]:
    has_pooling = peer.flag(f"{section}.last_stage", default=is_svtr)
    peer.take("Architecture.Neck.name", "model.neck.name", "Loss.name", "loss.name")
    peer.require("Architecture.Neck.encoder_type", "reshape")
    name, head, neck = _find_ctc_branch(peer, section, head)
    peer.require(f"{head}.mid_channels", "none")
    if name == "RCTCDecoder" and not has_pooling:
        return {"head": "columns", "dropout": 0}
    if name in ("CTCDecoder", "CTCHead") and neck and not has_pooling:
        return _translate_context_head(peer, neck)
    if name in ("CTCDecoder", "CTCHead") and has_pooling and not neck:
        # SVTRv2 and mindocr do not pool the width.
        pools_width = is_svtr and section != _MINDOCR
        return {
            "head": "pool",
            "frames": peer.take(f"{section}.out_char_num", default=25) if pools_width else None,
            "out_dim": peer.take(f"{section}.out_channels", default=192),
            "dropout": peer.take(f"{section}.last_drop", default=0.1),
        }
    described = f"{name} with {'an svtr neck and ' if neck else ''}last_stage {has_pooling}"
    raise peer.error(f"its head, {described}, is not one of SVTR's CTC heads.")


def _find_ctc_branch(peer: PeerFile, section: str, head: str) -> _CtcBranch:
    """Finds the CTC head, which may be one branch of a head with several decoders."""
    name = peer.take(f"{head}.name")
    if name in ("GTCDecoder", "MultiHead"):
        peer.notes.append(f"Of its {name}, only the CTC branch is kept.")
    if name == "MultiHead" and "CTCHead" in peer.children(f"{head}.head_list"):
        # PaddleOCR pools for the neck in its backbone or in its head, unless it keeps the grid.
        peer.take(f"{section}.use_pool", f"{head}.use_pool")
        peer.require(f"{section}.feat2d", "false")
        branch = f"{head}.head_list.CTCHead"
        kind = peer.take(f"{branch}.Neck.name", default="reshape")
        if kind not in ("svtr", "reshape"):
            raise peer.error(f"its neck, {kind}, is not svtr or reshape.")
        return _CtcBranch("CTCHead", f"{branch}.Head", f"{branch}.Neck" if kind == "svtr" else None)
    if name == "GTCDecoder":
        head = f"{head}.ctc_decoder"
    neck = f"{head}.svtr_encoder"
    return _CtcBranch(peer.take(f"{head}.name"), head, neck if peer.children(neck) else None)


def _translate_context_head(peer: PeerFile, section: str) -> dict[str, Any]:
    for key, supported in {"num_heads": "8", "qkv_bias": "true", "use_pool": "true"}.items():
        peer.require(f"{section}.{key}", supported)
    # The neck's input is one row high, so the height of a kernel does not matter.
    _, width = peer.take(f"{section}.kernel_size", default=[3, 3])
    if int(width) != 3 or float(peer.take(f"{section}.mlp_ratio", default=2)) != 2:
        raise peer.error(f"{section} must have kernels of width 3, and an mlp_ratio of 2.")
    return {
        "head": "context",
        "out_dim": peer.take(f"{section}.dims", default=64),
        "context_dim": peer.take(f"{section}.hidden_dims", default=120),
        "context_depth": peer.take(f"{section}.depth", default=2),
        "dropout": 0,
    }


def _translate_rectifier(peer: PeerFile) -> dict[str, Any]:
    section = "model.transform" if peer.keys("model.") else "Architecture.Transform"
    name = peer.take(section, f"{section}.name")
    if name is None:
        return {}
    if name not in ("STN_ON", "Aster_TPS"):
        raise peer.error(f"its rectifier, {name}, is not STN_ON or Aster_TPS.")
    peer.require(f"{section}.tps_inputsize", "['32', '64']")
    peer.require(f"{section}.stn_activation", "none")
    rectifier = {
        "size": peer.take(f"{section}.tps_outputsize", default=[32, 100]),
        "points": peer.take(f"{section}.num_control_points", default=20),
        "margins": peer.take(f"{section}.tps_margins", default=[0.05, 0.05]),
        "align_corners": name == "STN_ON",  # Paddle's default is True, and PyTorch's is False.
    }
    return {"rectifier": rectifier}
