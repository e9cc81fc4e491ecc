"""Converts the SVTR weights of OpenOCR or PaddleOCR to a checkpoint with the same outputs."""

import re

from torch import Tensor

from raytrain_ocr.config import Config, with_values
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import new_folder
from raytrain_ocr.interop.configs import ImportedConfig
from raytrain_ocr.interop.transforms import uses_bgr
from raytrain_ocr.interop.unpickle import read_tensors
from raytrain_ocr.models.svtr.family import SvtrConfig
from raytrain_ocr.runs import checkpoint

_CONTEXT_UNITS = {"1": "narrow.0", "2": "narrow.1", "3": "widen", "4": "merge.0", "1x1": "merge.1"}
# These substitutions turn the name of a peer's tensor into ours. They are applied in order.
_RENAMES = {
    r"^backbone\.": "encoder.",
    r"^decoder\.ctc_decoder\.|^head\.ctc_head\.": "decoder.",
    r"^head\.ctc_encoder\.encoder\.": "decoder.svtr_encoder.",
    r"^(head|decoder)\.fc\.": "classifier.",
    r"\._mean$": ".running_mean",
    r"\._variance$": ".running_var",
    r"(patch_embed\.proj|pope\.patch_embed)\.": "stem.",
    r"pos_embed$": "positions",
    r"^encoder\.(stages\.\d+\.)?last_conv": "head.project",
    r"^decoder\.w_atten_block\.(attn(?=\.))?": lambda m: "head.rows." + ("mixer" if m[1] else ""),
    r"^decoder\.fc_kv": "head.key_value",
    r"^decoder\.char_token": "head.query",
    r"^decoder\.svtr_encoder\.svtr_block": "head.blocks",
    r"^decoder\.svtr_encoder\.norm": "head.norm",
    r"^decoder\.svtr_encoder\.conv(1x1|\d)": lambda m: "head." + _CONTEXT_UNITS[m[1]],
    r"^((?:encoder\.stem|head\.(?:narrow|widen|merge))[.\d]*)\.conv\.": r"\1.0.",
    r"^((?:encoder\.stem|head\.(?:narrow|widen|merge))[.\d]*)\.norm\.": r"\1.1.",
    r"mixer(\.local_mixer)?(?=\.(weight|bias)$)": "mixer.0",
    r"mlp\.fc1": "mlp.0",
    r"mlp\.fc2": "mlp.2",
    r"^transform\.stn_head\.stn_convnet\.(\d+)": lambda m: (
        f"rectifier.convolutions.{int(m[1]) // 2}"
    ),
    r"^transform\.stn_head\.stn_fc1\.0": "rectifier.hidden",
    r"^transform\.stn_head\.stn_fc1\.1": "rectifier.norm",
    r"^transform\.stn_head\.stn_fc2": "rectifier.points",
}
# We compute these buffers ourselves, so they are not copied.
_DERIVED = re.compile(r"\.mask$|^transform\.tps\.|num_batches_tracked$")


def convert(imported: ImportedConfig, weights: str, out: str) -> list[str]:
    """Is `Family.import_weights`."""
    config, peer, folder = _with_peer_text_rules(imported.config), imported.peer, Location.of(out)
    assert isinstance(config.model, SvtrConfig)
    if imported.tokens is None:
        raise peer.error(
            f"its dictionary, {config.data.dictionary}, was not found. Give --dictionary."
        )

    with new_folder(folder, "|".join(map(re.escape, (checkpoint.WEIGHTS, checkpoint.MANIFEST)))):
        model = config.model.build(config.model.vocabulary(imported.tokens))
        state = model.state_dict()
        unused = _copy_weights(state, Location.of(weights), config.model, uses_bgr(peer))
        tensors = {checkpoint.WEIGHTS: state}
        checkpoint.save(folder, config, model.vocab, checkpoint.Progress(), tensors)
    return unused


def _with_peer_text_rules(config: Config) -> Config:
    """Returns the config with the settings under which it predicts as the peer does.

    There is no training data to resolve an `auto`. The peers use neither NFC normalisation nor
    Unicode's bidirectional order.
    """
    values = {
        "model.direction": "rtl" if config.model.direction == "rtl" else "ltr",
        "model.image.rotate_tall": config.model.image.rotation_ratio,
        "model.bidi": False,
        "model.normalize_labels": False,
    }
    return with_values(config, values)


def _copy_weights(
    state: dict[str, Tensor], file: Location, model: SvtrConfig, bgr: bool
) -> list[str]:
    """Copies the peer's weights into `state`, and returns the names of the unused ones."""
    from_paddle = file.name.endswith(".pdparams")
    stored = {name: t for name, t in read_tensors(file).items() if not _DERIVED.search(name)}
    their_names = _map_names(list(stored), model)
    theirs = {
        ours: _convert_layout(ours, stored[name], from_paddle) for ours, name in their_names.items()
    }
    for name, tensor in state.items():
        if _DERIVED.search(name):
            continue
        if name not in theirs or theirs[name].numel() != tensor.numel():
            raise InputError(_describe_mismatch(file, name, theirs.get(name), tensor))
        tensor.copy_(theirs.pop(name).reshape(tensor.shape))

    # Our stem's convolutions have no bias. A bias before BatchNorm only shifts the running mean.
    for unit in ("encoder.stem.0", "encoder.stem.1"):
        state[f"{unit}.1.running_mean"] -= theirs.pop(f"{unit}.0.bias", 0)
    if bgr:  # Our images are RGB, so the input channels of the first layers are reversed.
        for name in {"encoder.stem.0.0.weight", "rectifier.convolutions.0.0.weight"} & set(state):
            state[name].copy_(state[name].flip(1))
    if from_paddle:  # Paddle's last dropout scales down at inference instead of up in training.
        state["classifier.weight"] *= 1 - model.dropout
    return [their_names[name] for name in theirs]


def _convert_layout(name: str, tensor: Tensor, from_paddle: bool) -> Tensor:
    if from_paddle and tensor.ndim == 2:  # Paddle's linear weights are (in_features, out_features).
        return tensor.T
    if re.match(r"head\.(narrow|merge)", name) and tensor.ndim == 4:
        # The input is one row high, so only the kernel's middle row has an effect.
        return tensor[:, :, tensor.shape[2] // 2]
    return tensor


def _map_names(names: list[str], model: SvtrConfig) -> dict[str, str]:
    """Returns the peer's name of each tensor, keyed by our name."""
    renamed = {}
    for original in names:
        name = original
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
        renamed[name] = original
    return _renumber_stages(renamed, model)


def _renumber_stages(names: dict[str, str], model: SvtrConfig) -> dict[str, str]:
    """Renames the keys to our layout, in which a stage is its blocks and then its downsampling.

    The peers' SVTRv2 skips a block number where it flattens the feature map.
    """
    prefixes: dict[str, str] = {}
    for stage, depth in enumerate(model.depths):
        ours = f"encoder.stages.{stage}"
        block = re.compile(rf"encoder\.(blocks{stage + 1}|stages\.{stage}\.blocks)\.(\d+)\.")
        blocks = {int(found[2]): found[0] for found in map(block.match, names) if found}
        prefixes |= {
            blocks[n]: f"{ours}.{index}." for index, n in enumerate(sorted(blocks)[:depth])
        }
        for merge in (f"encoder.sub_sample{stage + 1}", f"{ours}.downsample"):
            prefixes |= {
                f"{merge}.conv.": f"{ours}.{depth}.0.",
                f"{merge}.norm.": f"{ours}.{depth}.1.",
            }

    def moved(name: str) -> str:
        old = next((old for old in prefixes if name.startswith(old)), None)
        return name.replace(old, prefixes[old], 1) if old else name

    return {moved(name): original for name, original in names.items()}


def _describe_mismatch(file: Location, name: str, theirs: Tensor | None, ours: Tensor) -> str:
    if theirs is not None and name.startswith("classifier") and len(theirs) != len(ours):
        return (
            f"{file} has {len(theirs):,} classes, but the dictionary and use_space_char make "
            f"{len(ours):,}. Give the --dictionary that it was trained with."
        )
    found = "nothing" if theirs is None else f"the shape {tuple(theirs.shape)}"
    return f"{file} does not fit its config: for {name}, {tuple(ours.shape)}, it has {found}."
