"""Translates a config of PP-OCRv3 to v6 into a fine-tuning of the matching pretrained model.

We cannot build these networks from a config, so the task is to tell which published model is meant.
An argument named `section` is the dotted key of the network in the peer's file.
"""

import os
import re
from typing import Any, NamedTuple

from raytrain_ocr.interop.peer_file import PeerFile
from raytrain_ocr.interop.recipes import find_dictionary, translate_metric, translate_splits

HOW_TO_CONVERT = (
    "export the weights with PaddleOCR's tools/export_model.py, convert the result with "
    "paddle2onnx, put it beside the exported inference.yml, and set train.init_from=FILE.onnx"
)


class _Model(NamedTuple):
    """A published recogniser."""

    version: str
    size: str
    variant: str = ""  # A language, or "doc". The main model, for Chinese and English, has none.

    @property
    def name(self) -> str:
        name = f"PP-OCRv{self.version}_{self.size}_rec"
        return f"{name}_doc" if self.variant == "doc" else f"{self.variant}_{name}".lstrip("_")

    @property
    def place(self) -> str:
        """Its value for `train.init_from`."""
        is_named = self.version == "6"
        return f"ppocrv6-{self.size}" if is_named else f"hf://PaddlePaddle/{self.name}_onnx"


_SHARED_LANGUAGES = ("en", "arabic", "cyrillic", "devanagari", "korean", "latin", "ta", "te")
_V3_LANGUAGES = (*_SHARED_LANGUAGES, "chinese_cht", "japan", "ka")
_V5_LANGUAGES = (*_SHARED_LANGUAGES, "el", "eslav", "th")
# The models of each backbone. If the config leaves several, the first of them is taken.
_MODELS = {
    "MobileNetV1Enhance": [_Model("3", "mobile", language) for language in ("", *_V3_LANGUAGES)],
    "PPLCNetV3": [
        *(_Model("5", "mobile", language) for language in ("", *_V5_LANGUAGES)),
        *(_Model("4", "mobile", language) for language in ("", "en")),
    ],
    "PPHGNet_small": [_Model("4", "server"), _Model("4", "server", "doc")],
    "PPHGNetV2_B4": [_Model("5", "server")],
    "PPLCNetV4": [_Model("6", size) for size in ("small", "tiny", "medium")],
}
# What the name of each official dictionary says about the model.
_DICTIONARIES = {
    "ppocr_keys_v1.txt": {"variant": ""},
    "ppocrv4_doc_dict.txt": {"version": "4", "variant": "doc"},
    "ppocrv5_dict.txt": {"version": "5", "variant": ""},
    "ppocrv6_dict.txt": {"version": "6"},
    "ppocrv6_tiny_dict.txt": {"version": "6", "size": "tiny"},
    **{f"{name}_dict.txt": {"variant": name} for name in _V3_LANGUAGES},
    **{f"ppocrv5_{name}_dict.txt": {"version": "5", "variant": name} for name in _V5_LANGUAGES},
}
_LANGUAGES = "|".join(sorted({*_V3_LANGUAGES, *_V5_LANGUAGES}))
_NAME = re.compile(rf"(?:(?<![a-z])({_LANGUAGES})_)?pp-ocrv(\d)(?:_(tiny|small|medium))?(\w*)")
# A download is a file that is named after its model, or is in a folder that ends in `_train`.
_DOWNLOAD = re.compile(r"(?i)pp-ocrv\d\w*(_train/\w+|_rec(_doc)?(_pretrained)?)(\.pdparams)?$")


def find_ppocr(peer: PeerFile) -> str | None:
    """Returns the section of the PP-OCR recogniser in the file, or None if it has none."""
    student = f"Architecture.Models.{peer.values.get('Metric.key') or 'Student'}"
    for section in ("Architecture", student):
        # PP-OCRv2 has v3's backbone, but one head on an RNN. Users may take v3's second head off.
        if peer.values.get(f"{section}.Backbone.name") in _MODELS and (
            peer.values.get(f"{section}.Head.name") == "MultiHead"
            or peer.values.get(f"{section}.Neck.encoder_type") == "svtr"
        ):
            return section
    return None


def translate_ppocr(peer: PeerFile, section: str, dictionary: str | None) -> dict[str, Any]:
    """Returns the recipe of experiments/finetune.yaml, with the peer's data, metric and model."""
    named, space = find_dictionary(peer)
    keys = (f"{section}.pretrained", "Global.pretrained_model", "Global.checkpoints")
    weights = [path for key in keys if (path := peer.take(key))]
    model, *others = _match_models(peer, section, os.path.basename(named or ""), weights)
    peer.notes.append(
        f"This fine-tunes the pretrained {model.name}"
        f"{', the student of its distillation' * (section != 'Architecture')}. Its optimizer, "
        "learning rate, epochs, batch size and augmentation are for training from scratch, so our "
        "recipe for fine-tuning takes their place."
    )
    if others:
        peer.notes.append(
            "It does not say which model it is for, so this is the likeliest. For another, set "
            "train.init_from to its name, to hf://ORG/NAME or to its ONNX file."
        )
    if model.version in ("3", "4"):
        peer.notes.append(
            f"PaddlePaddle may not publish {model.name} as ONNX, as it does v5 and v6. If it "
            f"cannot be fetched, start from a newer model, or {HOW_TO_CONVERT}."
        )
    if own_weights := [path for path in weights if not _DOWNLOAD.search(path)]:
        peer.notes.append(
            f"Its own weights, {own_weights[-1]}, are not used, because a .pdparams file does not "
            f"hold the network. To start from them, {HOW_TO_CONVERT}."
        )

    data, dictionary = translate_splits(peer), dictionary or named or ""
    if os.path.basename(dictionary) in _DICTIONARIES:
        peer.notes.append(
            f"{os.path.basename(dictionary)} is not needed: the model keeps its dictionary, and "
            "gains the new characters of the labels. For exactly that file, set data.dictionary."
        )
    elif dictionary:
        data |= {"dictionary": peer.find_file(dictionary), "space": space}
    train = {"init_from": model.place, "steps": "auto", "batch_size": 8}
    return {"seed": peer.take("Global.seed"), "data": data, "train": train | translate_metric(peer)}


def _match_models(
    peer: PeerFile, section: str, dictionary: str, weights: list[str]
) -> list[_Model]:
    """Returns the published models that the config may be for, the likeliest first."""
    models = _MODELS[peer.take(f"{section}.Backbone.name")]
    official = _DICTIONARIES.get(dictionary, {})
    # The most reliable clue is first. People edit a copy's paths, but seldom its model's name.
    clues = [
        {"size": peer.take(f"{section}.Backbone.model_size", f"{section}.Backbone.config_name")},
        *(_parse_name(path) for path in weights if _DOWNLOAD.search(path)),
        official,
        _parse_name(peer.take("Global.model_name", default="")),
        {"version": "4"} if official else {},  # A dictionary without a version predates v5.
        *map(_parse_name, weights),
        _parse_name(os.path.basename(peer.path)),
    ]
    # The variant goes before the version, since the right script matters more.
    for field in ("size", "variant", "version"):
        for clue in clues:
            models = [m for m in models if getattr(m, field) == clue.get(field)] or models
    return models


def _parse_name(text: str) -> dict[str, str]:
    """Returns the fields of `_Model` that a name or a path gives, in the old or the new style."""
    if not (found := _NAME.search(text.lower())):
        return {}
    language, version, size, rest = found.groups("")
    return {"version": version, "size": size, "variant": "doc" if "_doc" in rest else language}
