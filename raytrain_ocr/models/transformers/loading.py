"""Converts a TrOCR of `transformers` into a checkpoint."""

import json
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from raytrain_ocr.config import build_config
from raytrain_ocr.errors import InputError, first_line, missing_package
from raytrain_ocr.files.location import Location
from raytrain_ocr.models.transformers.extra import require_trocr
from raytrain_ocr.models.transformers.family import TrocrConfig
from raytrain_ocr.runs.checkpoint import WEIGHTS, Checkpoint, Progress

_FILTERS = {2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.


def is_config(file: Location) -> bool:
    with suppress(OSError, InputError, ValueError, LookupError, TypeError):
        return bool(json.loads(file.read())["decoder"]["model_type"] == "trocr")
    return False


def load(source: str, shown_as: Location, revision: str = "main") -> Checkpoint:
    """Returns the model as a checkpoint in memory. `source` is a folder or a repository's name."""
    require_trocr()
    from transformers import TrOCRProcessor, VisionEncoderDecoderModel
    from transformers.utils import logging

    from raytrain_ocr.models.transformers.model import Trocr

    logging.set_verbosity_error()  # It would advise training the pooler, which is not used.
    logging.disable_progress_bar()

    def fetch(kind: Any, **options: Any) -> Any:
        options |= {"revision": revision, "trust_remote_code": False}
        with suppress(Exception):  # With an incomplete cache, it fails in many ways.
            return kind.from_pretrained(source, local_files_only=True, **options)
        return kind.from_pretrained(source, **options)

    try:
        network, loading = fetch(VisionEncoderDecoderModel, output_loading_info=True)
        processor = fetch(TrOCRProcessor)
    except Exception as error:  # A file is missing or damaged, or the download broke off.
        # Without this package, `transformers` takes a small TrOCR's tokenizer for tiktoken's.
        if "tiktoken" in str(error) and not find_spec("sentencepiece"):
            raise InputError(f"{shown_as} {missing_package('sentencepiece')}") from None
        raise InputError(f"Cannot open the TrOCR {shown_as}: {first_line(error)}") from None
    if missing := sorted(name for name in loading["missing_keys"] if ".pooler." not in name):
        raise InputError(f"{shown_as} lacks {len(missing)} weights, such as {missing[0]}.")

    config = _config(network, processor, shown_as)
    model = Trocr(config, config.vocabulary())
    network.encoder.pooler = None
    # The copy separates the tied weights, which a safetensors file cannot share.
    weights = {name: t.float().clone() for name, t in network.state_dict().items()}
    model.network.load_state_dict(weights, assign=True)
    whole = build_config({"model": config.model_dump()})
    return Checkpoint.in_memory(
        shown_as, whole, model.vocab, Progress(), {WEIGHTS: model.state_dict()}
    )


def _config(network: Any, processor: Any, shown_as: Location) -> TrocrConfig:
    resizing, tokens, decoder = (
        processor.image_processor,
        network.generation_config,
        network.config.decoder,
    )
    if {*resizing.image_mean, *resizing.image_std} != {0.5} or resizing.resample not in _FILTERS:
        raise InputError(f"{shown_as} prepares its images unlike TrOCR, which is not supported.")
    if len(processor.tokenizer) <= len(processor.tokenizer.all_special_tokens):
        raise InputError(f"{shown_as} lacks the files of its tokenizer.")
    start, end = (
        getattr(decoder, name) if getattr(tokens, name) is None else getattr(tokens, name)
        for name in ("decoder_start_token_id", "eos_token_id")
    )
    definition = {
        "network": network.config.to_dict() | {"_name_or_path": ""},
        "tokenizer": processor.tokenizer.backend_tokenizer.to_str(),
        "start": start,
        "end": end,
    }
    size = (resizing.size["height"], resizing.size["width"])
    image: Any = {"sizes": [size], "resample": _FILTERS[resizing.resample]}
    longest = min(
        TrocrConfig.model_fields["max_tokens"].default, decoder.max_position_embeddings - 2
    )
    return TrocrConfig(
        name="trocr", image=image, max_tokens=longest, definition=json.dumps(definition)
    )
