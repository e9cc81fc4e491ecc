"""Translates a config of PP-OCRv3 to v6 into a fine-tuning of the matching pretrained model.

We cannot build these networks from a config, so the task is to find a published model of the same
script and size. PaddlePaddle publishes only v5 and v6 as ONNX.
An argument named `section` is the dotted key of the network in the peer's file.
"""

import os
import re
from contextlib import suppress
from typing import Any

from raytrain_ocr.config import DataConfig
from raytrain_ocr.data.text_files import read_dictionary
from raytrain_ocr.errors import InputError
from raytrain_ocr.interop.dictionaries import translate_direction
from raytrain_ocr.interop.peer_file import PeerFile
from raytrain_ocr.interop.recipes import find_dictionary, translate_metric, translate_splits
from raytrain_ocr.models.ppocr.loading import PADDLE2ONNX
from raytrain_ocr.models.ppocr.scripts import main_script

HOW_TO_CONVERT = (
    "export the weights with PaddleOCR's tools/export_model.py, convert the result with "
    f"{PADDLE2ONNX}, put it beside the exported inference.yml, and set train.init_from=FILE.onnx"
)

# The kind of model that has each backbone. Only v6 has sizes, and only `mobile` has languages.
_BACKBONES = {
    "MobileNetV1Enhance": "mobile",
    "PPLCNetV3": "mobile",
    "PPHGNet_small": "server",
    "PPHGNetV2_B4": "server",
    "PPLCNetV4": "v6",
}
_SIZES = ("small", "tiny", "medium")
# PaddleOCR's name for the language of each script. The main models read Chinese and Japanese.
_MAIN = "ch"
_SCRIPTS = {
    **dict.fromkeys(("CJK", "HIRAGANA", "KATAKANA"), _MAIN),
    "ARABIC": "arabic",
    "CYRILLIC": "cyrillic",
    "DEVANAGARI": "devanagari",
    "GREEK": "el",
    "HANGUL": "korean",
    "KANNADA": "ka",
    "TAMIL": "ta",
    "TELUGU": "te",
    "THAI": "th",
}
_IN_MAIN, _LATIN = (_MAIN, "chinese_cht", "japan"), ("en", "latin")
_LANGUAGES = {*_SCRIPTS.values(), *_IN_MAIN, *_LATIN, "eslav"}
_PUBLISHED = _LANGUAGES - {*_IN_MAIN, "ka"}  # These have a mobile model of v5.
# The language of each official dictionary.
_DICTIONARIES = {
    "ppocr_keys_v1.txt": _MAIN,
    **{f"ppocr{name}_dict.txt": _MAIN for name in ("v4_doc", "v5", "v6", "v6_tiny")},
    **{f"{name}_dict.txt": name for name in _LANGUAGES - {_MAIN, "el", "eslav", "th"}},
    **{f"ppocrv5_{name}_dict.txt": name for name in _PUBLISHED},
}
_NAMED_LANGUAGE = re.compile(rf"(?<![a-z])({'|'.join(_LANGUAGES - {_MAIN})})_pp-ocrv\d")
_NAMED_SIZE = re.compile(rf"pp-?ocrv6_({'|'.join(_SIZES)})")
# A download is a file that is named after its model, or is in a folder that ends in `_train`.
_DOWNLOAD = re.compile(r"(?i)pp-ocrv\d\w*(_train/\w+|_rec(_doc)?(_pretrained)?)(\.pdparams)?$")


def find_ppocr(peer: PeerFile) -> str | None:
    """Returns the section of the PP-OCR recogniser in the file, or None if it has none."""
    student = f"Architecture.Models.{peer.values.get('Metric.key') or 'Student'}"
    for section in ("Architecture", student):
        # PP-OCRv2 has v3's backbone, but one head on an RNN. Users may take v3's second head off.
        if peer.values.get(f"{section}.Backbone.name") in _BACKBONES and (
            peer.values.get(f"{section}.Head.name") == "MultiHead"
            or peer.values.get(f"{section}.Neck.encoder_type") == "svtr"
        ):
            return section
    return None


def translate_ppocr(peer: PeerFile, section: str, given: str | None) -> dict[str, Any]:
    """Returns the recipe of experiments/finetune.yaml, with the peer's data, metric and model."""
    named, space = find_dictionary(peer)
    keys = (f"{section}.pretrained", "Global.pretrained_model", "Global.checkpoints")
    weights = [path for key in keys if (path := peer.take(key))]
    data, dictionary = translate_splits(peer), given or named or ""
    # The most reliable name is first. People edit a copy's paths, but seldom its model's name.
    names = [
        *filter(_DOWNLOAD.search, weights),
        os.path.basename(named or ""),
        peer.take("Global.model_name", default=""),
        *weights,
        os.path.basename(peer.path),
    ]
    if os.path.basename(dictionary) in _DICTIONARIES:
        peer.notes.append(
            f"{os.path.basename(dictionary)} is not needed: the model keeps its dictionary, and "
            "gains the new characters of the labels. For exactly that file, set data.dictionary."
        )
    elif dictionary:
        data |= {"dictionary": peer.find_file(dictionary), "space": space}
    language = _language(peer, [data.get("dictionary", dictionary), named or ""], names)
    base = _published_model(peer, section, language, names)
    peer.notes.append(
        f"This fine-tunes the pretrained {base}"
        f"{', for the student of its distillation' * (section != 'Architecture')}. Only v5 and v6 "
        "are published as ONNX. For another base, set train.init_from. Its optimizer, learning "
        "rate, epochs, batch size and augmentation are for training from scratch, so our recipe "
        "for fine-tuning takes their place."
    )
    if language not in {*_PUBLISHED, *_IN_MAIN}:
        peer.notes.append(
            "No published model reads its script, so the base must learn that from your lines. "
            "That needs many of them, and model.freeze_encoder=0."
        )
    if own_weights := [path for path in weights if not _DOWNLOAD.search(path)]:
        peer.notes.append(
            f"Its own weights, {own_weights[-1]}, are not used, because a .pdparams file does not "
            f"hold the network. To start from them, {HOW_TO_CONVERT}."
        )
    train = {"init_from": base, "steps": "auto", "batch_size": 8}
    return {
        "name": peer.run_name,
        "seed": peer.take("Global.seed"),
        "data": data,
        "train": train | translate_metric(peer),
        "model": {"direction": translate_direction(peer, given, None)},
    }


def _language(peer: PeerFile, dictionaries: list[str], names: list[str]) -> str:
    """Returns PaddleOCR's name for the language, or the name of a script that it lacks.

    The dictionary decides, because the configs of languages start from the main model's weights.
    """
    for file in filter(None, dictionaries):
        if official := _DICTIONARIES.get(os.path.basename(file)):
            return official
        if os.path.isfile(os.path.expanduser(file)):
            with suppress(InputError):  # Training says what is wrong with it, and has the keys.
                if script := main_script(read_dictionary(DataConfig(dictionary=file)) or []):
                    return _SCRIPTS.get(script, script)
    return _first(_NAMED_LANGUAGE, names) or _MAIN


def _published_model(peer: PeerFile, section: str, language: str, names: list[str]) -> str:
    """Returns the value for `train.init_from`. The right script matters more than the size."""
    kind = _BACKBONES[peer.take(f"{section}.Backbone.name")]
    size = peer.take(f"{section}.Backbone.model_size", f"{section}.Backbone.config_name")
    if language in _PUBLISHED and (kind == "mobile" or language not in _LATIN):
        return f"hf://PaddlePaddle/{language}_PP-OCRv5_mobile_rec_onnx"
    if kind == "v6":
        return f"ppocrv6-{size if size in _SIZES else _first(_NAMED_SIZE, names) or _SIZES[0]}"
    return f"hf://PaddlePaddle/PP-OCRv5_{kind}_rec_onnx"


def _first(pattern: re.Pattern[str], names: list[str]) -> str | None:
    return next((found[1] for name in names if (found := pattern.search(name.lower()))), None)
