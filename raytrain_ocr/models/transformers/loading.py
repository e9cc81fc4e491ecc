"""Converts a `VisionEncoderDecoderModel` of `transformers` into a checkpoint."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from raytrain_ocr.config import build_config
from raytrain_ocr.errors import InputError, first_line, missing_package
from raytrain_ocr.files.location import Location
from raytrain_ocr.models.transformers import processors
from raytrain_ocr.models.transformers.definition import (
    Definition,
    input_size,
    most_tokens,
    refuse_other_code,
    require_transformers,
)
from raytrain_ocr.models.transformers.family import TEXTELLER, TransformersConfig
from raytrain_ocr.models.transformers.model import EncoderDecoder
from raytrain_ocr.runs.checkpoint import WEIGHTS, Checkpoint, Progress

# TrOCR reads lines. The others read formulas or pages.
_LINE_TOKENS, _PAGE_TOKENS = 128, 1024
# The keys of generation_config.json that are passed on to `generate`.
_FOLLOWED = re.compile(
    r"forced_[be]os_token_id|no_repeat_ngram_size|(repetition|length)_penalty|early_stopping|"
    r"bad_words_ids|(begin_)?suppress_tokens|min_length|min_new_tokens|renormalize_logits"
)
# Those that ask for another kind of search. The rest do not change the best text, or are ours.
_REFUSED = re.compile(
    r"do_sample|num_beam_groups|penalty_alpha|dola_layers|constraints|force_words_ids|stop_strings|"
    r"sequence_bias|guidance_scale|exponential_decay_\w+|watermarking_config|token_healing"
)


def load(
    source: str, shown_as: Location, declared: dict[str, Any], revision: str = "main"
) -> Checkpoint:
    """Returns the model as a checkpoint in memory.

    Args:
        source: A folder, or a repository's name.
        declared: The content of its config.json.
    """
    require_transformers()
    refuse_other_code(declared, shown_as)
    from transformers.utils import logging

    logging.set_verbosity_error()  # It would advise training the pooler, which is not used.
    logging.disable_progress_bar()
    is_texteller = TEXTELLER.name in (source, declared.get("_name_or_path"))
    try:
        model = _convert(partial(_fetch, source, revision, shown_as), is_texteller)
    except (ValueError, TypeError, AttributeError) as error:  # `transformers` raises them all.
        raise InputError(f"{shown_as} is not supported: {first_line(error)}") from None
    config = build_config({"model": model.config.model_dump()})
    return Checkpoint.in_memory(
        shown_as, config, model.vocab, Progress(), {WEIGHTS: model.state_dict()}
    )


def _fetch(source: str, revision: str, shown_as: Location, kind: Any, **options: Any) -> Any:
    options |= {"revision": revision, "trust_remote_code": False}
    with suppress(Exception):  # With an incomplete cache, it fails in many ways.
        return kind.from_pretrained(source, local_files_only=True, **options)
    try:
        return kind.from_pretrained(source, **options)
    except Exception as error:  # A file is missing or damaged, or the download broke off.
        # Without this package, `transformers` takes a small TrOCR's tokenizer for tiktoken's.
        if "tiktoken" in str(error) and not find_spec("sentencepiece"):
            raise InputError(f"{shown_as} {missing_package('sentencepiece')}") from None
        raise InputError(f"Cannot open {shown_as}: {first_line(error)}") from None


def _convert(fetch: Callable[..., Any], is_texteller: bool) -> EncoderDecoder:
    """Raises ValueError, with the cause, for a model that cannot be reproduced."""
    from transformers import AutoImageProcessor, AutoTokenizer, VisionEncoderDecoderModel

    network, loading = fetch(VisionEncoderDecoderModel, output_loading_info=True)
    _check_network(network, loading)
    tokenizer = _tokenizer_json(fetch(AutoTokenizer))
    channels = getattr(network.config.encoder, "num_channels", 3)
    if is_texteller:
        preparation = processors.of_texteller(input_size(network.config))
        return _with_weights(_section(network, tokenizer, preparation, "texteller"), network)

    processor = fetch(AutoImageProcessor, backend="pil")
    name = "trocr" if network.config.decoder.model_type == "trocr" else "transformers"
    unlike = f"its {type(processor).__name__.removesuffix('Pil')} cannot be reproduced"
    try:
        preparation = processors.of_processor(processor, channels)
    except ValueError as error:
        raise ValueError(f"{unlike}: {error}.") from None
    model = _with_weights(_section(network, tokenizer, preparation, name), network)
    if not processors.gives_same_pixels(model, processor, channels):
        raise ValueError(f"{unlike}: its pixels differ on a test image.")
    if (size := model.image.sizes[0]) != input_size(network.config):
        with torch.no_grad():  # An encoder that takes only its own size raises ValueError.
            model.network.encoder(torch.zeros(1, channels, *size))
    return model


def _check_network(network: Any, loading: dict[str, Any]) -> None:
    if missing := sorted(name for name in loading["missing_keys"] if ".pooler." not in name):
        raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}.")
    unused = re.compile(r"(?!.*\.pooler\.).*(weight|embeddings)$")  # Others are old buffers.
    if extra := sorted(filter(unused.match, loading["unexpected_keys"])):
        raise ValueError(f"its network in transformers has no place for the weight {extra[0]}.")
    if not getattr(network.decoder.config, "is_decoder", True):
        raise ValueError("its decoder has is_decoder=false, so it would see the text to come.")


def _tokenizer_json(tokenizer: Any) -> str:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"its {type(tokenizer).__name__} cannot be stored as a tokenizer.json.")
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError("it lacks the files of its tokenizer.")
    return str(tokenizer.backend_tokenizer.to_str())


def _section(
    network: Any, tokenizer: str, preparation: processors.Preparation, name: str
) -> TransformersConfig:
    image, mean, std = preparation
    (size,), is_symmetric = image["sizes"], mean == std == [0.5] * 3
    start, end, generation = _generation(network)
    definition = Definition(
        network=network.config.to_dict() | {"_name_or_path": ""},
        tokenizer=tokenizer,
        start=start,
        end=end,
        generation=generation,
        mean=None if is_symmetric else mean,
        std=None if is_symmetric else std,
        size=None if size == input_size(network.config) else list(size),
        enclosure=[r"\[", r"\]"] if name == "texteller" else None,
    )
    usual = _LINE_TOKENS if name == "trocr" else _PAGE_TOKENS
    section = {
        "name": name,
        "image": image,
        "tokenizer": "latex" if name == "texteller" else "characters",
        "max_tokens": min(usual, most_tokens(network.config, definition.prompt)),
        "beam": network.generation_config.num_beams or 1,
        "definition": str(definition),
    }
    return TransformersConfig.model_validate(section)


def _generation(network: Any) -> tuple[int, int, dict[str, Any]]:
    """Returns the start token, the end token and the other settings that `generate` would use."""
    settings = network.generation_config
    usual = settings._get_default_generation_params()
    given = {k: v for k, v in settings.to_diff_dict().items() if v != usual.get(k)}
    if refused := next(filter(_REFUSED.fullmatch, given), None):
        raise ValueError(f"it decodes with {refused}. Remove that from a copy of its files.")
    start = given.get("decoder_start_token_id", given.get("bos_token_id"))
    end = given.get("eos_token_id", network.config.decoder.eos_token_id)
    if not isinstance(start, int) or end is None:
        raise ValueError("generation_config.json needs decoder_start_token_id and eos_token_id.")
    followed = {key: value for key, value in given.items() if _FOLLOWED.fullmatch(key)}
    if isinstance(end, list):  # Each of them ends a text, and training teaches the first.
        return start, end[0], followed | {"eos_token_id": end}
    return start, end, followed


def _with_weights(section: TransformersConfig, network: Any) -> EncoderDecoder:
    model = EncoderDecoder(section, section.vocabulary())
    network.encoder.pooler = None
    # The copy separates the tied weights, which a safetensors file cannot share.
    weights = {name: t.float().clone() for name, t in network.state_dict().items()}
    model.network.load_state_dict(weights, assign=True)
    return model
