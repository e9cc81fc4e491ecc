"""Translates the data and training settings of a PaddleOCR, OpenOCR or mindocr config."""

import os
from typing import Any

from raytrain_ocr.interop.peer_file import PeerFile
from raytrain_ocr.interop.transforms import translate_augmentation

_SCHEDULES = {"cosine": "cosine", "onecycle": "onecycle", "step": "step", "const": "constant"}
_OPTIMIZERS = {"adamw": "adamw", "adam": "adamw", "sgd": "sgd", "momentum": "sgd"}


def translate_recipe(peer: PeerFile) -> dict[str, Any]:
    """Returns our `seed`, and our `data`, `train` and `optim` sections."""
    epochs = peer.take("Global.epoch_num", "scheduler.num_epochs", default=30)
    batch_size = peer.take(
        "Train.loader.batch_size_per_card", "Train.sampler.first_bs", "train.loader.batch_size",
        "common.batch_size",
    )  # fmt: skip
    peer.notes.append(
        "train.batch_size is its batch size for one GPU. Ours is global: multiply it by the number "
        "of GPUs that the learning rate was chosen for."
    )
    validations = peer.take("Global.eval_batch_step", default=[])
    train = {
        "epochs": epochs,
        "batch_size": batch_size,
        "log_every": peer.take("Global.print_batch_step", "system.log_interval"),
        "validate_every": validations[-1]
        if isinstance(validations, list) and validations
        else None,
    } | translate_metric(peer)
    for key in ("Global.pretrained_model", "Global.checkpoints", "model.pretrained"):
        if isinstance(weights := peer.values.get(key), str) and "/" in weights:
            peer.notes.append(
                f"For train.init_from, run `import weights` on {peer.find_file(weights)}."
            )
    seed = peer.take("Global.seed", "system.seed")
    return {
        "seed": seed,
        "data": translate_splits(peer) | translate_augmentation(peer),
        "train": train,
        "optim": _translate_optim(peer, int(epochs)),
    }


def find_dictionary(peer: PeerFile) -> tuple[str | None, bool]:
    """Returns the dictionary's path, and whether a space is added to its characters.

    As in OpenOCR, the keys in `Global` take precedence over those of the transforms.
    """

    def keys_named(name: str) -> list[str]:
        keys = peer.keys(suffix=f".{name}")
        return sorted(keys, key=lambda key: not key.startswith(("Global", "common")))

    path = peer.take(*keys_named("character_dict_path"))
    return path, peer.flag(*keys_named("use_space_char"), default=False)


def translate_metric(peer: PeerFile) -> dict[str, Any]:
    """Returns our `train.metric`, or nothing if the peer's main metric is not accuracy."""
    if peer.take("Metric.main_indicator", "metric.main_indicator") != "acc":
        return {}
    peer.notes.append("Scoring is strict here: case and spaces count, so scores may be lower.")
    return {"metric": "accuracy"}


def translate_splits(peer: PeerFile) -> dict[str, Any]:
    """Returns our `data.train` and `data.val`."""
    return {
        "train": _translate_sources(peer, "Train.dataset", "train.dataset"),
        "val": _translate_sources(peer, "Eval.dataset", "eval.dataset"),
    }


def _translate_sources(peer: PeerFile, *sections: str) -> list[dict[str, Any]] | None:
    def take_list(*names: str) -> list[str]:
        value = peer.take(*(f"{at}.{name}" for at in sections for name in names), default=[])
        return value if isinstance(value, list) else [value]

    base = "".join(take_list("dataset_root"))
    folders = [os.path.join(base, name) for name in take_list("data_dir_list", "data_dir")]
    files = [os.path.join(base, name) for name in take_list("label_file_list", "label_file")]
    take_list("name", "type")  # This only marks them as used. We detect the format from the files.
    sources: list[dict[str, Any]] = [{"path": peer.find_file(path)} for path in files or folders]
    for source, file, folder in zip(sources, files, folders * len(files), strict=False):
        # A folder such as `./` exists everywhere, so look first where its label file was found.
        source["root"] = peer.find_file(folder, prefer_config_folder=source["path"] != file)
    weights = take_list("ratio_list", "sample_ratio") if sections[0].startswith("Train") else []
    for source, weight in zip(sources, weights * len(sources), strict=False):
        source["weight"] = weight
    return sources or None


def _translate_optim(peer: PeerFile, epochs: int) -> dict[str, Any]:
    def translate_name(table: dict[str, str], *keys: str) -> str | None:
        """Returns our name for the value. The keys count as used only if we have one."""
        theirs = str(next((peer.values[key] for key in keys if key in peer.values), "")).lower()
        name = next((name for word, name in table.items() if word in theirs), None)
        peer.take(*(keys if name else ()))
        return name

    warmup = peer.take(
        "LRScheduler.warmup_epoch",
        "Optimizer.lr.warmup_epoch",
        "scheduler.warmup_epochs",
        default=0,
    )
    if float(warmup) >= epochs:
        peer.notes.append(
            f"Its warm-up of {warmup} epochs outlasts the run; it is now a tenth of it."
        )
        warmup = epochs / 10
    clips = peer.flag("train.clip_grad", default=not peer.keys("train.clip_norm"))
    clip = peer.take("Global.grad_clip_val", "Optimizer.clip_norm_global", "train.clip_norm")
    decay = ("Optimizer.weight_decay", "optimizer.weight_decay", "Optimizer.regularizer.factor")
    optimizer = translate_name(_OPTIMIZERS, "Optimizer.name", "optimizer.opt")
    if not optimizer:
        peer.notes.append("It names no supported optimizer. AdamW takes its place.")
    return {
        "name": optimizer or "adamw",
        "lr": peer.take("Optimizer.lr", "Optimizer.lr.learning_rate", "scheduler.lr"),
        "momentum": peer.take("Optimizer.beta1", "Optimizer.momentum", "optimizer.momentum"),
        "beta2": peer.take("Optimizer.beta2", default=0.999),
        "weight_decay": peer.take(*decay, default=0),
        "clip": clip if clips and float(clip or 0) > 0 else None,
        "schedule": translate_name(
            _SCHEDULES, "LRScheduler.name", "Optimizer.lr.name", "scheduler.scheduler"
        ),
        "warmup": float(warmup) / epochs,
    }
