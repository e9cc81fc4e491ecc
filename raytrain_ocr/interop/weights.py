"""An OpenOCR or PaddleOCR SVTR checkpoint, as one of ours that gives the same outputs."""

import re

from torch import Tensor

from raytrain_ocr import checkpoint
from raytrain_ocr.config import Config, SvtrConfig, with_values
from raytrain_ocr.errors import InputError
from raytrain_ocr.interop.configs import import_config
from raytrain_ocr.interop.transforms import reads_bgr
from raytrain_ocr.interop.unpickle import read_tensors
from raytrain_ocr.location import Location
from raytrain_ocr.models import build_model
from raytrain_ocr.outputs import new_folder

_CONTEXT_UNITS = {"1": "narrow.0", "2": "narrow.1", "3": "widen", "4": "merge.0", "1x1": "merge.1"}
# Applied in order to each of the peer's names.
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
# Constants that we compute ourselves.
_DERIVED = re.compile(r"\.mask$|^transform\.tps\.|num_batches_tracked$")


def import_weights(config_file: str, weights: str, out: str, dictionary: str | None) -> list[str]:
    """Writes a checkpoint. Returns the names of the peer's tensors that have no part in it."""
    imported, folder = import_config(config_file, dictionary), Location.of(out)
    config, peer = _reading_as_the_peer(imported.config), imported.peer
    if not isinstance(config.model, SvtrConfig) or not peer.keys("Architecture."):
        raise peer.error("only the weights of OpenOCR and PaddleOCR can be imported.")
    if imported.tokens is None:
        raise peer.error(f"its dictionary, {config.data.dictionary}, is absent. Give --dictionary.")

    with new_folder(folder, "|".join(map(re.escape, (checkpoint.WEIGHTS, checkpoint.MANIFEST)))):
        model = build_model(config.model, config.model.vocabulary(imported.tokens))
        own = model.state_dict()
        unused = _fill(own, Location.of(weights), config.model, reads_bgr(peer))
        tensors = {checkpoint.WEIGHTS: own}
        checkpoint.save(folder, config, model.vocab, checkpoint.Progress(), tensors)
    return unused


def _reading_as_the_peer(config: Config) -> Config:
    """No data will settle an `auto`, and the peers use neither NFC nor Unicode's bidi order."""
    settled = {
        "model.direction": "rtl" if config.model.direction == "rtl" else "ltr",
        "model.image.rotate_tall": config.model.image.rotation_ratio,
        "model.bidi": False,
        "model.normalize_labels": False,
    }
    return with_values(config, settled)


def _fill(own: dict[str, Tensor], file: Location, model: SvtrConfig, bgr: bool) -> list[str]:
    """Copies the peer's weights into `own`, and returns the names of those that are left over."""
    from_paddle = file.name.endswith(".pdparams")
    stored = {name: t for name, t in read_tensors(file).items() if not _DERIVED.search(name)}
    their_names = _their_names(list(stored), model)
    theirs = {
        ours: _laid_out(ours, stored[name], from_paddle) for ours, name in their_names.items()
    }
    for name, tensor in own.items():
        if _DERIVED.search(name):
            continue
        if name not in theirs or theirs[name].numel() != tensor.numel():
            raise InputError(_mismatch(file, name, theirs.get(name), tensor))
        tensor.copy_(theirs.pop(name).reshape(tensor.shape))

    for unit in (
        "encoder.stem.0",
        "encoder.stem.1",
    ):  # A bias before BatchNorm only shifts its mean.
        own[f"{unit}.1.running_mean"] -= theirs.pop(f"{unit}.0.bias", 0)
    if bgr:
        for name in {"encoder.stem.0.0.weight", "rectifier.convolutions.0.0.weight"} & set(own):
            own[name].copy_(own[name].flip(1))
    if from_paddle:  # Its last dropout scales down at inference, not up in training.
        own["classifier.weight"] *= 1 - model.dropout
    return [their_names[name] for name in theirs]


def _laid_out(name: str, tensor: Tensor, from_paddle: bool) -> Tensor:
    if from_paddle and tensor.ndim == 2:  # Its linear layers are (inputs, outputs).
        return tensor.T
    if re.match(r"head\.(narrow|merge)", name) and tensor.ndim == 4:
        # The input is one row, which meets only the middle row of a kernel.
        return tensor[:, :, tensor.shape[2] // 2]
    return tensor


def _their_names(names: list[str], model: SvtrConfig) -> dict[str, str]:
    """The peer's name for each of ours."""
    renamed = {}
    for original in names:
        name = original
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
        renamed[name] = original
    return _with_our_stages(renamed, model)


def _with_our_stages(names: dict[str, str], model: SvtrConfig) -> dict[str, str]:
    """A stage is its blocks and then its merge. SVTRv2 skips a number where it flattens."""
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


def _mismatch(file: Location, name: str, theirs: Tensor | None, ours: Tensor) -> str:
    if theirs is not None and name.startswith("classifier") and len(theirs) != len(ours):
        return (
            f"{file} has {len(theirs):,} classes, but the dictionary and use_space_char make "
            f"{len(ours):,}. Give the --dictionary that it was trained with."
        )
    found = "nothing" if theirs is None else f"the shape {tuple(theirs.shape)}"
    return f"{file} does not fit its config: for {name}, {tuple(ours.shape)}, it has {found}."
